
// ---- A folded norm ----

// Of the eight elements in 16 bytes. Only the last addition depends on earlier chunks.
template <int BFLOAT> HELPER void add_squares(float* sum, const void* chunk) {
  const uint4 loaded = *(const uint4*)chunk;
  const uint32_t pairs[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
  float own;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    float low = __uint_as_float(pairs[i] << 16), high = __uint_as_float(pairs[i] & 0xffff0000);
    if (!BFLOAT)
      asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
          : "=f"(low), "=f"(high) : "r"(pairs[i]));
    own = fmaf(high, high, i ? fmaf(low, low, own) : low * low);
  }
  *sum += own;
}

// Of the shares of LANES neighbouring lanes. A swizzle is an XOR too, so it does not change this tree, and two
// tiles that overlap get the same bits for a row.
template <int LANES> HELPER void store_row_sum(void* to, const float* share, bool writes) {
  float sum = *share;
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (writes) *(float*)to = sum;
}

HELPER float load_row_sum(const void* from) { return *(const float*)from; }
