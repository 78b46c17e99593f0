/* The contract between loader/ops/quantize.c and the kernels, which take a RowsParams unless they
 * make int8. Valid as C11 and under NVRTC. */
#pragma once

#include "common/rowwise/params.h"

#define QUANTIZE_ROLE(X) X(act_dtype, DTYPE) X(dtype, DTYPE)
DECLARE_ROLE(Quantize, QUANTIZE_ROLE);

enum { QUANTIZE_PIECES = 2 }; /* of a thread */

typedef struct Int8RowsParams {
  RowsParams rows;              /* its global_scale is the static one */
  char *zero_points;            /* with the stride of the scales; or null */
  const int *global_zero_point; /* or null */
  int threads;                  /* of a block */
  int unused;
} Int8RowsParams;

KERNEL_STATIC_ASSERT(sizeof(Int8RowsParams) == 128, "host and device must agree on the layout");
