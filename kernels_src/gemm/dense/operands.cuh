// The operands of the kernels for dense weights. 16 bits and int8 differ only in their MMA: both
// have K blocks of 128 bytes, and steps of 32.
//
// A variant defines FORMAT, that of both operands.
#pragma once

#include "common/formats.cuh"
#include "gemm/tiles.cuh"
#include "ptx/integer_mma.cuh"
#include "ptx/memory.cuh"

using Format = format::FORMAT;

constexpr int kValueBytes = Format::kBits / 8;
constexpr int kBlockBytes = K_BLOCK;

static_assert(kValueBytes == DENSE);

// In a batch, block y of a portable kernel has its own.
DEVICE MatrixParams own_x(const GemmParams &params) {
  return {params.x.data + blockIdx.y * params.batch.x, params.x.stride};
}

// An Accumulation leads from the MMAs of a warp's kStrips by kColumns fragments, whose rows are
// channels, to fp32 sums. Kernels make it before their main loop, so that its loads cost no wait.
// channel_of(i) is that of row 8 * i + quad_index().
#if DENSE == 2

using Accumulator = float;

template <int kStrips, int kColumns>
class Accumulation {
public:
  template <class ChannelOf>
  DEVICE Accumulation(const GemmParams &, int, bool, ChannelOf) {}

  DEVICE void finish(float (&sums)[kStrips][kColumns][4],
                     const Accumulator (&totals)[kStrips][kColumns][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kStrips * kColumns; ++i)
      sums[i / 4 % kStrips][i / 4 / kStrips][i % 4] =
          totals[i / 4 % kStrips][i / 4 / kStrips][i % 4];
  }
};

DEVICE void mma(Accumulator (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  Format::mma(c, a, b);
}

#else

using Accumulator = u32;

// sum = (total - the token's zero point * the sum of the channel's weights) * the token's scale.
// Of the warps that share a result, only the first takes the zero points. Lane l holds the numbers
// of tokens l, l + 32 and so on.
template <int kStrips, int kColumns>
class Accumulation {
public:
  template <class ChannelOf>
  DEVICE Accumulation(const GemmParams &params, int first_token, bool is_first,
                      ChannelOf channel_of)
      : has_points_(is_first && params.zero_points.of_tokens != nullptr) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const u64 place = u64(params.x_scales.row_stride) *
                        u32(min(first_token + i * kWarpLanes + lane_index(), params.m - 1));
      scales_[i] = ptx::load_constant(params.x_scales.data + place);
      points_[i] = has_points_ ? ptx::load_constant(params.zero_points.of_tokens + place) : 0;
    }
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const Channel channel = channel_of(i);
      const int *sums =
          on_side(params.zero_points.weight_sums, channel.side, params.to_ups.weight_sums);
      const int place = min(channel.index, params.n - 1) * params.out.channel_step;
      weight_sums_[i] = has_points_ ? ptx::load_constant(sums + place) : 0;
    }
  }

  DEVICE void finish(float (&sums)[kStrips][kColumns][4],
                     const Accumulator (&totals)[kStrips][kColumns][4]) const {
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      const int column = i / 2, lane = column % 4 * 8 + 2 * lane_in_quad() + i % 2;
      const float scale = from_lane(scales_[column / 4], lane);
      const u32 point = u32(from_lane(points_[column / 4], lane));
#pragma unroll
      for (int row = 0; row < 2 * kStrips; ++row) {
        const int item = row % 2 * 2 + i % 2;
        sums[row / 2][column][item] =
            float(int(totals[row / 2][column][item] - point * u32(weight_sums_[row]))) * scale;
      }
    }
  }

private:
  static constexpr int kHeld = (8 * kColumns + kWarpLanes - 1) / kWarpLanes;

  bool has_points_;
  float scales_[kHeld];
  int points_[kHeld];
  int weight_sums_[2 * kStrips];
};

DEVICE void mma(Accumulator (&c)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  ptx::mma_s8(c, a, b);
}

#endif
