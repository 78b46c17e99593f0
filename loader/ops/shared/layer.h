/* What attention and the cache write have in common: the shape, the requests' queries, and the KV
 * cache. */
#pragma once

#include "common/kv/params.h"
#include "cubinet/attention.h"
#include "ops/shared/rows.h"

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument names a member. */
#define CACHE_OPERANDS(cache)                                                                      \
  OPTIONAL(cache.data, 16), OPTIONAL(cache.page_table, 4), OPTIONAL(cache.scales, 4),              \
      OPTIONAL(cache.zero_points, 16)
/* NOLINTEND(bugprone-macro-parentheses) */
#define LAYER_OPERANDS                                                                             \
  CACHE_OPERANDS(k), CACHE_OPERANDS(v), OPTIONAL(kv_lens, 4), OPTIONAL(q_offsets, 4),              \
      OPTIONAL(page_table_rows, 4), OPTIONAL(page_table_offsets, 4), OPTIONAL(kv_offsets, 4)

/* layer_args.c */

/* Checks them and makes their defaults explicit. V becomes a copy of K if the cache is latent. */
cubinet_status resolve_layer(cubinet_attention_args *args);

/* What resolve_layer learns by comparing the addresses of K and V. */
int64_t relate_caches(const cubinet_cache *k, const cubinet_cache *v, int64_t page_table_stride,
                      bool is_latent);

/* Whether requests find their keys by offsets, so that together they have no more than the table.
 */
static inline bool has_key_offsets(const cubinet_attention_args *args) {
  return args->page_table_offsets != NULL || args->kv_offsets != NULL;
}

/* The most keys that a request may have: kv_capacity, or what stands for it. */
int kv_room(const cubinet_attention_args *args);

/* These two check what only a launch needs: that operands are there, and the size of the pool. */
cubinet_status check_cache_memory(const cubinet_attention_args *args);
cubinet_status check_request_memory(const cubinet_attention_args *args);

/* Comes after matching, so that a head dim without a kernel is not blamed on its strides. */
cubinet_status resolve_cache_strides(cubinet_attention_args *args);
cubinet_status resolve_page_table(cubinet_attention_args *args); /* its last step */

/* layer_params.c: the requests, their masks and the cache; and then their addresses. */
void fill_layer_params(const cubinet_attention_args *args, AttentionParams *params);
void bind_layer(const cubinet_attention_args *args, AttentionParams *params);
