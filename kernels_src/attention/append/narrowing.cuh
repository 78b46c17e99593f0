// Readies a tile of queries for a quantised cache: in fp16, with K's scales folded in.
//
// Where queries are refined (scales.cuh) there is no room for a tile of their rests. So the tile
// takes only the scales' powers of two, which is exact, and each fragment is divided in two as it
// is multiplied by the significands.
#pragma once

#include "attention/append/tiles.cuh"

// It lives in shared memory.
template <class Query, class Cache, int kRows, int kChannels>
class NarrowedQueries {
  using Tile = PanelTile<kRows, kChannels>;
  using Half = format::fp16;

public:
  // Converts the warp's rows in place, each lane the chunks that it copied. A block barrier must
  // follow.
  DEVICE void narrow(const AttentionParams &params, char *tile, const Item &item, int warp) {
    const int kv_head = item.kv_head;
    const float scale = score_scale_of(params, item.request.index, kv_head) *
                        head_scale(params.k_scales, kv_head) * Cache::upcast_unit();
#pragma unroll 1
    for (int round = 0; round < Tile::kRounds; ++round) {
      float x[8], others[8], largest = 0, offset = 0;
#pragma unroll 1
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        read_chunk(x, others, params, tile + Tile::offset(warp, round, panel), kv_head,
                   Tile::filled_channel(panel));
        for (const float value : x)
          largest = fmaxf(largest, fabsf(value));
      }
      const Narrowing narrowing(max_over_lanes(largest, 1, 8));
#pragma unroll 1
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        char *chunk = tile + Tile::offset(warp, round, panel);
        const int channel = Tile::filled_channel(panel);
        read_chunk(x, others, params, chunk, kv_head, channel);
        for (float &value : x)
          value *= narrowing.factor;
        const uint4 narrowed = format::pack_chunk<Half>(x);
        *reinterpret_cast<uint4 *>(chunk) = narrowed;
        if (Cache::kBits != 4 || params.k_fine.zero_points == nullptr || channel >= params.head_dim)
          continue;
        float zeros[8];
        load_eight(zeros, params.k_fine.zero_points + place_of(params, kv_head, channel));
        format::unpack_chunk<Half>(x, narrowed);
#pragma unroll
        for (int i = 0; i < 8; ++i)
          offset = fmaf(-x[i] * others[i], zeros[i], offset);
      }
      const float unit = scale * narrowing.inverse;
      offset = sum_over_lanes(offset, 1, 8) * (unit / Cache::upcast_unit());
      if (lane_index() % 8 == 0)
        rows_[Tile::filled_row(warp, round)] = {unit, offset};
    }
    if (refines_queries<Cache>(params))
      store_significands(params, kv_head);
  }

  DEVICE float score_of(float product, int row) const {
    return fmaf(product, rows_[row].x, rows_[row].y);
  }

  // For the left operand of the 16 channels from `channel` on.
  DEVICE void split(u32 (&queries)[4], u32 (&rest)[4], int channel) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 scale = significands_[channel / 2 + i / 2 * 4 + lane_in_quad()];
      const u32 kept = ptx::multiply_add_fp16_pairs(queries[i], scale.x, 0);
      const u32 lost = ptx::multiply_add_fp16_pairs(queries[i], scale.x, kept ^ 0x80008000);
      rest[i] = ptx::multiply_add_fp16_pairs(queries[i], scale.y, lost);
      queries[i] = kept;
    }
  }

private:
  static DEVICE u32 place_of(const AttentionParams &params, int kv_head, int channel) {
    return u32(kv_head * params.head_dim + channel);
  }

  static DEVICE float power_of(float scale) {
    return __uint_as_float(__float_as_uint(scale) & 0xff800000);
  }

  static DEVICE float significand_of(float scale) {
    return __uint_as_float((__float_as_uint(scale) & 0x007fffff) | 0x3f800000);
  }

  // Eight channels of a query, times the part of their scales that the tile takes, and the other.
  static DEVICE void read_chunk(float (&x)[8], float (&others)[8], const AttentionParams &params,
                                const char *chunk, int kv_head, int channel) {
    format::unpack_chunk<Query>(x, *reinterpret_cast<const uint4 *>(chunk));
    float scales[8] = {1, 1, 1, 1, 1, 1, 1, 1};
    if (params.k_fine.of_channels != nullptr && channel < params.head_dim)
      load_eight(scales, params.k_fine.of_channels + place_of(params, kv_head, channel));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      x[i] *= power_of(scales[i]);
      others[i] = significand_of(scales[i]);
    }
  }

  DEVICE void store_significands(const AttentionParams &params, int kv_head) {
#pragma unroll 1
    for (int pair = int(threadIdx.x); pair < kChannels / 2; pair += 4 * kWarpLanes) {
      const float *scales =
          params.k_fine.of_channels + place_of(params, kv_head, min(2 * pair, params.head_dim - 2));
      const float first = significand_of(ptx::load_constant(scales));
      const float second = significand_of(ptx::load_constant(scales + 1));
      const u32 kept = Half::pack(first, second);
      significands_[pair] = {kept,
                             Half::pack(first - Half::first(kept), second - Half::second(kept))};
    }
  }

  float2 rows_[kRows];
  uint2 significands_[Cache::kBits < 16 ? kChannels / 2
                                        : 1]; // of two channels: rounded, and the rest
};
