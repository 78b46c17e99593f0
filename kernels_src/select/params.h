/* The contract between loader/ops/select_keys.c and the kernels. Valid as C11 and under NVRTC. */
#pragma once

#include "common/kv/params.h"
#include "cubinet/row_formats.h"

enum {
  SCORE_MOST_HEADS = 64,
  SCORE_MOST_LISTS = 8,
  SCORE_MOST_QUERIES = 4,
  SCORE_HEAD_DIM = 128,
  SCORE_TILE_KEYS = 16,
  SCORE_LARGEST_BLOCK = 1 << 12,
  TOP_THREADS = 512,
  TOP_MOST_BLOCKS = 8
};

#define SCORE_ROLE(X)                                                                              \
  X(dtype, DTYPE)                                                                                  \
  X(head_dim, RANGE)                                                                               \
  X(heads, RANGE)                                                                                  \
  X(page_keys, RANGE) /* 0 for a contiguous cache, and 1 for a packed one */                       \
  X(each_head, RANGE) /* 1 for a list of each head */                                              \
  X(block, RANGE)                                                                                  \
  X(queries, NUMBER) /* that a block can take together */
DECLARE_ROLE(Score, SCORE_ROLE);

#define TOP_ROLE(X) X(blocks, RANGE) /* that make one list */
DECLARE_ROLE(Top, TOP_ROLE);

/* A unit is what competes: a key, or a block of keys. */
typedef struct SelectParams {
  AttentionParams call; /* its lengths and pages count tokens, and its strides keys */
  const float *weights;
  long long weights_stride;
  float *scores; /* a row for each list of each query, or of those at work if it also selects */
  long long scores_stride;
  int *selected;
  long long selected_stride;
  Divisor tokens_per_key;
  Divisor block;
  int unit_room; /* of a row of scores */
  int lists;
  int sums_heads;
  int has_relu;
  int keep_last;
  int winners;
  int adds_open_group;
  int wants_all_scores; /* even of a query whose units all win */
  int selects;          /* the scoring kernel does so too, one query after another */
  int group;            /* of queries, which a block scores together */
} SelectParams;

KERNEL_STATIC_ASSERT(sizeof(SelectParams) == 920, "host and device must agree on the layout");
