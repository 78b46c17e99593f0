/* Integer arithmetic that the loader and the kernels share. Valid as C11 and under NVRTC. */
#pragma once

#ifdef __cplusplus
#include "ptx/types.cuh"
#define SHARED_FUNCTION DEVICE
#define NOT_UNROLLED _Pragma("unroll 1")
#else
#define SHARED_FUNCTION static inline
#define NOT_UNROLLED
#endif

SHARED_FUNCTION int clamped(int value, int low, int high) {
  const int raised = value < low ? low : value;
  return raised > high ? high : raised;
}

/* n / value == n * reciprocal >> shift, for every n below 2^31. All zeros gives 0 for every n. */
typedef struct Divisor {
  unsigned value;
  unsigned reciprocal;
  unsigned shift;
} Divisor;

SHARED_FUNCTION unsigned divide(unsigned count, Divisor divisor) {
  return (unsigned)((unsigned long long)count * divisor.reciprocal >> divisor.shift);
}

#ifndef __cplusplus
static inline int divide_up(long long count, long long by) {
  return (int)((count + by - 1) / by);
}

static inline long long smaller(long long a, long long b) {
  return a < b ? a : b;
}

static inline Divisor divisor(int count) {
  if (count == 0)
    return (Divisor){0};
  const unsigned value = (unsigned)count;
  const unsigned shift = 31 + (value == 1 ? 0 : 32 - (unsigned)__builtin_clz(value - 1));
  if ((value & (value - 1)) == 0)
    return (Divisor){value, 1U << 31, shift};
  return (Divisor){value, (unsigned)(((1ULL << shift) + value - 1) / value), shift};
}
#endif
