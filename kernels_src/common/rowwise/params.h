/* What the operators that map rows to rows share: quantize, norm and activation. Valid as C11 and
 * under NVRTC. Strides are in bytes. */
#pragma once

#include "common/integers.h"
#include "common/traits.h"
#include "common/weights/blocks.h"

/* Threads work on pieces of a row. */
enum { PIECE_COLUMNS = 16 };

typedef struct RowsParams {
  const char *x;
  long long x_stride;
  char *out;
  long long out_stride;
  char *scales;
  long long scale_row_stride; /* e4m3 */
  long long scale_k_stride;
  const float *global_scale; /* NVFP4; or null */
  int m;
  int k;          /* the columns of the output */
  int rows;       /* that have scales, padding included */
  Divisor pieces; /* of a row, padding included */
  int scale_layout;
  int global_divides;
  int powers_of_two;
  int out_dtype;
} RowsParams;

KERNEL_STATIC_ASSERT(sizeof(RowsParams) == 104, "host and device must agree on the layout");
