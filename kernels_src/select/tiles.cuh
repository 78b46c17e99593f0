// The keys of a scoring kernel, which go from global memory straight to the A operands of its MMAs.
// Queries and keys have a lane's channels in the same order, so that may be any. e4m3 is multiplied
// in fp16, where its products are exact and are added in fp32.
//
// The includer's variant defines FORMAT.
#pragma once

#include "select/sight.cuh"

using Format = format::FORMAT;
using Operand = Format::Operand;

constexpr int kTile = SCORE_TILE_KEYS;
constexpr int kSteps = SCORE_HEAD_DIM / 16, kChunks = SCORE_HEAD_DIM * Format::kBits / 8 / 64;

// A quarter of a query's or a key's channels.
struct Quarter {
  uint4 chunks[kChunks];

  DEVICE void load(const char *row, bool present, int head_dim) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int chunk = 4 * i + lane_in_quad();
      chunks[i] = present && chunk * 128 < head_dim * Format::kBits
                      ? reinterpret_cast<const uint4 *>(row)[chunk]
                      : uint4{};
    }
  }

  // Its four channels for one MMA.
  template <class Codes = Format>
  DEVICE uint2 operand(int step) const {
    if constexpr (Codes::kBits == 8) {
      const uint4 chunk = chunks[step / 4];
      const u32 words[] = {chunk.x, chunk.y, chunk.z, chunk.w};
      return {Codes::template upcast<0, 1>(words[step % 4]),
              Codes::template upcast<2, 3>(words[step % 4])};
    } else {
      const uint4 chunk = chunks[step / 2];
      return step % 2 == 0 ? uint2{chunk.x, chunk.y} : uint2{chunk.z, chunk.w};
    }
  }
};

DEVICE float weight_of(const SelectParams &params, int query, int head) {
  return head >= params.call.queries.heads ? 0
         : params.weights == nullptr       ? 1
                                           : params.weights[query * params.weights_stride + head];
}
