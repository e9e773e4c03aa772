/* A libcuda that has one H100, runs nothing, and prints each launch. */
#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int succeed(void) { return 0; }
static int version(int* x) { *x = 13000; return 0; }
static int count(int* x) { *x = 1; return 0; }
static int device(int* x) { *x = 0; return 0; }
static int handle(void** x) { *x = (void*)8; return 0; }
static int capture(void* stream, int* status) { *status = 0; return 0; }
static int name(char* x) { strcpy(x, "Fake"); return 0; }
static int allocate(CUdeviceptr* x) { static CUdeviceptr next = 0; *x = next += 1ull << 32; return 0; }
static int function(const char** x, void* module, const char* name) { *x = strdup(name); return 0; }

static int attribute(int* x, int which) {
  *x = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? atoi(getenv("FAKE_MAJOR"))
       : which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
                                                               : 132;
  return 0;
}

static int launch(const CUlaunchConfig* config, const char* function, void** arguments) {
  printf("launched %s on stream %zu", function, (size_t)config->hStream);
  if (!strncmp(function, "rows", 4)) printf(": %u blocks, M = %d", config->gridDimX, *(int*)arguments[0]);
  if (!strncmp(function, "keys", 4)) printf(": %d keys", *(int*)arguments[0]);
  printf("\n");
  return fflush(stdout);
}

static const struct { const char* name; void* function; } KNOWN[] = {
    {"cuDriverGetVersion", version}, {"cuDeviceGetCount", count}, {"cuDeviceGet", device},
    {"cuDeviceGetName", name}, {"cuDeviceGetAttribute", attribute}, {"cuDevicePrimaryCtxRetain", handle},
    {"cuModuleLoadData", handle}, {"cuModuleGetFunction", function}, {"cuMemAlloc", allocate},
    {"cuLaunchKernelEx", launch}, {"cuStreamGetCaptureInfo", capture},
};

CUresult cuGetProcAddress(const char* name, void** found, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* status) {
  *found = succeed;
  for (size_t n = 0; n < sizeof KNOWN / sizeof *KNOWN; ++n)
    if (!strcmp(name, KNOWN[n].name)) *found = KNOWN[n].function;
  return CUDA_SUCCESS;
}
