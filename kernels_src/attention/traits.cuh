// The properties of a decode, append or latent kernel, in the order of params.h.
#pragma once

#include "attention/params.h"
#include "common/kernel.cuh"

// clang-format off
#define PROPERTIES_WITH_DIMS(Query, Cache, key_dims, value_dims, most_queries, rows, tokens)       \
  {                                                                                                \
    {"kv_dtype", KERNEL_PROPERTY_DTYPE, Cache::kDtype, Cache::kDtype},                             \
    {"dtype", KERNEL_PROPERTY_DTYPE, Query::kDtype, Query::kDtype},                                \
    {"head_dim", key_dims},                                                                        \
    {"head_dim_v", value_dims},                                                                    \
    {"q_len", KERNEL_PROPERTY_RANGE, 1, most_queries},                                             \
    {"q_per_kv", KERNEL_PROPERTY_RANGE, 1, 128},                                                   \
    {"page_size", KERNEL_PROPERTY_RANGE, 0, ATTENTION_MAX_INDEX},                                  \
    {"tile_rows", KERNEL_PROPERTY_NUMBER, rows, rows},                                             \
    {"tile_tokens", KERNEL_PROPERTY_NUMBER, tokens, tokens},                                       \
  }
// clang-format on

#define DIMS_UP_TO(Cache, most) KERNEL_PROPERTY_RANGE, 128 / Cache::kBits, most, 128 / Cache::kBits
#define DIMS_EXACTLY(only) KERNEL_PROPERTY_RANGE, only, only

#define ATTENTION_PROPERTIES(Query, Cache, head_dim, head_dim_v, most_queries, rows, tokens)       \
  PROPERTIES_WITH_DIMS(Query, Cache, DIMS_UP_TO(Cache, head_dim), DIMS_UP_TO(Cache, head_dim_v),   \
                       most_queries, rows, tokens)

#define LATENT_PROPERTIES(Query, Cache, rows, tokens)                                              \
  PROPERTIES_WITH_DIMS(Query, Cache, DIMS_EXACTLY(LATENT_HEAD_DIM),                                \
                       DIMS_EXACTLY(LATENT_HEAD_DIM_V), LATENT_MOST_QUERIES, rows, tokens)
