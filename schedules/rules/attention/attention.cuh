// ---- Attention. The four lanes of a quad hold one row of a fragment. ----

HELPER float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(0xffffffff, x, 1));
  return fmaxf(x, __shfl_xor_sync(0xffffffff, x, 2));
}

HELPER float quad_sum(float x) {
  x += __shfl_xor_sync(0xffffffff, x, 1);
  return x + __shfl_xor_sync(0xffffffff, x, 2);
}

// Two fragments of an accumulator, as one fragment of the next product's first operand.
template <int BFLOAT> HELPER void pack_fragment(int* to, const float* x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = pack<BFLOAT>(x + 2 * i);
}

// One row of two neighbouring fragments. Lanes trade pairs, so that a quad writes a whole 32-byte sector.
template <int BFLOAT> HELPER void store_fragments(void* row, const float* x, bool inside) {
  const int lane = threadIdx.x % 4, is_odd = lane % 2;
  const uint32_t left = pack<BFLOAT>(x), right = pack<BFLOAT>(x + 2);
  const uint32_t other = __shfl_xor_sync(0xffffffff, is_odd ? left : right, 1);
  if (inside) ((uint2*)row)[is_odd * 2 + lane / 2] = is_odd ? make_uint2(other, right) : make_uint2(left, other);
}

template <int THREADS> HELPER void named_barrier_arrive(int name) {
  asm volatile("bar.arrive %0, %1;" :: "r"(name), "n"(THREADS) : "memory");
}

// How many of COUNT callers came before. It publishes the writes that a barrier has ordered before it, and
// acquires the earlier callers'. The counter ends at zero again.
template <int COUNT> HELPER int count_arrival(int* counter) {
  int earlier;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(earlier) : "l"(counter), "n"(COUNT - 1) : "memory");
  return earlier;
}

