// ---- Accumulators: a lane's four entries of each fragment ----

HELPER uint32_t bits(float x) { return __float_as_uint(x); }
HELPER uint32_t bits(int x) { return x; }

template <int BFLOAT> HELPER uint32_t pack(const float* x) {
  uint32_t pair;
  if (BFLOAT) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x[1]), "f"(x[0]));
  return pair;
}

// Two neighbouring results, rounded to BYTES each.
template <int BYTES, int BFLOAT, typename T> HELPER void store_pair(void* to, const T* x) {
  if constexpr (BYTES == 2) *(uint32_t*)to = pack<BFLOAT>(x);
  else *(uint2*)to = make_uint2(bits(x[0]), bits(x[1]));
}

template <typename T> struct __align__(16) Four { T x[4]; };

template <typename T> HELPER void store_partials(void* to, const T* x) {
  *(Four<T>*)to = {x[0], x[1], x[2], x[3]};
}

template <typename T> HELPER void add_partials(T* x, const void* from) {
  const Four<T> other = *(const Four<T>*)from;
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] += other.x[i];
}

// Volatile, or the compiler would move the load down to its first use.
HELPER void load_scale(float* x, const float* from) {
  asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(*x) : "l"(from));
}

// ---- The table of experts ----

HELPER int load_word(const void* from) { return *(const int*)from; }
HELPER void store_word(void* to, int x) { *(int*)to = x; }

// The shuffle also tells the compiler that all lanes agree.
template <int LANE> HELPER int from_lane(int x) { return __shfl_sync(0xffffffff, x, LANE); }

HELPER int warp_inclusive_sum(int x) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(0xffffffff, x, distance);
    if (threadIdx.x % 32 >= distance) x += lower;
  }
  return x;
}


// ---- Barriers for some of a block's threads. Barrier 0 is the whole block's. ----

template <int THREADS> HELPER void named_barrier_sync(int name) {
  asm volatile("bar.sync %0, %1;" :: "r"(name), "n"(THREADS) : "memory");
}
