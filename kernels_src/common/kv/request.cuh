// A request as the kernels see it: its rows, their masks, and the addresses of its tokens.
//
// The rows of one KV head run over the request's queries and, within each, over the head's group.
#pragma once

#include "common/warp.cuh"
#include "ptx/memory.cuh"

#define READ_ITEM(array, index) ptx::load_constant((array) + (index))
#include "common/kv/request.h"

DEVICE Request read_request(const AttentionParams &params, int index) {
  return describe_request(&params, index, stored_length(&params, index));
}

DEVICE int query_of_row(const AttentionParams &params, int row) {
  return params.has_options ? int(divide(u32(row), params.queries.q_per_kv)) : 0;
}

DEVICE int head_of_row(const AttentionParams &params, int kv_head, int row) {
  if (!params.has_options)
    return kv_head * params.group_rows + row;
  return (kv_head - query_of_row(params, row)) * int(params.queries.q_per_kv.value) + row;
}

DEVICE int rows_of(const AttentionParams &params, int queries) {
  return queries * int(params.queries.q_per_kv.value);
}

// The keys that all the queries from `first` to `last` see, so that they need no mask. With
// ALiBi, a tree bears on every key.
DEVICE Span unmasked_keys(const AttentionParams &params, const Request &request, int first,
                          int last) {
  const int lowest = look_back(&params, &request, request.position + last);
  Span keys = keys_among(&params, &request, positions_from(&params, &request, lowest, first));
  if (params.queries.tree_mask != nullptr)
    keys.end = params.alibi_slopes != nullptr ? 0 : min(keys.end, request.length - request.queries);
  return keys;
}

DEVICE u32 low_bits(int count) {
  return u32((u64(1) << clamped(count, 0, 32)) - 1);
}

// Bit i says whether `key` + i is one of the keys.
DEVICE u32 bits_of(const Span &keys, int key) {
  return low_bits(keys.end - key) & ~low_bits(keys.begin - key);
}

struct TokenPlace {
  u32 page; // outside the pool if the token is not to be touched
  u32 token;

  // `Strides` is CacheParams or FineScaleParams.
  template <class Strides>
  DEVICE u64 offset(const Strides &strides, int kv_head) const {
    return page * u64(strides.page_stride) + token * u64(strides.token_stride) +
           u32(kv_head) * u64(strides.head_stride);
  }
};

// Starts the read of the page id. Unless the token is `wanted`, nothing is read.
DEVICE TokenPlace look_up_token(const AttentionParams &params, const int *page_table,
                                i64 first_entry, int token, bool wanted) {
  const u32 entry = divide(u32(token), params.page_size);
  TokenPlace place = {wanted ? u32(first_entry) + entry : ~0U,
                      u32(token) - entry * params.page_size.value};
  if (wanted && page_table != nullptr)
    place.page = ptx::load_now(page_table + first_entry + entry);
  return place;
}
