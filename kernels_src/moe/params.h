/* The contract between loader/ops/experts/moe.c and the kernel that adds the experts' outputs.
 * Valid as C11 and under NVRTC. Strides are in bytes. */
#pragma once

#include "common/experts.h"
#include "common/traits.h"

#define EXPERT_SUM_ROLE(X) X(dtype, DTYPE)
DECLARE_ROLE(ExpertSum, EXPERT_SUM_ROLE);

typedef struct ExpertSumParams {
  ExpertIds ids;
  const char *outputs; /* [slots][hidden], in the schedule's order */
  const int *places;   /* of each slot in that order; or null, if that is the slots' own */
  const void *weights; /* [slots], or null for 1 */
  const char *addend;  /* or null */
  long long addend_stride;
  char *out;
  long long out_stride;
  int chunks; /* of eight columns, in a row */
  int top_k;
  int weight_dtype;
  int unused;
} ExpertSumParams;

KERNEL_STATIC_ASSERT(sizeof(ExpertSumParams) == 104, "host and device must agree on the layout");
