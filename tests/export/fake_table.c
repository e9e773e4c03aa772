/* A program that uses the header of a range with frozen weights, and prints what each launch is given. */
#include <stdio.h>

#include "kernel.h"
#include "fake_runtime.h"

static CUresult encode_rows(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                            const cuuint64_t* shape) {
  printf("map of %d rows\n", (int)shape[1]);
  return CUDA_SUCCESS;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* name, void** arguments) {
  printf("%s", (const char*)name);
  if (!strncmp(name, "rows", 4)) printf(": %u blocks, M = %d", config->gridDim.x, *(int*)arguments[0]);
  return printf("\n"), 0;
}

int main(void) {
  static const int rows[] = {1, 16, 17, 64, 65, 100};
  heron_case_t kernel;
  if (heron_case_load(&kernel)) return 1;
  kernel.rows_65_100.encode_tiled = (PFN_cuTensorMapEncodeTiled_v12000)(void*)encode_rows;
  if (heron_case_launch(&kernel, AT(1), AT(3), 1, 0) != cudaErrorIllegalState) return 2;
  if (heron_case_prepare(&kernel, AT(2), 0)) return 3;
  for (int n = 0; n < 6; ++n)
    if (heron_case_launch(&kernel, AT(1), AT(3), rows[n], 0)) return 4;
  if (heron_case_launch(&kernel, AT(1), AT(3), 0, 0) != cudaErrorInvalidValue) return 5;
  if (heron_case_launch(&kernel, AT(1), AT(3), 101, 0) != cudaErrorInvalidValue) return 6;
  /* Two rows of A take 64 bytes. */
  if (heron_case_launch(&kernel, AT(1), (char*)AT(1) + 48, 2, 0) != cudaErrorInvalidValue) return 7;
  if (heron_case_launch(&kernel, AT(1), (char*)AT(1) + 64, 2, 0)) return 8;
  heron_case_unload(&kernel);
  return 0;
}
