// The epilogue of block.cuh that turns a tile's sums around in shared memory, and finishes them
// cell by cell. Hardware barrier 1 + g is consumer group g's own, and the next is that of all
// groups.
//
// With a part of K, the block has one tile, and lays its sums over the whole ring. After a cluster
// barrier, each block adds up some of the cells from all blocks, in their order; a second barrier
// keeps every block alive until then.
//
// With all of K, the producer publishes a stage without loads after each tile. That holds as many
// tokens at a time as fit, while the other stages fill for the next tile.
#pragma once

#include "gemm/sm90/roles.cuh"

// Of a group's channels, the one whose terms a thread loads. Where they are the MMAs' rows, a warp
// has its own 16 in each half of its lanes.
DEVICE int channel_of_terms(int thread) {
  return kTokenRows ? thread % kGroupChannels : thread / kWarpLanes * 16 + thread % 16;
}

class ConsumerWarp {
protected:
  DEVICE ConsumerWarp(int warp, const Tile &tile)
      : group_(warp / 4), warp_(warp % 4),
        in_block_(u32(in_place(int(threadIdx.x), tile.channel))) {}

  DEVICE int thread() const { return int(in_block_ % kWarpgroupThreads); }
  DEVICE int quad() const { return int(in_block_ % kWarpLanes / 4); }

  DEVICE void sync_group() const { ptx::bar_sync<kWarpgroupThreads>(1 + group_); }
  static DEVICE void sync_consumers() { ptx::bar_sync<kConsumerThreads>(1 + kGroups); }

  // Where item i of a fragment lies in the group's share of the tile.
  DEVICE Tile place_of(int slab, int fragment, int i) const {
    const int row = slab * kSlabRows + 16 * warp_ + quad() + i / 2 * 8;
    const int column = 8 * fragment + 2 * int(in_block_ % 4) + i % 2;
    return kTokenRows ? Tile{row, column} : Tile{column, row};
  }

  int group_;
  int warp_;     // within the group
  u32 in_block_; // the thread
};

template <class Storage>
class CellEpilogue : ConsumerWarp {
  using Row = float[kChannels + 4];

public:
  DEVICE CellEpilogue(Storage &shared, const GemmParams &params, const Tile &tile, int warp)
      : ConsumerWarp(warp, tile), shared_(shared), params_(params), tile_(tile),
        tokens_(min(params.m - tile.token, kTokens)) {}

  DEVICE void finish(const Sums &sums, Cursor<Storage> &ring, EpilogueTerms own) const {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): as many rows as fit.
    constexpr int kStageTokens = sizeof(ring.tiles()) / sizeof(Row) / 16 * 16;
    const bool splits = splits_k(params_);
    const int span = splits ? kTokens : kStageTokens;
    Row *rows = splits ? shared_.parts : reinterpret_cast<Row *>(&ring.tiles());
    if (!splits)
      ring.await_data();
#pragma unroll 1
    for (int first = 0; first < tokens_; first += span) {
      sync_consumers();
      if (kTokenRows ? thread() < kGroupChannels : thread() % kWarpLanes < 16)
        shared_.epilogue_terms[group_ * kGroupChannels + channel_of_terms(thread())] = own;
      lay_sums(rows, sums, first, min(tokens_ - first, span));
      if (splits)
        ptx::barrier_cluster<true>();
      else
        sync_consumers();
      if (splits && !params_.out.is_fused)
        break;
      finish_rows(rows, first, min(tokens_ - first, span));
      ptx::sync_warp();
    }
    if (splits && !params_.out.is_fused)
      store_rows();
    ptx::sync_warp();
    if (splits)
      return;
    ptx::fence_proxy_async();
    ring.release_warp(ring.empty());
    ring.move_on();
  }

