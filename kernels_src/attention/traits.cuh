// The properties of a decode, append or latent kernel, which has Query, Cache and kStepTokens.
#pragma once

#include "attention/params.h"
#include "common/kernel.cuh"

// A variant for scales that are finer than a head's defines this as 1.
#ifndef FINE_SCALES
#define FINE_SCALES 0
#endif

constexpr bool kFineScales = FINE_SCALES;

// With 8 bits, another variant serves the coarser ones.
#define LEAST_SCALE_MODE (FINE_SCALES && Cache::kBits == 8 ? CUBINET_SCALE_PER_CHANNEL : 0)

#define ATTENTION_PROPERTIES(most_dim, most_dim_v, most_queries, finest_scales, rows, shared_rows) \
  KERNEL_PROPERTIES(AttentionProperties, .kv_dtype = Cache::kDtype, .dtype = Query::kDtype,        \
                    .head_dim = {128 / Cache::kBits, most_dim, 128 / Cache::kBits},                \
                    .head_dim_v = {128 / Cache::kBits, most_dim_v, 128 / Cache::kBits},            \
                    .q_len = {1, most_queries}, .q_per_kv = {1, 128},                              \
                    .page_size = {0, ATTENTION_MAX_INDEX}, .latent = {0, 1},                       \
                    .scale_mode = {LEAST_SCALE_MODE, finest_scales}, .tile_rows = (rows),          \
                    .tile_tokens = kStepTokens, .prefix_rows = (shared_rows))

#define LATENT_PROPERTIES(rows)                                                                    \
  KERNEL_PROPERTIES(                                                                               \
      AttentionProperties, .kv_dtype = Cache::kDtype, .dtype = Query::kDtype,                      \
      .head_dim = LATENT_HEAD_DIM, .head_dim_v = LATENT_HEAD_DIM_V,                                \
      .q_len = {1, LATENT_MOST_QUERIES}, .q_per_kv = {1, 128},                                     \
      .page_size = {0, ATTENTION_MAX_INDEX}, .latent = 1,                                          \
      .scale_mode = {FINE_SCALES ? CUBINET_SCALE_PER_TOKEN : 0,                                    \
                     FINE_SCALES ? CUBINET_SCALE_PER_TOKEN : CUBINET_SCALE_PER_HEAD},              \
      .tile_rows = (rows), .tile_tokens = kStepTokens, .prefix_rows = 0)
