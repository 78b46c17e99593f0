/* The contract between loader/ops/merge.c and the kernel. Valid as C11 and under NVRTC. */
#pragma once

#include "common/rows.h"
#include "common/traits.h"

#define MERGE_ROLE(X) X(dtype, DTYPE) X(head_dim, RANGE)
DECLARE_ROLE(Merge, MERGE_ROLE);

typedef struct PartParams {
  RowParams out;
  RowParams lse;
} PartParams;

typedef struct MergeParams {
  int rows; /* tokens times heads */
  Divisor heads;
  int head_dim;
  int lane_shift; /* log2 of the lanes that share a row */
  int part_count;
  float to_base2;    /* from the caller's lse */
  PartParams result; /* its lse.data may be null */
  PartParams parts[CUBINET_MERGE_MAX_PARTS];
} MergeParams;

KERNEL_STATIC_ASSERT(sizeof(MergeParams) == 848, "host and device must agree on the layout");
