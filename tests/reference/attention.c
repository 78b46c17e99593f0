#include "reference/attention.h"

#include <math.h>

static double score(const double *q, const ReferenceKeys *keys, size_t token, double scale) {
  double product = 0;
  for (size_t d = 0; d < keys->head_dim; ++d)
    product += q[d] * keys->k[token * keys->head_dim + d];
  return scale * product;
}

double reference_attention(const double *q, const ReferenceKeys *keys, double scale, double *out) {
  double largest = -INFINITY, sum = 0;
  for (size_t token = 0; token < keys->length; ++token)
    largest = fmax(largest, score(q, keys, token, scale));
  for (size_t d = 0; d < keys->head_dim; ++d)
    out[d] = 0;
  if (keys->length == 0)
    return -INFINITY;

  for (size_t token = 0; token < keys->length; ++token) {
    const double weight = exp(score(q, keys, token, scale) - largest);
    sum += weight;
    for (size_t d = 0; d < keys->head_dim; ++d)
      out[d] += weight * keys->v[token * keys->head_dim + d];
  }
  for (size_t d = 0; d < keys->head_dim; ++d)
    out[d] /= sum;
  return largest + log(sum);
}
