/* The contract between loader/ops/route.c and the kernel. Valid as C11 and under NVRTC. */
#pragma once

#include "common/experts.h"
#include "common/traits.h"

#define ROUTE_ROLE(X) X(experts, RANGE) X(top_k, RANGE)
DECLARE_ROLE(Route, ROUTE_ROLE);

enum { MOST_EXPERT_GROUPS = 32 };
enum { SCORE_SOFTMAX, SCORE_SIGMOID, SCORE_SQRT_SOFTPLUS };

typedef struct RouteParams {
  const void *logits;
  long long logits_stride;   /* in items */
  const void *bias;          /* or null */
  const void *expert_scales; /* or null */
  const void *id_table;      /* or null */
  const void *tokens;
  int *ids;
  float *weights;
  int dtype;
  int vector_dtype; /* of the bias and the experts' scales */
  int experts;
  int top_k;
  int score;
  int groups; /* 0 for none */
  int top_groups;
  int ranks_groups_by_max;
  int normalises;
  float scale;
  int table_rows;
  int has_int64_lookup;
} RouteParams;

KERNEL_STATIC_ASSERT(sizeof(RouteParams) == 112, "host and device must agree on the layout");
