/* The contract between loader/ops/attention and the attention kernels, beyond the parameters in
 * common/kv/params.h. Valid as C11 and under NVRTC. */
#pragma once

#include "common/kv/params.h"

/* Of the decode, append and latent kernels. */
#define ATTENTION_ROLE(X)                                                                          \
  X(kv_dtype, DTYPE)                                                                               \
  X(dtype, DTYPE)                                                                                  \
  X(head_dim, RANGE)                                                                               \
  X(head_dim_v, RANGE)                                                                             \
  X(q_len, RANGE)                                                                                  \
  X(q_per_kv, RANGE)                                                                               \
  X(page_size, RANGE)                                                                              \
  X(latent, RANGE)       /* 1 where V is the start of K */                                         \
  X(scale_mode, RANGE)   /* the finer of K's and V's */                                            \
  X(tile_rows, NUMBER)   /* that one block serves; a row is one head of one query */               \
  X(tile_tokens, NUMBER) /* that one block takes in a step; a power of two */                      \
  X(prefix_rows, NUMBER) /* that it serves at once over shared pages; 0 if it shares none */
DECLARE_ROLE(Attention, ATTENTION_ROLE);

/* Beyond this many rows of one KV head, several queries always go to an append kernel. */
enum { DECODE_MOST_ROWS = 32 };

/* Wider heads go to an append kernel too, unless a latent kernel serves them. */
enum { DECODE_LARGEST_HEAD_DIM = 512 };

/* The KV heads whose tiles an append kernel takes together, longest first. */
enum { APPEND_HEADS_AT_ONCE = 8 };

/* Of a request that a latent kernel serves. */
enum { LATENT_MOST_QUERIES = 16384 };

/* A split leaves 2 KB in the workspace for each row, so it should not be shorter than this. */
enum { LATENT_STEP_TOKENS = 64 };

/* Where requests are cut; see decode/schedule.cuh. */
enum {
  CUT_AT_SHARES, /* wherever a share ends */
  CUT_SPARINGLY, /* the same, but a short batch takes only half of the shares */
  CUT_NOWHERE,   /* share r is request r, and nothing is left to combine */
  CUT_BY_LENGTH  /* into splits that the request's own length decides: batch-invariant */
};

/* For CUT_BY_LENGTH, in powers of two: the fewest steps in a split, and the most splits. */
enum { SPLIT_STEPS_SHIFT = 3, SPLIT_COUNT_SHIFT = 5 };

/* Decode looks for shared prefixes of at least so many tokens, up to that head dim. */
enum { SHORTEST_PREFIX = 512, PREFIX_LARGEST_HEAD_DIM = 256 };

/* Of a request, in the workspace. Both are 0 if it shares nothing. */
typedef struct SharedPrefix {
  int steps;
  unsigned members; /* a bit for each request of its window that is in the same tile */
} SharedPrefix;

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
  int splits; /* of each of its tiles; they take slots only if there are several */
} ScheduleEntry;
