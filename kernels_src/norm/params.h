/* The contract between loader/ops/norm.c and the kernels. Valid as C11 and under NVRTC. Strides are
 * in bytes. */
#pragma once

#include "common/rowwise/params.h"

#define NORM_ROLE(X)                                                                               \
  X(dtype, DTYPE)                                                                                  \
  X(n, RANGE)       /* the columns that are normalised together */                                 \
  X(pieces, NUMBER) /* of a thread */
DECLARE_ROLE(Norm, NORM_ROLE);

typedef struct NormParams {
  RowsParams rows;
  const char *residual; /* each of these may be null */
  long long residual_stride;
  char *sum;
  long long sum_stride;
  const char *gate;
  long long gate_stride;
  const char *weights;
  const char *bias;
  Divisor groups;   /* of a row */
  Divisor lanes;    /* of a group: a power of two up to 32, or else the whole block */
  int block_groups; /* that a block has */
  int group_pieces;
  int shares_weights; /* between the groups */
  int has_fp32_weights;
  int centres;
  int rounds_first;
  int gates_first;
  int gate_is_sigmoid; /* otherwise SiLU */
  float weight_offset;
  float epsilon;
  float share;  /* of one column in its group */
  int is_plain; /* an RMS norm to 16 bits, with no gate, no bias and no fp32 weights */
} NormParams;

KERNEL_STATIC_ASSERT(sizeof(NormParams) == 240, "host and device must agree on the layout");
