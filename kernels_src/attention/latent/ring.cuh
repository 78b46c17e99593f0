// The producer warpgroup of the Hopper latent kernel. It fills a ring of tiles of 16-bit values
// with each item's queries and then its keys. 8-bit codes are upcast in place, once they have
// landed.
#pragma once

#include "attention/append/loader.cuh"
#include "attention/latent/stream.cuh"
#include "attention/sparse/rows.cuh"
#include "common/pipeline.cuh"

constexpr int kRingStages = 5, kRingTileRows = 32;

using RingTile = PanelTile<kRingTileRows, kKeyChannels>;
using RingTiles = char[kRingStages][RingTile::kBytes];

template <class Cache>
class RingLoader {
  // The lanes of a row take a ninth of it at a time, so 16-bit tiles take two passes.
  static constexpr bool kUpcasts = Cache::kBits == 8 || kSparseRows;
  static constexpr int kPasses = kUpcasts ? 1 : 2, kPassRows = kRingTileRows / kPasses;
  using Stream = RowStream<kWarpgroupThreads, kPassRows, true>;
  static constexpr int kLanes = Stream::kLanesPerRow;

  // Of codes, beside the one being upcast. A second leaves the other groups waiting: 5% slower.
  static constexpr int kTilesInFlight = 1;

public:
  DEVICE RingLoader(const AttentionParams &params, const SparseRows *rows, const Share &share,
                    RingTiles &tiles, const PipelineBarriers<kRingStages> &barriers)
      : params_(params), rows_(rows), stream_(params, share), tiles_(tiles), fetched_(barriers),
        upcast_(barriers) {}

  DEVICE void run() {
    if constexpr (!kUpcasts) {
      while (fetch() != TileKind::kNone)
        fetched_.publish_copies();
      ptx::cp_async_commit();
      ptx::cp_async_wait<0>();
    } else {
      u32 kinds = 0; // two bits for each tile that is not yet published, the newest lowest
      do {
        kinds = kinds << 2 | u32(fetch());
        ptx::cp_async_commit();
        fetched_.advance();
        publish_oldest(TileKind(kinds >> 2 * kTilesInFlight));
        kinds %= 1U << 2 * kTilesInFlight;
      } while (kinds != 0);
    }
  }

private:
  // Of a chunk of this thread's row in the first pass, given as the lane's part and a constant one.
  // The XOR comes after the sum, which cp_async needs.
  static DEVICE u32 place_of(u32 tile, int own, int chunk) {
    const int row = Stream::own_row();
    return ((tile + row * 128) ^ ((own ^ row) % 8 ^ chunk % 8) * 16) +
           chunk / 8 * RingTile::kPanelBytes;
  }

  // A row's 64 codes of a panel wait in one half of its place, in their order: copies that scatter
  // a sector fetch it twice. Odd rows take the other half, and so the other banks.
  static DEVICE u32 place_of_codes(u32 tile, int panel) {
    const int row = Stream::own_row();
    return place_of(tile, (Stream::lane_in_row() + row % 2 * 4) ^ row, 8 * panel);
  }

  DEVICE TileKind fetch() {
    RowSource rows[kPasses];
    stream_.next(rows);
    if (rows[0].kind == TileKind::kNone)
      return TileKind::kNone;
    fetched_.await_space();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      copy_row(ptx::shared_address(tiles_[fetched_.stage()]), pass * kPassRows * 128, rows[pass]);
    return rows[0].kind;
  }

  DEVICE void copy_row(SharedAddress tile, int offset, const RowSource &row) const {
    const auto copy = [&](SharedAddress target, u64 source, int bytes) {
      ptx::cp_async<true>(target + offset, source + u32(16 * Stream::lane_in_row()) + u32(bytes),
                          row.address != 0, ptx::evict_first_policy());
    };
    const bool has_keys = row.kind == TileKind::kKeys;
    if (kSparseRows && has_keys)
      return sparse_row().copy(tile, row.address);
    if (Cache::kBits == 8 && has_keys) {
#pragma unroll
      for (int panel = 0; panel < RingTile::kPanels; ++panel)
        copy(place_of_codes(tile, panel), row.address, kPanelChannels * panel);
      return;
    }
    constexpr int kTailChunk = kValueChannels / 8;
    u64 source = has_keys ? row.address : find_query(params_.q, row.address);
#pragma unroll
    for (int chunk = 0; chunk < kKeyChannels / 8; chunk += kLanes) {
      if (chunk == kTailChunk && !has_keys)
        source = find_query(params_.q_tail, row.address) - u64(16) * kTailChunk;
      copy(place_of(tile, Stream::lane_in_row(), chunk), source, 16 * chunk);
    }
  }

  // Three loads at a time wait together, and that is what the registers hold.
  static DEVICE void upcast(char *tile) {
    constexpr int kAtOnce = 3;
    const auto chunk = [&](int panel, int which) {
      return reinterpret_cast<uint4 *>(tile +
                                       place_of(0, 2 * Stream::lane_in_row(), 8 * panel + which));
    };
#pragma unroll
    for (int first = 0; first < RingTile::kPanels; first += kAtOnce) {
      uint4 codes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        codes[i] = *reinterpret_cast<const uint4 *>(tile + place_of_codes(0, first + i));
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        *chunk(first + i, 0) = upcast_chunk<Cache>({codes[i].x, codes[i].y});
        *chunk(first + i, 1) = upcast_chunk<Cache>({codes[i].z, codes[i].w});
      }
    }
  }

  DEVICE void publish_oldest(TileKind kind) {
    if (kind == TileKind::kNone)
      return;
    ptx::cp_async_wait<kTilesInFlight>();
    if (kind == TileKind::kKeys) {
      if constexpr (kSparseRows)
        sparse_row().dequantise(tiles_[upcast_.stage()]);
      else
        upcast(tiles_[upcast_.stage()]);
    }
    upcast_.publish();
    upcast_.advance();
  }

  DEVICE SparseRow<kLanes, RingTile::kPanelBytes> sparse_row() const {
    return {*rows_, 128 * Stream::own_row(), Stream::own_row()};
  }

  const AttentionParams &params_;
  const SparseRows *rows_;
  Stream stream_;
  RingTiles &tiles_;
  Pipeline<kRingStages> fetched_, upcast_;
};
