/* A batch of requests over a KV cache, as attention and the cache write take it. Valid as C11 and
 * under NVRTC. Strides are in bytes unless they say otherwise. */
#pragma once

#include "common/rows.h"
#include "common/traits.h"

/* Token and request indices stay below this, so that rounding them up cannot overflow. */
enum { ATTENTION_MAX_INDEX = 1 << 30 };

/* The head dims of MLA. */
enum { LATENT_HEAD_DIM = 576, LATENT_HEAD_DIM_V = 512 };

/* What a call asks for, besides one query over all keys. */
enum {
  NO_OPTIONS,
  ANY_OPTIONS,
  COMMON_OPTIONS /* more queries, other tables, a window, a tree or sinks */
};

/* K or V. */
typedef struct CacheParams {
  const char *data;
  const int *page_table; /* if null, an entry's index is itself the page id */
  long long page_stride;
  long long token_stride;
  long long head_stride;
} CacheParams;

typedef struct ScaleParams {
  const float *data;     /* null for a scale of 1 */
  long long head_stride; /* in floats */
} ScaleParams;

/* Scales that vary within a head, in place of those of ScaleParams. Each pointer may be null. */
typedef struct FineScaleParams {
  const float *of_channels; /* [kv_heads][D] */
  const float *zero_points; /* [kv_heads][D] */
  const char *of_tokens;    /* floats, on the pages of their tokens */
  long long page_stride;
  long long token_stride;
  long long head_stride;
} FineScaleParams;

/* A factor for each request and KV head. */
typedef struct HeadScaleParams {
  const float *data;  /* null for 1 */
  int request_stride; /* both in floats */
  int head_stride;
} HeadScaleParams;

/* Spans of positions whose queries see all their keys, within so many to either side. */
typedef struct SpanParams {
  const int *offsets; /* one more item than requests; null if there are no spans */
  const int *ends;    /* [count][2] */
  int count;
  int behind;
  int ahead;
  int unused;
} SpanParams;

/* The options that decide which keys a request sees, and where its page ids are; see request.h.
 * Each array has an item for each request, or is null. */
typedef struct RangeParams {
  const int *table_rows;
  const int *table_offsets; /* one more item than requests */
  const int *positions;
  const int *first_keys;
  int table_size; /* bounds table_rows or table_offsets */
  int lengths_from_offsets;
  int causal;
  int window; /* 0 for none */
  Divisor chunk;
  int chunks_from_first_key;
  int lookahead;
  int wide_lengths; /* kv_lens has 64 bits an item */
  int wide_rows;    /* table_rows has */
  int unused;
  SpanParams spans;
} RangeParams;

/* Where each request's queries are, and which new keys they see. */
typedef struct QueryParams {
  const int *offsets;        /* one more item than requests; null if each has max_len */
  const unsigned *tree_mask; /* or null */
  long long tree_stride;     /* in words */
  int count;                 /* rows of q */
  int max_len;
  int decode_limit; /* a request with more queries belongs to the append kernel */
  Divisor q_per_kv;
  int heads;
  int clears_padding; /* the rows that no request has */
} QueryParams;

/* y = clamp((out + shift) * smooth * scale * scales, min, max), unless scale is 0. */
typedef struct ShapingParams {
  const float *shift; /* [q_heads][head_dim_v], or null */
  const float *smooth;
  float scale;
  float min;
  float max;
  int divides; /* by `scales` */
  HeadScaleParams scales;
} ShapingParams;

typedef struct AppendParams {
  struct Schedule *schedule;
  int kv_heads;
  int tile_shift; /* log2 of the rows in a tile */
  int step_shift; /* log2 of the tokens in a step */
  int blocks;
  int slots;         /* that the workspace has, each for one tile */
  int request_items; /* if not 0 there is no schedule, and each request has so many numbers */
  int shapes_scores; /* otherwise their one scale is positive, and the softmax applies it */
  int is_plain;      /* nor is there a tree, a span, a chunk or a shaped output */
  int step_mask;     /* clears these bits of an item's first key, to align its steps */
  int cached_keys;   /* of one head, as many as stay in L2 */
} AppendParams;

/* For requests that share their first pages; see attention/decode/sharing.cuh. */
typedef struct SharingParams {
  struct SharedPrefix *prefixes; /* in the workspace */
  int is_in_use;                 /* set by a kernel that has filled them */
  int tile_rows;
  int tile_members;
  int first_row; /* of the partial results */
  int head_rows; /* of those, for each KV head */
  int unused;
} SharingParams;

/* Fields are in the order in which a decode block needs them, since each new 64 bytes is a cache
 * miss. */
typedef struct AttentionParams {
  const int *kv_lens;
  int batch;
  int kv_room; /* the most keys that a request may have */
  int cut;
  int step_shift;   /* log2 of the tokens in a step */
  int has_options;  /* ..._OPTIONS */
  int sharers;      /* how many of the first requests may share pages */
  int switch_steps; /* as long as it takes a block to move on to another request */
  Divisor shares;

  long long page_table_stride; /* in entries */
  Divisor page_size;           /* zeros for a contiguous cache: one page holds the request */
  unsigned page_count;
  CacheParams k;
  CacheParams v;
  int head_dim;
  int head_dim_v;

  int group_rows; /* of one KV head, in a request of decode_limit queries or in one lap */
  int rows_per_block;
  RowParams q;
  ScaleParams k_scales;
  ScaleParams v_scales;
  const float *alibi_slopes; /* or null */
  float score_scale;         /* the softmax scale times log2(e) */
  float soft_cap;            /* times log2(e); 0 for none */

  /* Where all requests have the same steps, a share may have so many of them, or one that is cut
   * into so many splits. With 0 requests it never does; see decode/schedule.cuh. */
  int even_requests;
  Divisor even_splits;
  int prefix_cost; /* of a step over shared pages, in halves of a request's own */
  int unused_too;

  /* Results of the splits of requests. */
  float *partial_values; /* [slots][rows][head_dim_v] */
  float *partial_stats;  /* [slots][rows][2]: base score, sum of weights */
  int slot_rows;         /* in decode: group_rows for each KV head */
  int slots_per_request; /* for CUT_BY_LENGTH */
  int combined_rows;     /* by each block of the latent combining kernel */
  int lap_shift;         /* log2 of the laps that a request may have */

  RowParams out;
  RowParams lse;     /* data may be null */
  const void *sinks; /* or null */
  float lse_scale;   /* from base 2 to the caller's base */
  int out_dtype;

  RangeParams ranges;
  QueryParams queries;
  FineScaleParams k_fine;
  FineScaleParams v_fine;
  ShapingParams shaping;
  AppendParams append;

  RowParams q_tail; /* the queries' channels from LATENT_HEAD_DIM_V on */
  HeadScaleParams q_scales;
  int alibi_stride; /* in floats, from one request to the next */
  int alibi_is_symmetric;
  int sink_dtype;
  int unused;
  SharingParams sharing;
} AttentionParams;

KERNEL_STATIC_ASSERT(sizeof(AttentionParams) == 808, "host and device must agree on the layout");
