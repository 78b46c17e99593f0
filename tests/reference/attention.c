#include "reference/attention.h"

#include <math.h>

bool reference_sees(const ReferenceMask *mask, long key) {
  if (key < mask->first_key)
    return false;
  if ((mask->causal || mask->window != 0 || mask->chunk != 0) && key > mask->position)
    return false;
  const long bit = key - mask->first_new_key;
  if (mask->tree != NULL && bit >= 0 && (mask->tree[bit / 32] >> bit % 32 & 1) == 0)
    return false;
  if (mask->window != 0 && key <= mask->position - mask->window)
    return false;
  return mask->chunk == 0 || key / mask->chunk == mask->position / mask->chunk;
}

static double score(const ReferenceQuery *query, const ReferenceKeys *keys, long key) {
  double product = 0;
  for (size_t d = 0; d < keys->head_dim; ++d)
    product += query->q[d] * keys->k[(size_t)key * keys->head_dim + d];
  product *= query->scale;
  if (query->soft_cap != 0)
    product = query->soft_cap * tanh(product / query->soft_cap);
  return product + query->slope * (double)(key - query->mask.position);
}

double reference_attention(const ReferenceQuery *query, const ReferenceKeys *keys, double *out) {
  double largest = query->sink != NULL ? *query->sink : -INFINITY;
  for (long key = 0; key < keys->length; ++key)
    if (reference_sees(&query->mask, key))
      largest = fmax(largest, score(query, keys, key));
  for (size_t d = 0; d < keys->head_dim_v; ++d)
    out[d] = 0;
  if (largest == -INFINITY)
    return largest;

  double sum = query->sink != NULL ? exp(*query->sink - largest) : 0;
  for (long key = 0; key < keys->length; ++key) {
    if (!reference_sees(&query->mask, key))
      continue;
    const double weight = exp(score(query, keys, key) - largest);
    sum += weight;
    for (size_t d = 0; d < keys->head_dim_v; ++d)
      out[d] += weight * keys->v[(size_t)key * keys->head_dim_v + d];
  }
  for (size_t d = 0; d < keys->head_dim_v; ++d)
    out[d] /= sum;
  return largest + log(sum);
}
