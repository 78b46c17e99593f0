// A variant of the decode kernel: its sizes, and what a warp does with one tile of 16 tokens.
#pragma once

#include "attention/carry.cuh"
#include "attention/decode/operands.cuh"
#include "attention/decode/softmax.cuh"

namespace {

using Query = format::QUERY_FORMAT;
using Cache = format::CACHE_FORMAT;
using Operand = Cache::Operand;
using Softmax = RunningSoftmax<Operand>;

constexpr int kHeadDim = HEAD_DIM;
constexpr int kColumnRows = 8;
constexpr int kOwnColumns = TILE_ROWS / kColumnRows;
constexpr int kFragments = kHeadDim / 16; // of 16 channels
constexpr bool kQuantised = Cache::kBits < 16;
constexpr bool kNibbles = Cache::kBits == 4;
constexpr int kRowBytes = kHeadDim * Cache::kBits / 8;

// Measured on an H200. Two blocks of about 64 KB keep memory busy, and one covers for the other at
// the end of a split; a third block or a deeper ring only lengthens the start. The smallest tiles
// gain 11% from a third stage.
constexpr int kWarps = kRowBytes > 256 ? 1024 / kRowBytes : 4;
constexpr int kStages = kRowBytes == 64 ? 3 : 2;

// Over shared pages each warp has its own rows, and two columns halve what it reads for them. The
// widest tile of an 8-bit cache has no registers to spare.
constexpr bool kSharesPages = !kNibbles && kHeadDim <= PREFIX_LARGEST_HEAD_DIM &&
                              (!kQuantised || kOwnColumns * kHeadDim <= 256);
constexpr int kPrefixColumns = kSharesPages && kHeadDim <= 128 ? 2 : kOwnColumns;
constexpr int kPrefixRows = kSharesPages ? kWarps * kPrefixColumns * kColumnRows : 0;

// int4 is bound by its instructions, and gains 14% from a third block where registers allow it.
constexpr int kBlocksPerSm = kNibbles && kOwnColumns * kHeadDim <= 128 ? 3 : 2;

// 200 is the most that leaves the combining kernel room for a dependent launch, which saves 1.5 us.
// Blocks of one or two warps always do. With three blocks it is 152.
constexpr int kRegisters = kBlocksPerSm == 3                  ? 152
                           : kPrefixColumns * kHeadDim <= 128 ? (kQuantised ? 168 : 144)
                           : kPrefixColumns * kHeadDim <= 256 ? 200
                                                              : 255;

constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kStepTokens = kWarps * kTileTokens;

// Of one row.
struct Alibi {
  float slope;
  int anchor;
};

struct SharedStorage {
  Ring<kRowBytes, kStages> rings[kWarps];
  float4 sums[kWarps][kNibbles ? kColumnRows * kHeadDim / 4 : 1]; // they outgrow a tile of int4
  float2 stats[kWarps][kColumnRows];                              // base score, sum of weights
  Alibi alibi[kWarps][TILE_ROWS];
  uint2 findings[kWarps]; // see prefixes.cuh
  ValueOffsets<kNibbles ? kHeadDim : 64> offsets[kNibbles ? kWarps : 1];
  uint2 query_rests[kQuantised ? kOwnColumns * kFragments * kWarpLanes : 1];
};

static_assert(TILE_ROWS % kColumnRows == 0 && kHeadDim % 32 == 0 &&
              kHeadDim <= DECODE_LARGEST_HEAD_DIM);
static_assert(kQuantised || format::kSame<Query, Operand>);
static_assert(kNibbles || sizeof(float) * kColumnRows * kHeadDim <= Tile<kRowBytes>::kBytes);

// Quad q of the warp holds row q of each column. The lane's scores are of two other rows.
template <int kColumns>
struct Queries {
  QueryRow<Query, Cache, kFragments> rows[kColumns];
  float scale[kColumns][2]; // from a raw product to a score
  float bias[kColumns][2];  // what int4's zeros take from a raw product
};

// What a warp has gathered over the tiles of one split.
template <int kColumns>
struct Accumulator {
  Softmax softmax[kColumns];
  float values[kColumns][kFragments][4] = {};
};

using Carries = RowCarry<kFragments, true>[kPrefixColumns];

DEVICE const float *channels_of_head(const AttentionParams &params, const float *table) {
  return expects_channel_scales<Cache>(params) && table != nullptr
             ? table + u64(blockIdx.y) * u32(params.head_dim)
             : nullptr;
}

DEVICE int rest_index(int column, int fragment) {
  return (column * kFragments + fragment) * kWarpLanes + lane_index();
}

template <bool kRefines, int kColumns>
DEVICE void prepare_queries(Queries<kColumns> &queries, SharedStorage &shared,
                            const AttentionParams &params, float score_scale) {
  const float *scales = channels_of_head(params, params.k_fine.of_channels);
  const float *zeros = kNibbles ? channels_of_head(params, params.k_fine.zero_points) : nullptr;
  const bool narrows = kRefines || !format::kSame<Query, Operand>;
#pragma unroll
  for (int column = 0; column < kColumns; ++column) {
    QueryRow<Query, Cache, kFragments> &row = queries.rows[column], rest;
    const float undo =
        narrows ? row.narrow(scales, params.head_dim, kRefines ? &rest : nullptr) : 1;
    float bias = kNibbles ? -row.prepare_for_int4(zeros, params.head_dim) : 0;
    if (kRefines && kNibbles)
      bias -= rest.prepare_for_int4(zeros, params.head_dim);
    if (kRefines && threadIdx.x < kWarpLanes)
#pragma unroll
      for (int i = 0; i < kFragments; ++i)
        shared.query_rests[rest_index(column, i)] = {rest.fragments[i][0], rest.fragments[i][1]};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int owner = 8 * lane_in_quad() + 4 * side;
      queries.scale[column][side] = narrows ? score_scale * from_lane(undo, owner) : score_scale;
      queries.bias[column][side] = kNibbles ? from_lane(bias, owner) : 0.0f;
    }
  }
  if (kRefines)
    ptx::sync_block();
}

