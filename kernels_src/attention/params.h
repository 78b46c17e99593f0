/* The contract between loader/ops/attention/attention.c and the attention kernels. Valid as C11 and
 * under NVRTC. Strides are in bytes unless they say otherwise. */
#ifndef CUBINET_ATTENTION_PARAMS_H
#define CUBINET_ATTENTION_PARAMS_H

#include "common/integers.h"
#include "traits.h"

/* The order in which decode, append and latent kernels list their properties. */
enum {
  ATTENTION_KV_DTYPE,
  ATTENTION_DTYPE,
  ATTENTION_HEAD_DIM,
  ATTENTION_HEAD_DIM_V,
  ATTENTION_Q_LEN,
  ATTENTION_Q_PER_KV,
  ATTENTION_PAGE_SIZE,
  ATTENTION_TILE_ROWS,   /* that one block serves; a row is one head of one query */
  ATTENTION_TILE_TOKENS, /* tokens that one block takes in a step; a power of two */
};

/* Token and request indices stay below this, so that rounding them up cannot overflow. */
enum { ATTENTION_MAX_INDEX = 1 << 30 };

/* Beyond this many rows of one KV head, several queries always go to an append kernel. */
enum { DECODE_MOST_ROWS = 32 };

/* Wider heads go to an append kernel too, unless a latent kernel serves them. */
enum { DECODE_LARGEST_HEAD_DIM = 512 };

/* The KV heads whose tiles an append kernel takes together, longest first. */
enum { APPEND_HEADS_AT_ONCE = 8 };

/* What the latent kernels serve. */
enum { LATENT_HEAD_DIM = 576, LATENT_HEAD_DIM_V = 512, LATENT_MOST_QUERIES = 16384 };

/* A piece leaves 2 KB in the workspace for each row, so it should not be shorter than this. */
enum { LATENT_STEP_TOKENS = 64 };

/* Where requests are cut; see decode/schedule.cuh. */
enum {
  CUT_AT_SHARES, /* wherever a share ends */
  CUT_SPARINGLY, /* the same, but a short batch takes only half of the shares */
  CUT_NOWHERE,   /* share r is request r, and nothing is left to combine */
  CUT_BY_LENGTH  /* into pieces that the request's own length decides: batch-invariant */
};

/* What a call asks for, besides one query over all keys. */
enum {
  NO_OPTIONS,
  ANY_OPTIONS,
  COMMON_OPTIONS /* more queries, other tables, a window, a tree or sinks, over an 8-bit cache */
};

/* For CUT_BY_LENGTH, in powers of two: the fewest steps in a piece, and the most pieces. */
enum { PIECE_STEPS_SHIFT = 3, PIECE_COUNT_SHIFT = 5 };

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

/* A tensor with one row for each query token and head. */
typedef struct RowParams {
  char *data;
  long long token_stride;
  long long head_stride;
} RowParams;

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
  int unused;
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

/* y = clamp((out + shift) * smooth * scale, min, max), unless scale is 0. */
typedef struct ShapingParams {
  const float *shift; /* [q_heads][head_dim_v], or null */
  const float *smooth;
  float scale;
  float min;
  float max;
  int unused;
} ShapingParams;

/* The work of an append call, in the workspace; see append/schedule.cu. */
typedef struct Schedule {
  int next_item; /* the first that no block has taken */
  int items;
  int slots;
  int entries; /* of type ScheduleEntry, which follow */
} Schedule;

typedef struct ScheduleEntry {
  int first_item;
  int first_slot;
  int request;
  int pieces; /* of each of its tiles; they take slots only if there are several */
} ScheduleEntry;

typedef struct AppendParams {
  Schedule *schedule;
  int kv_heads;
  int tile_shift; /* log2 of the rows in a tile */
  int step_shift; /* log2 of the tokens in a step */
  int blocks;
  int slots;         /* that the workspace has, each for one tile */
  int request_items; /* if not 0 there is no schedule, and each request has so many numbers */
} AppendParams;

/* Fields are in the order in which a decode block needs them, since each new 64 bytes is a cache
 * miss. */
typedef struct AttentionParams {
  const int *kv_lens;
  int batch;
  int kv_room; /* the most keys that a request may have */
  int cut;
  int step_shift;  /* log2 of the tokens in a step */
  int has_options; /* ..._OPTIONS */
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

  /* Results of the pieces of requests. */
  float *partial_values; /* [slots][rows][head_dim_v] */
  float *partial_stats;  /* [slots][rows][2]: base score, sum of weights */
  int slot_rows;         /* in decode: group_rows for each KV head */
  int slots_per_request; /* for CUT_BY_LENGTH */
  int combined_rows;     /* by each block of the latent combining kernel */
  int lap_shift;         /* log2 of the laps that a request may have; see decode/schedule.cuh */

  RowParams out;
  RowParams lse;      /* data may be null */
  const float *sinks; /* or null */
  float lse_scale;    /* from base 2 to the caller's base */
  int out_dtype;

  RangeParams ranges;
  QueryParams queries;
  FineScaleParams k_fine;
  FineScaleParams v_fine;
  ShapingParams shaping;
  AppendParams append;
} AttentionParams;

KERNEL_STATIC_ASSERT(sizeof(AttentionParams) == 608, "host and device must agree on the layout");

#endif
