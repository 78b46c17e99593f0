// A ring of 16-bit tiles of K or V in shared memory, and how a block's first warpgroup fills it.
//
// For each item, that group calls feed() for K and for V in turn, with every step from -kAhead on.
// Steps that the item does not have are passed over.
#pragma once

#include "attention/append/loader.cuh"
#include "common/pipeline.cuh"

// On an H200, a third stage gains 1% in a prefill and loses as much where memory is the bound.
constexpr int kFeedStages = 2;

// Codes are copied to a ring of their own, kAhead steps early. Each thread upcasts those that it
// copied, so that ring needs no barrier. A quad takes a piece of 64 bytes of one row.
template <class Cache, int kTokens, int kChannels, int kAhead>
struct Feed {
  using Tile = PanelTile<kTokens, kChannels>;
  static constexpr int kLaneChannels = 128 / Cache::kBits;
  static constexpr int kPieces = (kChannels - 1) / (4 * kLaneChannels) + 1;
  static constexpr int kRounds = Tile::kWarpRows / 8, kChunks = kRounds * kPieces;

  char tiles[kFeedStages][Tile::kBytes];
  uint4 codes[kAhead][kChunks][kWarpgroupThreads];

  // `offsets` has those of each chunk of an int4 V.
  DEVICE void feed(Pipeline<kFeedStages> &pipeline, TokenCursor<kTokens> &cursor, int step,
                   int steps, int warp, int channels, const uint4 *offsets = nullptr) {
    uint4 *own = &codes[u32(step) % kAhead][0][threadIdx.x];
    if (u32(step) < u32(steps)) {
      ptx::cp_async_wait<2 * kAhead - 1>();
      pipeline.await_space();
      if constexpr (Cache::kBits == 4)
        upcast_nibbles(tiles[pipeline.stage()], own, warp, offsets);
      else
        upcast(tiles[pipeline.stage()], own, warp);
      pipeline.publish();
      pipeline.advance();
    }
    if (u32(step + kAhead) < u32(steps)) {
      const u64 source = cursor.row();
      cursor.advance();
      if (ptx::ballot(source == 0) == 0)
        fetch<true>(ptx::shared_address(own), source, channels);
      else
        fetch<false>(ptx::shared_address(own), source, channels);
    }
    ptx::cp_async_commit();
  }

private:
  // As PanelTile::copy.
  template <bool kHasAllRows>
  static DEVICE void fetch(SharedAddress own, u64 own_source, int channels) {
    const int byte = 16 * lane_in_quad(), bytes = channels * Cache::kBits / 8;
    u64 sources[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      sources[round] = from_lane(own_source, 8 * round + quad_index());
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const u64 source = sources[i / kPieces];
      const int piece = i % kPieces * 64;
      ptx::cp_async(u32(own + i * sizeof(codes[0][0])),
                    u64(reinterpret_cast<const char *>(source) + u32(byte) + piece),
                    (kHasAllRows || source != 0) && piece + byte < bytes);
    }
  }

  static DEVICE void upcast(char *tile, const uint4 *own, int warp) {
    constexpr int kAtOnce = 4; // loads, which is what the registers hold
    const int place =
        (warp * Tile::kWarpRows + quad_index()) * 128 + (2 * lane_in_quad() ^ quad_index()) * 16;
#pragma unroll
    for (int first = 0; first < kChunks; first += kAtOnce) {
      uint4 chunks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        chunks[i] = own[i64(first + i) * kWarpgroupThreads];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int round = (first + i) / Tile::kPanels, panel = (first + i) % Tile::kPanels;
        const int further = round * 8 * 128 + panel * Tile::kPanelBytes;
        *reinterpret_cast<uint4 *>(tile + place + further) =
            upcast_chunk<Cache>({chunks[i].x, chunks[i].y});
        *reinterpret_cast<uint4 *>(tile + (place ^ 16) + further) =
            upcast_chunk<Cache>({chunks[i].z, chunks[i].w});
      }
    }
  }

  // A lane's codes make four chunks. The lanes of the second panel start with their third, so that
  // the stores of two rows cover all banks.
  static DEVICE void upcast_nibbles(char *tile, const uint4 *own, int warp, const uint4 *offsets) {
    static_assert(kPieces == 1);
    const int panel = lane_in_quad() / 2, first = 4 * lane_in_quad() + 2 * panel;
    if (panel >= Tile::kPanels)
      return;
    char *row = tile + panel * Tile::kPanelBytes + (warp * Tile::kWarpRows + quad_index()) * 128;
#pragma unroll
    for (int half = 0; half < 4; half += 2) {
      const int chunk = first ^ half;
      uint2 words[kRounds];
#pragma unroll
      for (int round = 0; round < kRounds; ++round)
        words[round] =
            reinterpret_cast<const uint2 *>(own + i64(round) * kWarpgroupThreads)[chunk % 4 / 2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint4 of_chunk = offsets != nullptr ? offsets[chunk + i] : plain_offsets();
#pragma unroll
        for (int round = 0; round < kRounds; ++round)
          *reinterpret_cast<uint4 *>(row +
                                     (round * 8 * 128 + ((chunk + i) % 8 ^ quad_index()) * 16)) =
              upcast_chunk<Cache>({i == 0 ? words[round].x : words[round].y}, of_chunk);
      }
    }
  }
};

// 16-bit values go straight to their tile.
template <class Cache, int kTokens, int kChannels>
struct Feed<Cache, kTokens, kChannels, 0> {
  using Tile = PanelTile<kTokens, kChannels>;

  char tiles[kFeedStages][Tile::kBytes];

  DEVICE void feed(Pipeline<kFeedStages> &pipeline, TokenCursor<kTokens> &cursor, int step,
                   int steps, int warp, int channels, const uint4 * = nullptr) {
    if (u32(step) >= u32(steps))
      return;
    const u64 source = cursor.row();
    cursor.advance();
    pipeline.await_space();
    const SharedAddress tile = ptx::shared_address(tiles) + pipeline.stage() * Tile::kBytes;
    if (ptx::ballot(source == 0) == 0)
      Tile::copy_all_rows(tile, warp, source, channels);
    else
      Tile::copy(tile, warp, source, channels);
    pipeline.publish_copies();
  }
};
