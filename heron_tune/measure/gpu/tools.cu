#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef unsigned long long u64;
#define EACH(i, count) \
  for (u64 i = blockIdx.x * (u64)blockDim.x + threadIdx.x; i < (count); i += gridDim.x * (u64)blockDim.x)

struct Place {
  u64 in_tensor, in_period;  // elements from their starts
};

// Where element i of a tensor lies, in it and in the period that it repeats. `axes` holds their number, and
// then each one's extent, period and stride, from the last axis to the first.
__device__ Place place_of(u64 i, const u64* axes) {
  if (!axes[0]) return {i, i};
  Place place = {0, 0};
  u64 period_stride = 1;
  for (u64 axis = 0; axis < axes[0]; ++axis) {
    const u64 extent = axes[1 + 3 * axis], period = axes[2 + 3 * axis], stride = axes[3 + 3 * axis];
    place.in_tensor += i % extent * stride;
    place.in_period += i % extent % period * period_stride;
    period_stride *= period;
    i /= extent;
  }
  return place;
}

// Fills `count` elements of `size` bytes each with copies of `period`.
extern "C" __global__ void repeat(unsigned char* tensor, const unsigned char* period, const u64* axes,
                                  u64 count, u64 size) {
  EACH(i, count) {
    const Place place = place_of(i, axes);
    for (u64 byte = 0; byte < size; ++byte)
      tensor[place.in_tensor * size + byte] = period[place.in_period * size + byte];
  }
}

__device__ u64 changed(const void* start, u64 size) {
  u64 count = 0;
  for (u64 byte = 0; byte < size; ++byte) count += ((const unsigned char*)start)[byte] != 0xff;
  return count;
}

// Counts wrong outputs in faults[0]. Counts in faults[1] the changed bytes on either side of the `span`
// elements over which the output lies, and in its gaps.
template <typename T, typename Wide>
__device__ void compare(const T* output, const double* expected, const u64* axes, u64 count, u64 span,
                        u64 guard, double absolute, double relative, u64* faults) {
  u64 wrong = 0, stray = 0;
  EACH(i, count) {
    const Place place = place_of(i, axes);
    const double got = (Wide)output[place.in_tensor], wanted = expected[place.in_period];
    if (isfinite(wanted)) wrong += !(fabs(got - wanted) <= absolute + relative * fabs(wanted));  // NaN fails
    else wrong += isnan(wanted) ? !isnan(got) : got != wanted;
    // The gaps are the span less the elements. One thread's count may wrap around, but the total is right.
    if (span > count) stray -= changed(output + place.in_tensor, sizeof(T));
  }
  if (span > count) EACH(i, span) stray += changed(output + i, sizeof(T));
  const unsigned char *before = (const unsigned char*)output - guard, *after = (const unsigned char*)(output + span);
  EACH(i, guard) stray += changed(before + i, 1) + changed(after + i, 1);
  if (wrong) atomicAdd(faults, wrong);
  if (stray) atomicAdd(faults + 1, stray);
}

#define COMPARE(name, T, Wide)                                                                         \
  extern "C" __global__ void compare_##name(const T* output, const double* expected, const u64* axes,  \
                                            u64 count, u64 span, u64 guard, double absolute,           \
                                            double relative, u64* faults) {                            \
    compare<T, Wide>(output, expected, axes, count, span, guard, absolute, relative, faults);          \
  }
COMPARE(float16, __half, float)
COMPARE(bfloat16, __nv_bfloat16, float)
COMPARE(float32, float, float)
COMPARE(int32, int, int)

// Reading, unlike writing, leaves L2 with no dirty lines for the next kernel to pay for.
extern "C" __global__ void sweep(uint4* zeros, u64 count) {
  EACH(i, count) if (zeros[i].x) zeros[i].y = 1;
}

extern "C" __global__ void pause(u64 clocks) {
  if (blockIdx.x == 0 && threadIdx.x == 0)
    for (u64 start = clock64(); clock64() - start < clocks;) {}
}

// One SM's count of its clocks, and the time in nanoseconds
extern "C" __global__ void read_clocks(ulonglong2* reading) {
  unsigned sm;
  u64 now;
  asm("mov.u32 %0, %%smid; mov.u64 %1, %%globaltimer;" : "=r"(sm), "=l"(now));
  if (sm == 0 && threadIdx.x == 0) *reading = make_ulonglong2(clock64(), now);
}
