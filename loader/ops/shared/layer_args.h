/* Validates what attention and the cache write have in common: the shape, the requests' queries,
 * and the cache. Defaults are made explicit. */
#ifndef CUBINET_LAYER_ARGS_H
#define CUBINET_LAYER_ARGS_H

#include <stdbool.h>

#include "cubinet/attention.h"

enum { MOST_Q_HEADS = 1 << 20, LARGEST_HEAD_DIM = 1 << 16 };

/* Makes v a copy of k, if the cache is latent. It comes first. */
cubinet_status resolve_latent_cache(cubinet_attention_args *args);

cubinet_status resolve_layer(cubinet_attention_args *args);

/* Whether requests find their keys by offsets, so that together they have no more than the table.
 */
static inline bool has_key_offsets(const cubinet_attention_args *args) {
  return args->page_table_offsets != NULL || args->kv_offsets != NULL;
}

/* The entries from the first of K's and V's page tables to the other; 0 unless their rows
 * interleave. It relies on no default. */
int64_t table_gap(const cubinet_attention_args *args);

/* The most keys that a request may have: kv_capacity, or what stands for it. */
int kv_room(const cubinet_attention_args *args);

/* These two check what only a launch needs: pointers, and the size of the pool. They rely on no
 * default. */
cubinet_status check_cache_memory(const cubinet_attention_args *args);
cubinet_status check_request_memory(const cubinet_attention_args *args);

/* Comes after matching, so that a head dim without a kernel is not blamed on its strides. */
cubinet_status resolve_cache_strides(cubinet_attention_args *args);

#endif
