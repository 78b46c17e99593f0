#include "check/attention/reference.h"

#include <math.h>
#include <stdlib.h>

static bool tree_hides(const ReferenceMask *mask, long key) {
  const long bit = key - mask->first_new_key;
  return mask->tree != NULL && bit >= 0 && (mask->tree[bit / 32] >> bit % 32 & 1) == 0;
}

/* A key that the tree hides takes up no position. */
static long hidden_before(const ReferenceMask *mask, long key) {
  long hidden = 0;
  const long first = mask->first_new_key > 0 ? mask->first_new_key : 0;
  for (long other = first; mask->tree != NULL && other < key; ++other)
    hidden += tree_hides(mask, other);
  return hidden;
}

static long key_position(const ReferenceMask *mask, long key) {
  return key - hidden_before(mask, key);
}

static long query_position(const ReferenceMask *mask) {
  return mask->position - hidden_before(mask, mask->first_new_key + mask->query);
}

static bool shares_span(const ReferenceMask *mask, long key) {
  if ((mask->span_window != 0 && key <= mask->position - mask->span_window) ||
      (mask->span_lookahead != 0 && key > mask->position + mask->span_lookahead))
    return false;
  for (const int *span = mask->spans; span < mask->spans + 2 * mask->span_count; span += 2)
    if (span[0] <= key && key < span[1] && span[0] <= mask->position && mask->position < span[1])
      return true;
  return false;
}

static bool list_hides(const ReferenceMask *mask, long key) {
  for (long i = 0; i < mask->list_count; ++i)
    if (mask->list[i] == key / mask->block)
      return false;
  return mask->list != NULL;
}

bool reference_sees(const ReferenceMask *mask, long key) {
  if (key < mask->first_key || list_hides(mask, key))
    return false;
  if (mask->spans != NULL && shares_span(mask, key))
    return true;
  if ((mask->causal || mask->window != 0 || mask->chunk != 0 || mask->lookahead != 0) &&
      key > mask->position + mask->lookahead)
    return false;
  if (tree_hides(mask, key))
    return false;
  if (mask->window != 0 && key_position(mask, key) <= query_position(mask) - mask->window)
    return false;
  if (mask->chunk == 0)
    return true;
  const long own = query_position(mask) - mask->chunk_origin;
  const long other = key_position(mask, key) - mask->chunk_origin;
  if (mask->lookahead != 0 && (own < 0 || other / mask->chunk > own / mask->chunk))
    return false;
  return own <= 0 || other >= own / mask->chunk * mask->chunk;
}

static double score(const ReferenceQuery *query, const ReferenceKeys *keys, long key) {
  double product = 0;
  for (size_t d = 0; d < keys->head_dim; ++d)
    product += query->q[d] * keys->k[(size_t)key * keys->head_dim + d];
  product *= query->scale;
  if (query->soft_cap != 0)
    product = query->soft_cap * tanh(product / query->soft_cap);
  if (query->slope == 0)
    return product;
  const double ahead = (double)(key_position(&query->mask, key) - query_position(&query->mask));
  return product + query->slope * (query->is_symmetric ? -fabs(ahead) : ahead);
}

double reference_attention(const ReferenceQuery *query, const ReferenceKeys *keys, double *out) {
  double *scores = calloc((size_t)keys->length + 1, sizeof *scores);
  if (scores == NULL)
    abort();
  double largest = query->sink != NULL ? *query->sink : -INFINITY;
  for (long key = 0; key < keys->length; ++key) {
    scores[key] = reference_sees(&query->mask, key) ? score(query, keys, key) : -INFINITY;
    largest = fmax(largest, scores[key]);
  }
  for (size_t d = 0; d < keys->head_dim_v; ++d)
    out[d] = 0;
  double sum = query->sink != NULL ? exp(*query->sink - largest) : 0;
  for (long key = 0; key < keys->length; ++key) {
    if (scores[key] == -INFINITY)
      continue;
    const double weight = exp(scores[key] - largest);
    sum += weight;
    for (size_t d = 0; d < keys->head_dim_v; ++d)
      out[d] += weight * keys->v[(size_t)key * keys->head_dim_v + d];
  }
  free(scores);
  if (largest == -INFINITY)
    return largest;
  for (size_t d = 0; d < keys->head_dim_v; ++d)
    out[d] /= sum;
  return largest + log(sum);
}
