// ---- Warp specialisation ----

// The shuffle tells the compiler that all lanes agree, which wgmma needs to stay asynchronous.
HELPER int warp_index() { return __shfl_sync(0xffffffff, (int)threadIdx.x / 32, 0); }

HELPER bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

template <int N> HELPER void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N));
}

template <int N> HELPER void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N));
}

// ---- mbarriers, and the barriers of a block and a cluster ----

template <int STAGES> HELPER int pipeline_slot(uint32_t step) { return step % STAGES; }
template <int STAGES> HELPER int phase_parity(uint32_t step) { return step / STAGES % 2; }

HELPER uint32_t peer_address(const void* p, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(p)), "r"(rank));
  return address;
}

HELPER void mbarrier_init(void* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

HELPER void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncwarp();
}

template <int THREADS> HELPER void bar_arrive() {
  asm volatile("bar.arrive 0, %0;" :: "n"(THREADS) : "memory");
}

template <int THREADS> HELPER void bar_sync() {
  asm volatile("bar.sync 0, %0;" :: "n"(THREADS) : "memory");
}

HELPER void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
HELPER void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

HELPER void mbarrier_arrive(void* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(barrier)) : "memory");
}

HELPER void mbarrier_arrive_cluster(void* barrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];"
               :: "r"(peer_address(barrier, rank)) : "memory");
}

HELPER void mbarrier_arrive_expect_tx(void* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(shared_address(barrier)), "r"(bytes) : "memory");
}

HELPER void mbarrier_wait(void* barrier, uint32_t parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
               " @!p bra AGAIN; }" :: "r"(shared_address(barrier)), "r"(parity) : "memory");
}

HELPER void mbarrier_wait_cluster(void* barrier) {
  asm volatile("{ .reg .pred p; AGAIN:"
               " mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%0], 0;"
               " @!p bra AGAIN; }" :: "r"(shared_address(barrier)) : "memory");
}

// ---- TMA ----

HELPER void prefetch_tensormap(uint64_t map) { asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory"); }

// `peers` is a mask of the cluster's blocks that receive the box, if MULTICAST. `where` gives RANK
// coordinates, innermost first, and then, in im2col mode, the tap in each of its dimensions.
template <int MULTICAST, int EVICT_FIRST, int RANK, typename... Int>
HELPER void tma_load(void* to, uint64_t map, void* barrier, int peers, Int... where) {
#define LOAD_AS(rank, mode, place, modifiers, operands)                                            \
  asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global" mode                       \
               ".mbarrier::complete_tx::bytes" modifiers " [%0], " place operands ";"              \
               :: "r"(shared_address(to)), "l"(map), "r"(shared_address(barrier)),                 \
                  "h"((uint16_t)peers), "l"(policy), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]),   \
                  "r"(x[4]), "h"((uint16_t)x[RANK]), "h"((uint16_t)x[RANK + 1]),                   \
                  "h"((uint16_t)x[RANK + 2]) : "memory")
#define LOAD(rank, count, mode, place)                                                             \
  if constexpr (RANK != rank || sizeof...(where) != count) {}                                      \
  else if constexpr (MULTICAST && EVICT_FIRST)                                                     \
    LOAD_AS(rank, mode, place, ".multicast::cluster.L2::cache_hint", ", %3, %4");                  \
  else if constexpr (MULTICAST) LOAD_AS(rank, mode, place, ".multicast::cluster", ", %3");         \
  else if constexpr (EVICT_FIRST) LOAD_AS(rank, mode, place, ".L2::cache_hint", ", %4");           \
  else LOAD_AS(rank, mode, place, "", "")
  const int x[8] = {where...};
  uint64_t policy = 0;
  if (EVICT_FIRST) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  LOAD(2, 2, "", "[%1, {%5, %6}], [%2]");
  LOAD(3, 3, "", "[%1, {%5, %6, %7}], [%2]");
  LOAD(4, 4, "", "[%1, {%5, %6, %7, %8}], [%2]");
  LOAD(5, 5, "", "[%1, {%5, %6, %7, %8, %9}], [%2]");
  LOAD(3, 4, ".im2col", "[%1, {%5, %6, %7}], [%2], {%10}");
  LOAD(4, 6, ".im2col", "[%1, {%5, %6, %7, %8}], [%2], {%10, %11}");
  LOAD(5, 8, ".im2col", "[%1, {%5, %6, %7, %8, %9}], [%2], {%10, %11, %12}");
#undef LOAD
#undef LOAD_AS
}

HELPER void tma_prefetch(uint64_t map, int column, int row) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" :: "l"(map), "r"(column), "r"(row));
}

HELPER void tma_prefetch(uint64_t map, int column, int row, int layer) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :: "l"(map), "r"(column), "r"(row), "r"(layer));
}

