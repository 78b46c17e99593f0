/* The contract between loader/ops/activation.c and the kernel. Valid as C11 and under NVRTC. */
#pragma once

#include "common/activation/params.h"
#include "common/rowwise/params.h"

#define ACTIVATION_ROLE(X) X(dtype, DTYPE)
DECLARE_ROLE(Activation, ACTIVATION_ROLE);

typedef struct ActivationParams {
  RowsParams rows;
  const char *up;      /* or null */
  long long up_stride; /* in bytes */
  Nonlinearity function;
  int is_interleaved;
} ActivationParams;

KERNEL_STATIC_ASSERT(sizeof(ActivationParams) == 136, "host and device must agree on the layout");
