/* Attention for one query row, in fp64. Shares no code with the kernels. */
#ifndef CUBINET_REFERENCE_ATTENTION_H
#define CUBINET_REFERENCE_ATTENTION_H

#include <stddef.h>

typedef struct ReferenceKeys {
  const double *k; /* [length][head_dim] */
  const double *v; /* [length][head_dim] */
  size_t length;
  size_t head_dim;
} ReferenceKeys;

/* Writes head_dim values to `out`, and returns the natural log-sum-exp. */
double reference_attention(const double *q, const ReferenceKeys *keys, double scale, double *out);

#endif
