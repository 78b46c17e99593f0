/* Number formats, from their definitions. Shares no code with the kernels. */
#pragma once

#include "cubinet/core.h"

size_t format_bits(cubinet_dtype dtype);

/* The promised relative L2 error of a row of 16-bit results. */
static inline double row_tolerance(cubinet_dtype dtype) {
  return dtype == CUBINET_BF16 ? 5e-3 : 1e-3;
}

double decode_value(cubinet_dtype dtype, uint16_t code);

/* Rounds a finite value to the nearest code, ties to even, saturating. */
uint16_t encode_value(cubinet_dtype dtype, double value);

/* The neighbour of one of the format's values; `direction` is 1 or -1. */
double next_value(cubinet_dtype dtype, double value, int direction);
