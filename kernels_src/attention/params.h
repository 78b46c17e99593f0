/* The contract between loader/ops/attention.c and the attention kernels. Valid as C11 and under
 * NVRTC. Strides are in bytes unless they say otherwise. */
#ifndef CUBINET_ATTENTION_PARAMS_H
#define CUBINET_ATTENTION_PARAMS_H

#include "traits.h"

/* The order in which decode kernels list their properties. */
enum {
  ATTENTION_HEAD_DIM,
  ATTENTION_KV_DTYPE,
  ATTENTION_DTYPE,
  ATTENTION_HEAD_DIM_V,
  ATTENTION_Q_LEN,
  ATTENTION_Q_PER_KV,
  ATTENTION_PAGE_SIZE,
  ATTENTION_TILE_HEADS,  /* query heads that one block serves */
  ATTENTION_TILE_TOKENS, /* tokens that one block takes in a step; a power of two */
};

/* Token and request indices stay below this, so that rounding them up cannot overflow. */
enum { ATTENTION_MAX_INDEX = 1 << 30 };

/* K or V. */
typedef struct CacheParams {
  const char *data;
  const int *page_table; /* null for a contiguous cache, where request r owns page r */
  const float *scales;   /* null for a scale of 1 */
  long long page_stride;
  long long token_stride;
  long long head_stride;
  long long scale_head_stride; /* in floats */
} CacheParams;

/* A tensor with one row for each query token and head. */
typedef struct RowParams {
  char *data;
  long long token_stride;
  long long head_stride;
} RowParams;

/* Both kernels run on the grid (blocks per KV head, KV heads, shares); see schedule.cuh. */
typedef struct AttentionParams {
  const int *kv_lens;
  int batch;
  int max_kv_len;
  int step_shift;     /* log2 of the tokens in a step */
  int whole_requests; /* share r is request r, and nothing is left to combine */

  int q_heads;
  int q_per_kv;
  int heads_per_block;
  int head_dim_v;

  /* token / page_size == token * page_reciprocal >> page_shift */
  unsigned page_size;
  unsigned page_reciprocal;
  unsigned page_shift;
  unsigned page_count;
  long long page_table_stride; /* in entries */
  CacheParams k;
  CacheParams v;

  RowParams q;
  RowParams out;
  RowParams lse;     /* data may be null */
  float score_scale; /* the softmax scale times log2(e) */
  float lse_scale;   /* from base 2 to the caller's base */
  int out_dtype;
  int unused;

  /* Results of requests that span several shares; each share has two slots. */
  float *partial_values; /* [slots][q_heads][head_dim_v] */
  float *partial_stats;  /* [slots][q_heads][2]: largest score, sum of weights */
} AttentionParams;

KERNEL_STATIC_ASSERT(sizeof(AttentionParams) == 280, "host and device must agree on the layout");

#endif
