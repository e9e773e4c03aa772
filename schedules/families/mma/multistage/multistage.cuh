
// One fragment of Y, for a warp that has only one. Lanes 0 to 15 name its rows.
template <int TRANSPOSED> HELPER void ldmatrix_x2(int* fragment, const void* row) {
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(fragment[0]), "=r"(fragment[1]) : "r"(shared_address(row)));
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(fragment[0]), "=r"(fragment[1]) : "r"(shared_address(row)));
}

// True for the last of COUNT warps, which then sees the writes of all. The counter ends at zero again.
template <int COUNT> HELPER bool warp_is_last_to_arrive(int* counter) {
  __threadfence();
  __syncwarp();
  const int earlier = threadIdx.x % 32 ? 0 : atomicInc((unsigned*)counter, COUNT - 1);
  const bool last = __shfl_sync(0xffffffff, earlier, 0) == COUNT - 1;
  __threadfence();
  return last;
}
