// Brings K or V into a tile of 16-bit values, in two halves that other work can come between.
//
// A 16-bit cache is copied asynchronously. Quantised codes wait in registers, and are upcast once
// for the whole block.
#pragma once

#include "attention/append/tiles.cuh"

// For int4: word i has the offsets of a chunk's channels i and i + 4.
DEVICE uint4 plain_offsets() {
  constexpr u32 kPlain = format::int4::kPlainOffsets;
  return {kPlain, kPlain, kPlain, kPlain};
}

DEVICE uint4 value_offsets(const AttentionParams &params, int kv_head, int chunk) {
  using format::int4;
  const float4 low = value_zero_points(params, kv_head, 8 * chunk),
               high = value_zero_points(params, kv_head, 8 * chunk + 4);
  return {int4::offsets_for(low.x, high.x), int4::offsets_for(low.y, high.y),
          int4::offsets_for(low.z, high.z), int4::offsets_for(low.w, high.w)};
}

template <class Cache>
DEVICE uint4 upcast_chunk(uint2 codes, uint4 offsets = {}) {
  if constexpr (Cache::kBits == 8) {
    return {Cache::template upcast<0, 1>(codes.x), Cache::template upcast<2, 3>(codes.x),
            Cache::template upcast<0, 1>(codes.y), Cache::template upcast<2, 3>(codes.y)};
  } else {
    const u32 a = Cache::template upcast<0>(codes.x, offsets.x),
              b = Cache::template upcast<1>(codes.x, offsets.y);
    const u32 c = Cache::template upcast<2>(codes.x, offsets.z),
              d = Cache::template upcast<3>(codes.x, offsets.w);
    return {ptx::prmt(a, b, 0x5410), ptx::prmt(c, d, 0x5410), ptx::prmt(a, b, 0x7632),
            ptx::prmt(c, d, 0x7632)};
  }
}

// What is on its way from one TileLoader. K's and V's never are at the same time.
template <int kChunks>
struct Codes {
  uint2 chunks[kChunks];
  float scale = 0;
};

template <class Cache, int kTokens, int kChannels>
class TileLoader {
public:
  using Tile = PanelTile<kTokens, kChannels>;
  using InFlight = Codes<Tile::kRounds * Tile::kPanels>;

  DEVICE TileLoader(const AttentionParams &params, const CacheParams &cache,
                    const FineScaleParams &scales, Item &item, int warp, char *tile)
      : cursor_(params, cache, item, Tile::source_row(warp)), scales_(scales), tile_(tile),
        warp_(warp) {}

  // Of the `channels` that the cache has, takes those from `first` on.
  DEVICE void begin(InFlight &codes, int first, int channels) {
    const u64 row = cursor_.row(), source = row != 0 ? row + u32(first) * Cache::kBits / 8 : 0;
    if (has_token_scales()) {
      const auto *scale = reinterpret_cast<const float *>(cursor_.scale(scales_));
      codes.scale = scale != nullptr ? ptx::load_constant(scale) : 0.0f;
    }
    cursor_.advance();
    if constexpr (Cache::kBits == 16) {
      Tile::copy(ptx::shared_address(tile_), warp_, source, channels - first);
      ptx::cp_async_commit();
    } else {
      load_codes(codes, source, channels - first);
    }
  }

  // A block barrier then publishes the tile, and any scales of its tokens. `offsets` has those of
  // each chunk of an int4 V.
  DEVICE void finish(const InFlight &codes, float *token_scales,
                     const uint4 *offsets = nullptr) const {
    if constexpr (Cache::kBits == 16) {
      ptx::cp_async_wait<0>();
    } else {
#pragma unroll
      for (int i = 0; i < Tile::kRounds * Tile::kPanels; ++i)
        *reinterpret_cast<uint4 *>(tile_ +
                                   Tile::offset(warp_, i / Tile::kPanels, i % Tile::kPanels)) =
            upcast_chunk<Cache>(codes.chunks[i],
                                Cache::kBits == 4 && offsets != nullptr
                                    ? offsets[Tile::filled_channel(i % Tile::kPanels) / 8]
                                    : plain_offsets());
      if (has_token_scales() && lane_index() < Tile::kWarpRows)
        token_scales[Tile::source_row(warp_)] = codes.scale;
    }
  }

  DEVICE bool has_token_scales() const {
    return Cache::kBits == 8 && scales_.of_tokens != nullptr;
  }

private:
  DEVICE void load_codes(InFlight &codes, u64 own_source, int channels) const {
#pragma unroll
    for (int round = 0; round < Tile::kRounds; ++round) {
      const u64 source = Tile::filled_source(own_source, round);
#pragma unroll
      for (int panel = 0; panel < Tile::kPanels; ++panel) {
        uint2 &chunk = codes.chunks[round * Tile::kPanels + panel];
        const u64 at = source + u32(Tile::filled_channel(0)) / 8 * Cache::kBits +
                       u64(panel) * 8 * Cache::kBits;
        chunk = {};
        if (source == 0 || Tile::filled_channel(panel) >= channels)
          continue;
        if (Cache::kBits == 8)
          chunk = ptx::load_constant(reinterpret_cast<const uint2 *>(at));
        else
          chunk.x = ptx::load_constant(reinterpret_cast<const u32 *>(at));
      }
    }
  }

  TokenCursor<kTokens> cursor_;
  const FineScaleParams &scales_;
  char *tile_;
  int warp_;
};
