/* The contract between loader/ops/merge.c and the kernel. Valid as C11 and under NVRTC. */
#ifndef CUBINET_MERGE_PARAMS_H
#define CUBINET_MERGE_PARAMS_H

#include "attention/params.h"

/* The order in which the kernels list their properties. */
enum { MERGE_DTYPE, MERGE_HEAD_DIM };

enum { MERGE_MOST_PARTS = 16 };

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
  PartParams parts[MERGE_MOST_PARTS];
} MergeParams;

KERNEL_STATIC_ASSERT(sizeof(MergeParams) == 848, "host and device must agree on the layout");

#endif
