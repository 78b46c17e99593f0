/* A batch of a recurrent layer with its pools, and the walk that verifies a call against a
 * token-by-token recurrence in fp64. */
#pragma once

#include "check/buffer.h"
#include "check/report.h"

/* What the batch does beyond running on from its slots. */
typedef enum Errand { PLAIN, STATELESS, BOUNDARIES, DRAFTS, TREE, ERRAND_COUNT } Errand;

typedef struct BatchShape {
  Errand errand;
  int batch;
  const int *lengths; /* null for requests of `longest` tokens, and no offsets */
  int longest;
  cubinet_dtype dtype;
  int heads, rows, columns; /* of a state */
  bool is_transposed;       /* its rows are adjacent, not its columns */
  bool drafts_in_slot;      /* the convolution's way with `accepted` */
  bool is_timed;            /* every request has a state, and only outputs are verified */
} BatchShape;

typedef struct Batch {
  BatchShape shape;
  cubinet_states args;
  uint32_t flags;
  int64_t head_stride, row_stride, column_stride;
  Buffer offsets, slots, has_state, accepted, parents, save_slots, first_saves, pool, save_pool;
} Batch;

/* Slots are shuffled and padded, some are outside the pool, and those without a state hold NaN. */
void create_batch(Batch *batch, BatchShape shape, Random *random);
void destroy_batch(Batch *batch);

/* An operator's reference, for one head whose state is [rows][columns]. */
typedef struct Recurrence {
  const void *test;
  const Buffer *out;
  cubinet_dtype dtype;
  int64_t token_stride, head_stride;
  int width;
  double tolerance;
  double state_tolerance;

  /* Takes a token, and returns the size against which its output is judged if that is smaller. */
  double (*advance)(const void *test, int token, int head, double *state, double *output);
} Recurrence;

/* After the call. It also checks that nothing else was written. */
void verify_batch(Batch *batch, const Recurrence *recurrence, Verdict *verdict);
