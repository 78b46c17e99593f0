/* The contract between loader/ops/quantize.c and the kernels. Valid as C11 and under NVRTC. Strides
 * are in bytes. */
#pragma once

#include "common/integers.h"
#include "common/traits.h"
#include "common/weights/blocks.h"

#define QUANTIZE_ROLE(X) X(act_dtype, DTYPE) X(dtype, DTYPE)
DECLARE_ROLE(Quantize, QUANTIZE_ROLE);

/* A thread has so many pieces of 16 columns. */
enum { QUANTIZE_PIECES = 2, PIECE_COLUMNS = 16 };

typedef struct QuantizeParams {
  const char *x;
  long long x_stride;
  char *codes;
  long long code_stride;
  char *scales;
  long long scale_row_stride; /* e4m3 */
  long long scale_k_stride;
  const float *global_scale; /* NVFP4; or null */
  int m;
  int k;
  int rows;       /* that have scales, padding included */
  Divisor pieces; /* of a row, padding included */
  int scale_layout;
  int global_divides;
  int powers_of_two;
  int unused;
} QuantizeParams;

KERNEL_STATIC_ASSERT(sizeof(QuantizeParams) == 104, "host and device must agree on the layout");
