/* A CUDA runtime that has one H100, and all that a header needs but the launch. */
#define AT(n) ((void*)((uintptr_t)(n) << 24))

static int encode(void) { return 0; }
cudaError_t cudaGetDevice(int* x) { return *x = 0; }
cudaError_t cudaSetDevice(int x) { return 0; }
cudaError_t cudaMalloc(void** x, size_t size) { return *x = AT(9), 0; }
cudaError_t cudaMemset(void* x, int value, size_t size) { return 0; }
cudaError_t cudaFree(void* x) { return 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t x) { return 0; }
cudaError_t cudaLibraryUnload(cudaLibrary_t x) { return 0; }
cudaError_t cudaLibraryGetKernel(cudaKernel_t* x, cudaLibrary_t l, const char* name) { return *x = (void*)name, 0; }
cudaError_t cudaKernelSetAttributeForDevice(cudaKernel_t x, enum cudaFuncAttribute a, int v, int d) { return 0; }

cudaError_t cudaDeviceGetAttribute(int* x, enum cudaDeviceAttr which, int device) {
  *x = which == cudaDevAttrComputeCapabilityMajor ? 9 : which == cudaDevAttrComputeCapabilityMinor ? 0 : 132;
  return 0;
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* x, const void* code, enum cudaJitOption* a, void** b, unsigned c,
                                enum cudaLibraryOption* d, void** e, unsigned f) {
  return *x = AT(8), 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** x, unsigned version, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* status) {
  return *x = (void*)encode, 0;
}
