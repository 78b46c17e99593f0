// The loading warpgroup of Hopper's latent kernel. It fills a ring of tiles of 16-bit values with
// each item's queries and then its keys. 8-bit codes are widened in place, once they have landed.
#pragma once

#include "attention/append/loader.cuh"
#include "attention/append/pipe.cuh"
#include "attention/latent/stream.cuh"

constexpr int kRingStages = 5, kRingTileRows = 32;

using RingTile = PanelTile<kRingTileRows, kKeyChannels>;
using RingTiles = char[kRingStages][RingTile::kBytes];

template <class Cache>
class RingLoader {
  // Eight lanes share a row, so the group takes a tile in two halves.
  static constexpr int kHalfRows = kRingTileRows / 2;
  using Stream = RowStream<kGroupThreads, kHalfRows, true>;

  // Of codes. The ring's other tiles are being widened, scored and gathered.
  static constexpr int kTilesInFlight = kRingStages - 3;
  static constexpr int kCodeRounds = (kKeyChannels + 127) / 128;

public:
  DEVICE RingLoader(const AttentionParams &params, const Share &share, RingTiles &tiles,
                    const PipeBarriers<kRingStages> &barriers)
      : stream_(params, share), tiles_(tiles), fetched_(barriers), widened_(barriers) {}

  DEVICE void run() {
    if constexpr (Cache::kBits == 16) {
      while (fetch() != TileKind::kNone)
        fetched_.publish_copies();
      ptx::commit_copies();
      ptx::await_copies<0>();
    } else {
      u32 kinds = 0; // two bits for each tile that is not yet published, the newest lowest
      do {
        kinds = kinds << 2 | u32(fetch());
        ptx::commit_copies();
        fetched_.advance();
        publish_oldest(TileKind(kinds >> 2 * kTilesInFlight));
        kinds %= 1U << 2 * kTilesInFlight;
      } while (kinds != 0);
    }
  }

private:
  // Of this thread's row in the tile's first half.
  static DEVICE int place_of(int chunk) {
    const int row = Stream::own_row();
    return row * 128 + (chunk ^ row) % 8 * 16 + chunk / 8 * RingTile::kPanelBytes;
  }

  // A lane's 16 codes become two chunks, and wait in the first.
  static DEVICE int place_of_codes(int round, int chunk) {
    return place_of(2 * Stream::lane_in_row() + chunk) + 2 * round * RingTile::kPanelBytes;
  }

  static DEVICE bool has_codes(int round) {
    return 128 * round + 16 * Stream::lane_in_row() < kKeyChannels;
  }

  DEVICE TileKind fetch() {
    TileKind kind = TileKind::kNone;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const RowSource row = stream_.next();
      kind = row.kind;
      if (kind == TileKind::kNone)
        break;
      if (half == 0)
        fetched_.await_space();
      copy_row(ptx::shared_address(tiles_[fetched_.stage()]) + half * kHalfRows * 128, row);
    }
    return kind;
  }

  static DEVICE void copy_row(SharedAddress rows, const RowSource &row) {
    const u64 source = row.address + u32(16 * Stream::lane_in_row());
    if (Cache::kBits == 8 && row.kind == TileKind::kKeys) {
#pragma unroll
      for (int round = 0; round < kCodeRounds; ++round)
        if (has_codes(round))
          ptx::copy_async(rows + place_of_codes(round, 0), source + u32(128 * round),
                          row.address != 0);
    } else {
#pragma unroll
      for (int panel = 0; panel < RingTile::kPanels; ++panel)
        ptx::copy_async(rows + place_of(Stream::lane_in_row()) + panel * RingTile::kPanelBytes,
                        source + u32(128 * panel), row.address != 0);
    }
  }

  DEVICE void publish_oldest(TileKind kind) {
    if (kind == TileKind::kNone)
      return;
    ptx::await_copies<kTilesInFlight>();
#pragma unroll 1
    for (int half = 0; half < 2 && kind == TileKind::kKeys; ++half) {
      char *rows = tiles_[widened_.stage()] + half * kHalfRows * 128;
      const auto chunk = [&](int round, int which) {
        return reinterpret_cast<uint4 *>(rows + place_of_codes(round, which));
      };
#pragma unroll
      for (int round = 0; round < kCodeRounds; ++round)
        if (has_codes(round)) {
          const uint4 codes = *chunk(round, 0);
          *chunk(round, 0) = widen_chunk<Cache>({codes.x, codes.y});
          *chunk(round, 1) = widen_chunk<Cache>({codes.z, codes.w});
        }
    }
    widened_.publish();
    widened_.advance();
  }

  Stream stream_;
  RingTiles &tiles_;
  Pipe<kRingStages> fetched_, widened_;
};