HELPER void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <typename... Int> HELPER void tma_store(const void* from, uint64_t map, Int... where) {
#define STORE(rank, place)                                                                         \
  if constexpr (sizeof...(where) == rank)                                                          \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group [%0, " place       \
                 "], [%1]; cp.async.bulk.commit_group;"                                            \
                 :: "l"(map), "r"(shared_address(from)), "r"(x[0]), "r"(x[1]), "r"(x[2]),          \
                    "r"(x[3]), "r"(x[4]) : "memory")
  const int x[5] = {where...};
  STORE(2, "{%2, %3}");
  STORE(3, "{%2, %3, %4}");
  STORE(4, "{%2, %3, %4, %5}");
  STORE(5, "{%2, %3, %4, %5, %6}");
#undef STORE
}

template <int PENDING> HELPER void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

// ---- wgmma ----

// The low half of a tile's descriptor: its address, and the distance between its panels of 128-byte
// rows, in units of 16 bytes. The high half is the same for every tile.
template <int PANEL> HELPER int matrix_descriptor(const void* tile) {
  return PANEL >> 4 << 16 | (shared_address(tile) & 0x3ffff) >> 4;
}
#define DESCRIPTOR_HIGH "0x40000040"  // the 128-byte swizzle; groups of 8 rows lie 1024 bytes apart

HELPER void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HELPER void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> HELPER void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}

// Keeps the compiler from moving a read of the accumulator above the wgmma_wait for it.
HELPER void fence_operand(float& x) { asm volatile("" : "+f"(x) :: "memory"); }
HELPER void fence_operand(int& x) { asm volatile("" : "+r"(x) :: "memory"); }
template <int N, typename T> HELPER void fence_operands(T* x) {
#pragma unroll
  for (int i = 0; i < N; ++i) fence_operand(x[i]);
}

// ---- Epilogue ----

// Volatile, or the compiler would move the load down to its first use. Nothing may touch the words until
// then, as a warp that unpacks them has to wait for them.
template <int BYTES> HELPER void preload(int32_t* words, const void* from) {
  if constexpr (BYTES == 1) asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(words[0]) : "l"(from));
  if constexpr (BYTES == 2) asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(words[0]) : "l"(from));
  if constexpr (BYTES == 4) asm volatile("ld.global.nc.b32 %0, [%1];" : "=r"(words[0]) : "l"(from));
  if constexpr (BYTES == 8)
    asm volatile("ld.global.nc.v2.b32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "l"(from));
}

template <int BYTES, typename T> HELPER void unpack(T* to, const int32_t* words) {
  typedef typename Word<sizeof(T)>::type W;
#pragma unroll
  for (int i = 0; i < BYTES / sizeof(T); ++i) {
    const W element = (uint32_t)words[i * sizeof(T) / 4] >> (i * sizeof(T) % 4 * 8);
    to[i] = *(const T*)&element;
  }
}

// A 16x16 tile of results, rounded to 16 bits. Each lane names the start of half a row.
template <int BFLOAT> HELPER void stmatrix(void* row, const float* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(pack<BFLOAT>(x)), "r"(pack<BFLOAT>(x + 2)),
                  "r"(pack<BFLOAT>(x + 4)), "r"(pack<BFLOAT>(x + 6)) : "memory");
}

// The same, transposed. Each lane names the start of half a column.
template <int BFLOAT> HELPER void stmatrix_trans(void* column, const float* x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(column)), "r"(pack<BFLOAT>(x)), "r"(pack<BFLOAT>(x + 2)),
                  "r"(pack<BFLOAT>(x + 4)), "r"(pack<BFLOAT>(x + 6)) : "memory");
}

template <int BYTES> HELPER void store_staged(void* to, const void* from, bool inside) {
  typedef typename Word<BYTES>::type W;
  const W word = *(const W*)from;
  if (inside) *(W*)to = word;
}

// ---- Partial accumulators: a lane's four entries of one fragment ----

template <typename T> HELPER void st_async_partials(void* to, const T* x, void* barrier, int rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
               " [%0], {%1, %2, %3, %4}, [%5];"
               :: "r"(peer_address(to, rank)), "r"(bits(x[0])), "r"(bits(x[1])), "r"(bits(x[2])),
                  "r"(bits(x[3])), "r"(peer_address(barrier, rank)) : "memory");
}

// A flag passes one warp's writes to a warp of another block. The acquiring warp resets it for the next call.
HELPER void flag_release(int* flag) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) asm volatile("st.release.gpu.b32 [%0], 1;" :: "l"(flag) : "memory");
}

HELPER void flag_acquire(int* flag) {
  if (threadIdx.x % 32 == 0)
    asm volatile("{ .reg .pred p; .reg .b32 v; AGAIN: ld.acquire.gpu.b32 v, [%0];"
                 " setp.eq.b32 p, v, 0; @p bra AGAIN; st.relaxed.gpu.b32 [%0], 0; }"
                 :: "l"(flag) : "memory");
  __syncwarp();
}