private:
  static constexpr int kRowCells = kChannels <= 32    ? 8
                                   : kChannels <= 64  ? 16
                                   : kChannels <= 128 ? 32
                                                      : 64;

  // The cells that a thread works on at once, and the parts of them that it has in flight.
  static constexpr int kCells = kTokens * kChannels > 4096 ? 4 : 2;
  static constexpr int kParts = kRegisters >= 128 ? 4 : 2;

  // The same where something is fused. The sums are then still in registers.
  static constexpr int kFusedCells =
      kTokens >= 128 && (kDense || kTokenRows || kTokens <= 144) ? 4 : 2;
  static constexpr int kFusedParts = kTokens >= 128 ? 1 : kRegisters >= 128 ? 3 : 2;

  using FusedSums = SideSums<kFusedCells, 4>;

  // Of `count` tokens from `first` on. Both ends are rounded up to what a fragment has.
  DEVICE void lay_sums(Row *rows, const Sums &sums, int first, int count) const {
    const int rows_before = group_ * kGroupRows;
    const Tile corner = kTokenRows ? Tile{rows_before - first, 0} : Tile{-first, rows_before};
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
#pragma unroll
      for (int fragment = 0; fragment < kFragments; ++fragment)
        if (u32(corner.token + (kTokenRows ? slab * kSlabRows + 16 * warp_ : 8 * fragment)) <
            u32(count))
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const Tile place = place_of(slab, fragment, i);
            rows[corner.token + place.token][corner.channel + place.channel] =
                sums[slab][fragment][i];
          }
  }

  // The first of those that this thread takes, where a row has `row_cells`.
  DEVICE Tokens own_rows(int row_cells, int count) const {
    const bool splits = splits_k(params_);
    const int at_once = kConsumerThreads / row_cells;
    return {(splits ? int(blockIdx.y) * at_once : 0) + int(in_block_ / u32(row_cells)),
            (splits ? int(params_.parts.value) : 1) * at_once, count};
  }

  template <int kCount, int kInFlight>
  DEVICE SideSums<kCount, 4> add_parts(Tokens own, int channel) const {
    const int parts = int(params_.parts.value);
    const SharedAddress cell = ptx::shared_address(&shared_.parts[own.first][channel]);
    float4 totals[kCount] = {};
#pragma unroll 1
    for (int first = 0; first < parts; first += kInFlight) {
      float4 loaded[kInFlight][kCount] = {};
#pragma unroll
      for (int i = 0; i < kInFlight * kCount; ++i)
        if (first + i / kCount < parts && own.has(i % kCount))
          loaded[i / kCount][i % kCount] = ptx::ld_shared_cluster(
              // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): within a tile.
              u32(ptx::mapa(cell, u32(first + i / kCount)) + i % kCount * own.step * sizeof(Row)));
#pragma unroll
      for (int i = 0; i < kInFlight * kCount; ++i)
        add_cell(totals[i % kCount], loaded[i / kCount][i % kCount]);
    }
    return sums_of_cells(totals, &shared_.epilogue_terms[channel]);
  }

  DEVICE FusedSums read_cells(const Row *rows, Tokens own, int channel) const {
    if (splits_k(params_))
      return add_parts<kFusedCells, kFusedParts>(own, channel);
    float4 cells[kFusedCells] = {};
#pragma unroll
    for (int i = 0; i < kFusedCells; ++i)
      if (own.has(i))
        cells[i] = *reinterpret_cast<const float4 *>(&rows[own[i]][channel]);
    return sums_of_cells(cells, &shared_.epilogue_terms[channel]);
  }

  DEVICE Tokens in_y(Tokens own, int first) const {
    return {tile_.token + first + own.first, own.step, tile_.token + first + own.end};
  }

  DEVICE bool has_channel(int channel) const {
    return channel < (kChannels > 128 ? kChannels >> params_.is_gated : kChannels) &&
           tile_.channel + channel < params_.n;
  }

  DEVICE void finish_rows(const Row *rows, int first, int count) const {
    const bool is_gated = params_.is_gated;
    const int channel = (int(in_block_) & ((kRowCells >> params_.is_gated) - 1)) * 4;
    Tokens own = is_gated ? own_rows(kRowCells / 2, count) : own_rows(kRowCells, count);
#pragma unroll 1
    for (; own.has(0) && has_channel(channel); own.first += kFusedCells * own.step)
      finish_fused(params_, in_y(own, first), tile_.channel + channel,
                   read_cells(rows, own, channel),
                   is_gated ? read_cells(rows, own, channel + kChannels / 2) : FusedSums{});
  }

  // Split-K with nothing fused is the usual case of a few tokens, and has short code of its own.
  DEVICE void store_rows() const {
    const int channel = int(in_block_ % kRowCells) * 4;
#pragma unroll 1
    for (Tokens own = own_rows(kRowCells, tokens_); own.has(0) && has_channel(channel);
         own.first += kCells * own.step)
      store_cells(params_, in_y(own, 0), tile_.channel + channel,
                  add_parts<kCells, kParts>(own, channel));
  }

  Storage &shared_;
  const GemmParams &params_;
  Tile tile_;
  int tokens_;
};
