/* The contract between loader/ops/quantize.c and the kernels, which take a RowsParams. Valid as C11
 * and under NVRTC. */
#pragma once

#include "common/rowwise/params.h"

#define QUANTIZE_ROLE(X) X(act_dtype, DTYPE) X(dtype, DTYPE)
DECLARE_ROLE(Quantize, QUANTIZE_ROLE);

enum { QUANTIZE_PIECES = 2 }; /* of a thread */
