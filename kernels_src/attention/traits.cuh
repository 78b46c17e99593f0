// The properties of a decode or append kernel, in the order of params.h.
#pragma once

#include "attention/params.h"
#include "common/kernel.cuh"

// clang-format off
#define ATTENTION_PROPERTIES(Query, Cache, head_dim, head_dim_v, most_queries, rows, tokens)       \
  {                                                                                                \
    {"kv_dtype", KERNEL_PROPERTY_DTYPE, Cache::kDtype, Cache::kDtype},                             \
    {"dtype", KERNEL_PROPERTY_DTYPE, Query::kDtype, Query::kDtype},                                \
    {"head_dim", KERNEL_PROPERTY_RANGE, 128 / Cache::kBits, head_dim, 128 / Cache::kBits},         \
    {"head_dim_v", KERNEL_PROPERTY_RANGE, 128 / Cache::kBits, head_dim_v, 128 / Cache::kBits},     \
    {"q_len", KERNEL_PROPERTY_RANGE, 1, most_queries},                                             \
    {"q_per_kv", KERNEL_PROPERTY_RANGE, 1, 128},                                                   \
    {"page_size", KERNEL_PROPERTY_RANGE, 0, ATTENTION_MAX_INDEX},                                  \
    {"tile_rows", KERNEL_PROPERTY_NUMBER, rows, rows},                                             \
    {"tile_tokens", KERNEL_PROPERTY_NUMBER, tokens, tokens},                                       \
  }
// clang-format on
