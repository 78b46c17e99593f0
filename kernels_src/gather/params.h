/* The contract between loader/ops/gather.c and the kernel. Valid as C11 and under NVRTC. Strides
 * are in bytes. */
#pragma once

#include "common/integers.h"
#include "common/traits.h"

#define GATHER_ROLE(X) X(dtype, DTYPE)
DECLARE_ROLE(Gather, GATHER_ROLE);

typedef struct GatherParams {
  const char *table;
  long long table_stride;
  char *out;
  long long out_stride;
  const void *ids;
  long long first_id;
  int table_rows;
  int m;
  Divisor chunks; /* of eight columns, in a row */
  int has_int64_ids;
  float scale;
  int unused;
} GatherParams;

KERNEL_STATIC_ASSERT(sizeof(GatherParams) == 80, "host and device must agree on the layout");