template <bool kRefines, int kColumns>
DEVICE void score_tile(float (&scores)[kColumns][4], SharedAddress tile,
                       const Queries<kColumns> &queries, const SharedStorage &shared) {
  // Two chains of MMAs halve the wait for the last one.
  float products[kColumns][2][4] = {};
#pragma unroll
  for (int i = 0; i < 4 * kColumns; ++i)
    products[i / 4][0][i % 4] = queries.bias[i / 4][i % 2];
  for_each_key_fragment<Cache, kRowBytes>(tile, [&](int i, const u32(&keys)[4]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      Operand::mma(products[column][i % 2], keys, queries.rows[column].fragments[i]);
      if constexpr (kRefines) {
        const uint2 rest = shared.query_rests[rest_index(column, i)];
        Operand::mma(products[column][i % 2], keys, {rest.x, rest.y});
      }
    }
  });
#pragma unroll
  for (int column = 0; column < kColumns; ++column)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scores[column][i] =
          fmaf(products[column][1][i], kNibbles ? 1.0f / 16 : 1.0f, products[column][0][i]) *
          queries.scale[column][i % 2];
}

DEVICE bool has_token_scales(const AttentionParams &params, const FineScaleParams &scales) {
  return Cache::kBits == 8 && params.has_options && scales.of_tokens != nullptr;
}

DEVICE TokenScales read_scales(bool present, const float *of_tile) {
  if (!present)
    return {};
  return {true, {of_tile[quad_index()], of_tile[quad_index() + 8]}};
}

// Token scales and the soft cap.
template <int kColumns>
DEVICE void scale_and_cap(float (&scores)[kColumns][4], const AttentionParams &params,
                          const TokenScales &scales) {
  if (scales.present)
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i)
      scores[i / 4][i % 4] *= scales.of_token[i % 4 / 2];
  if (params.soft_cap != 0)
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i)
      scores[i / 4][i % 4] = apply_soft_cap(scores[i / 4][i % 4], params.soft_cap);
}

template <int kColumns, class Offsets>
DEVICE void accumulate_tile(Accumulator<kColumns> &sums, SharedAddress tile, const Offsets &offsets,
                            const float (&scores)[kColumns][4], const TokenScales &scales) {
  u32 weights[kColumns][2];
#pragma unroll
  for (int column = 0; column < kColumns; ++column)
    sums.softmax[column].weigh(scores[column], scales, weights[column], sums.values[column]);
  for_each_value_fragment<Cache, kRowBytes>(tile, offsets, [&](int i, const u32(&values)[4]) {
#pragma unroll
    for (int column = 0; column < kColumns; ++column)
      Operand::mma(sums.values[column][i], values, weights[column]);
  });
}

// A sum of NaN reaches every channel of the rows, in the combining kernel too.
template <int kColumns>
DEVICE void spoil(Accumulator<kColumns> &sums, bool is_spoilt) {
#pragma unroll
  for (int i = 0; i < 2 * kColumns; ++i)
    sums.softmax[i / 2].sum[i % 2] = is_spoilt ? not_a_number() : sums.softmax[i / 2].sum[i % 2];
}

// Calls take_step() so many times, in stretches (carry.cuh). A warp has kKeys in each step.
template <int kKeys, int kColumns, class Step>
DEVICE void take_steps(Accumulator<kColumns> &sums, Carries &carries, u32 steps, Step take_step) {
  constexpr u32 kStretchSteps = kStretchKeys / kKeys;
  // Stretches count from the end, so that one test of the counter serves the inner loop.
  u32 steps_left = steps;
#pragma unroll 1
  while (true) {
#pragma unroll 1
    do
      take_step();
    while (--steps_left % kStretchSteps != 0);
    if (steps_left == 0)
      break;
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      carries[i].set_aside(sums.softmax[i], sums.values[i], 1, steps - steps_left <= kStretchSteps);
  }
  if (steps > kStretchSteps)
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      carries[i].add_to(sums.softmax[i], sums.values[i], 1);
}

} // namespace
