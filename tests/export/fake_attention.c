/* A program that uses the header of attention, and prints what a launch is given. */
#include <stdio.h>

#include "kernel.h"
#include "fake_runtime.h"

static CUresult encode_keys(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                            const cuuint64_t* shape, const cuuint64_t* strides) {
  printf("map of %d keys, %d bytes a batch\n", (int)shape[1], (int)strides[2]);
  return CUDA_SUCCESS;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* name, void** arguments) {
  return printf("%s: %d keys, %d rows\n", (const char*)name, *(int*)arguments[0], *(int*)arguments[1]), 0;
}

int main(void) {
  heron_case_t kernel;
  if (heron_case_load(&kernel)) return 1;
  kernel.rows_3_9.encode_tiled = (PFN_cuTensorMapEncodeTiled_v12000)(void*)encode_keys;
  if (heron_case_launch(&kernel, AT(1), AT(2), AT(3), AT(4), AT(5), 5, 7, 0)) return 2;
  if (!heron_case_launch(&kernel, AT(1), AT(2), AT(3), AT(4), AT(5), 5, heron_case_least_keys - 1, 0)) return 3;
  if (!heron_case_launch(&kernel, AT(1), AT(2), AT(3), AT(4), AT(5), 5, heron_case_most_keys + 1, 0)) return 4;
  for (int n = 0; n < heron_case_tensor_count; ++n) printf(n ? " %zu" : "%zu", heron_case_bytes_at(n, 5, 7));
  return 0;
}
