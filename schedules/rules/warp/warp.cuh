// Both copies go from global to shared memory, and write zeros where `inside` is false.
template <int BYTES> HELPER void copy_sync(void* to, const void* from, bool inside) {
  typedef typename Word<BYTES>::type T;
  *(T*)to = inside ? __ldg((const T*)from) : T{};
}

// Hides how a base address was worked out, so that offsets from it become immediates.
HELPER uint32_t shared_base(const void* p) {
  uint32_t address = shared_address(p);
  asm("" : "+r"(address));
  return address;
}

// Keeps a constant that is added to it apart, as an immediate.
HELPER int opaque(int offset) {
  asm("" : "+r"(offset));
  return offset;
}

HELPER const char* global_base(const void* p) {
  asm("" : "+l"(p));
  return (const char*)p;
}

template <int BYTES, int BYPASS_L1>
HELPER void cp_async(void* to, int to_offset, const void* from, int from_offset, bool inside) {
#define CP_ASYNC(cache)                                                                  \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], %2, %3;"                      \
               :: "r"(shared_base(to) + to_offset), "l"(global_base(from) + from_offset),  \
                  "n"(BYTES), "r"(inside ? BYTES : 0))
  if constexpr (BYPASS_L1) CP_ASYNC("cg");
  else CP_ASYNC("ca");
#undef CP_ASYNC
}

HELPER void cp_async_commit() { asm volatile("cp.async.commit_group;"); }

template <int PENDING> HELPER void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
