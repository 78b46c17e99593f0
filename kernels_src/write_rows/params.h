/* The contract between loader/ops/write_rows.c and the kernel. Valid as C11 and under NVRTC. */
#pragma once

#include "common/kv/row_formats.h"
#include "common/traits.h"

#define WRITE_ROWS_ROLE(X) X(dtype, DTYPE)
DECLARE_ROLE(WriteRows, WRITE_ROWS_ROLE);

typedef struct WriteRowsParams {
  const char *x;
  const char *tail;   /* the channels that stay in 16 bits */
  long long x_stride; /* both in bytes */
  long long tail_stride;
  const void *slots;
  long long slot_count;
  RowPages pages;
  RowFormat format;
  int m;
  int has_int64_slots;
  int has_powers_of_two;
  int unused;
} WriteRowsParams;

KERNEL_STATIC_ASSERT(sizeof(WriteRowsParams) == 136, "host and device must agree on the layout");
