/* Attention for one query row, in fp64. Shares no code with the kernels. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct ReferenceKeys {
  const double *k; /* [length][head_dim] */
  const double *v; /* [length][head_dim_v] */
  long length;
  size_t head_dim;
  size_t head_dim_v;
} ReferenceKeys;

/* Zero turns off each field after the position. */
typedef struct ReferenceMask {
  long position;
  bool causal;
  long first_key;
  long window;
  long chunk;
  const uint32_t *tree; /* a bit for each key from first_new_key on */
  long first_new_key;
  long query; /* its index among the new keys */
  long chunk_origin;
  long lookahead;
  const int *spans; /* [span_count][2] */
  long span_count;
  long span_window;
  long span_lookahead;
  const int *list; /* of blocks, none of them twice */
  long list_count;
  long block;
} ReferenceMask;

typedef struct ReferenceQuery {
  const double *q;
  double scale;
  ReferenceMask mask;
  double soft_cap;
  double slope;
  bool is_symmetric;  /* its ALiBi */
  const double *sink; /* or null */
} ReferenceQuery;

bool reference_sees(const ReferenceMask *mask, long key);

/* Writes head_dim_v values to `out`, and returns the natural log-sum-exp. */
double reference_attention(const ReferenceQuery *query, const ReferenceKeys *keys, double *out);
