// ---- Loads ----

// The predicate is part of the instruction. Around it, a branch would have the compiler unpack every vector.
#define LOAD_AS(hint, shape)                                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global" hint shape ", [%4]; }" \
               : "=r"(word.x), "=r"(word.y), "=r"(word.z), "=r"(word.w) : "l"(from), "r"((int)inside))
#define LOAD_WITH(hint)                                          \
  if constexpr (BYTES == 16) LOAD_AS(hint, ".v4.b32 {%0, %1, %2, %3}"); \
  else if constexpr (BYTES == 8) LOAD_AS(hint, ".v2.b32 {%0, %1}");     \
  else if constexpr (BYTES == 4) LOAD_AS(hint, ".b32 %0");              \
  else if constexpr (BYTES == 2) LOAD_AS(hint, ".u16 %0");              \
  else LOAD_AS(hint, ".u8 %0")

// Outside the row, the registers may hold anything. No load goes through the read-only cache, as the
// compiler may move such a load ahead of griddepcontrol.wait.
template <int BYTES, int CACHE, typename T> HELPER void load_piece(T* to, const T* from, bool inside) {
  uint4 word;
  if constexpr (CACHE == 0) { LOAD_WITH(""); }
  else if constexpr (CACHE == 1) { LOAD_WITH(".L1::no_allocate"); }
  else { LOAD_WITH(".cs"); }
#pragma unroll
  for (int i = 0; i < BYTES / sizeof(T); ++i) to[i] = ((const T*)&word)[i];
}

// The compiler delays a load until just before its use, to save registers, but not beyond a branch.
HELPER void pin_loads() {
  asm volatile("{ .reg .pred p; .reg .u32 n; mov.u32 n, %nctaid.y; setp.eq.u32 p, n, 2; @p trap; }" ::: "memory");
}

HELPER void prefetch_line(const void* p) { asm volatile("prefetch.global.L2 [%0];" :: "l"(p)); }

// ---- Combiners: 0 is sum, 1 is max and 2 is min. As in PyTorch, NaN wins. ----

template <int OP> HELPER float combine(float a, float b) {
  if (OP == 0) return a + b;
#if __CUDA_ARCH__ >= 800
  float extreme;
  if (OP == 1) asm("max.NaN.f32 %0, %1, %2;" : "=f"(extreme) : "f"(a), "f"(b));
  else asm("min.NaN.f32 %0, %1, %2;" : "=f"(extreme) : "f"(a), "f"(b));
  return extreme;
#else
  return a != a || b != b ? a + b : OP == 1 ? fmaxf(a, b) : fminf(a, b);
#endif
}

// Every lane gets the total of its group, with the same bits.
template <int OP, int LANES> HELPER void combine_lanes(float* x) {
#pragma unroll
  for (int distance = LANES / 2; distance; distance /= 2)
    *x = combine<OP>(*x, __shfl_xor_sync(0xffffffff, *x, distance));
}

// Every lane gets the total of COUNT cells. Reading a few more is quicker than one more shuffle.
template <int OP, int COUNT> HELPER void combine_partials(float* x, const void* cells) {
  constexpr int LANES = COUNT > 128 ? 32 : COUNT > 64 ? 16 : COUNT > 32 ? 8 : COUNT > 16 ? 4 : COUNT > 8 ? 2 : 1;
  const int lane = threadIdx.x % LANES;
  *x = ((const float*)cells)[lane];
#pragma unroll
  for (int first = LANES; first < COUNT; first += LANES)
    if (first + lane < COUNT) *x = combine<OP>(*x, ((const float*)cells)[first + lane]);
  combine_lanes<OP, LANES>(x);
}

// ---- Partial totals across a cluster. Each mbarrier serves once, and counts the bytes that arrive. ----

#if __CUDA_ARCH__ >= 900
// The first warp calls it. The initialisation runs on its uniform datapath, which racecheck takes for every lane.
HELPER void expect_partials(void* barrier, int bytes) {
  if (threadIdx.x == 0) asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(shared_address(barrier)) : "memory");
  __syncwarp();
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1; fence.mbarrier_init.release.cluster;"
                 :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

HELPER void cluster_arrive() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

HELPER void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

HELPER void send_partial(void* cell, const float* x, void* barrier, int rank) {
  asm volatile("{ .reg .b32 cell, barrier;"
               " mapa.shared::cluster.u32 cell, %0, %3; mapa.shared::cluster.u32 barrier, %2, %3;"
               " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [cell], %1, [barrier]; }"
               :: "r"(shared_address(cell)), "r"(__float_as_uint(*x)), "r"(shared_address(barrier)), "r"(rank)
               : "memory");
}

HELPER void wait_for_partials(void* barrier) {
  asm volatile("{ .reg .pred p; AGAIN:"
               " mbarrier.try_wait.parity.shared::cta.b64 p, [%0], 0;"
               " @!p bra AGAIN; }" :: "r"(shared_address(barrier)) : "memory");
}
#endif
