/* A program that uses the header of frozen weights, on a CUDA runtime that only prints each launch. */
#include <stdio.h>

#include "kernel.h"
#include "fake_runtime.h"

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* name, void** arguments) {
  printf("%s\n", (const char*)name);
  if (!strncmp(name, "pack", 4)) printf("  %p %p\n", *(void**)arguments[0], *(void**)arguments[1]);
  return 0;
}

int main(void) {
  heron_case_t kernel;
  if (heron_case_load(&kernel)) return 1;
  if (heron_case_launch(&kernel, AT(1), AT(3), 0) != cudaErrorIllegalState) return 2;
  if (heron_case_prepare(&kernel, NULL, 0) != cudaErrorInvalidValue) return 3;
  if (heron_case_prepare(&kernel, AT(2), 0)) return 4;
  return heron_case_launch(&kernel, AT(1), AT(2), 0); /* the output may lie where the weights did */
}
