/* Division by a number that the host knows. Valid as C11 and under NVRTC. */
#ifndef CUBINET_DIVISOR_H
#define CUBINET_DIVISOR_H

#ifdef __cplusplus
#include "ptx/types.cuh"
#define SHARED_FUNCTION DEVICE
#else
#define SHARED_FUNCTION static inline
#endif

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

#endif
