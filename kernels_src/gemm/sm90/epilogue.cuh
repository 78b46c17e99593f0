// How a consumer warpgroup of block.cuh gets its sums to y. Hardware barrier 1 + g is group g's
// own, and the next is that of all groups.
//
// With all of K, an aligned y and nothing fused, it finishes them in registers. It then stores
// them, or lays them in its own buffer for TMA to store during the next tile. Otherwise the block
// has one tile, and lays the sums over the ring. After a cluster barrier, each block adds up some
// of the cells from all blocks, in their order; a second barrier keeps every block alive until
// then.
#pragma once

#include "gemm/sm90/block.cuh"
#include "ptx/matrix.cuh"

template <class Storage>
class WarpgroupEpilogue {
public:
  DEVICE WarpgroupEpilogue(Storage &shared, const Sm90GemmParams &params, int warp)
      : shared_(shared), params_(params), group_(warp / 4), warp_(warp % 4) {}

  // Calls multiply(sums, tile) for each of the block's tiles.
  template <class Multiply>
  DEVICE void run(Multiply multiply) const {
    const GemmParams &params = params_.gemm;
    const bool is_whole =
        params.parts.value == 1 && params.out.is_aligned && !(kDense && params.dense.is_fused);
    const bool starts_stores = is_whole && !kStoresDirectly && thread() == 0;
    if (starts_stores)
      ptx::prefetch_tensormap(&params_.y);
    for_each_tile(params, [&](Tile tile) {
      (kTokenRows ? tile.token : tile.channel) += group_ * kGroupRows;
      const int own = thread() % kGroupChannels;
      const EpilogueInputs inputs(params, tile.channel + own);
      Sums sums = {};
      multiply(sums, tile);
      if (thread() < kGroupChannels)
        shared_.epilogue_terms[group_][own] = inputs.terms(params);
      if (is_whole)
        store_whole(sums, tile);
      else
        add_parts(sums, tile);
    });
    if (starts_stores)
      ptx::tma_store_wait();
    if (is_paired(params) || params.parts.value > 1)
      ptx::barrier_cluster<false>();
  }

private:
  static DEVICE int thread() { return int(threadIdx.x) % kWarpgroupThreads; }
  DEVICE void sync_group() const { ptx::bar_sync<kWarpgroupThreads>(1 + group_); }

  // Where item i of a fragment lies in the group's share of the tile.
  DEVICE Tile place_of(int slab, int fragment, int i) const {
    const int row = slab * kSlabRows + 16 * warp_ + quad_index() + i / 2 * 8;
    const int column = 8 * fragment + 2 * lane_in_quad() + i % 2;
    return kTokenRows ? Tile{row, column} : Tile{column, row};
  }

  // The buffer is [panels][tokens][64 channels].
  DEVICE SharedAddress row_address(int panel, int token) const {
    return ptx::shared_address(shared_.ring.outputs[group_]) +
           (panel * kGroupTokens + token) * kRowBytes;
  }

  template <class Format>
  DEVICE void lay_boxes(const Sums &y) const {
    const SlabPlace place = place_in_slab(true);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
#pragma unroll
      for (int first = 0; first < kFragments; first += 2) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int even = i % 2 * 2;
          pairs[i] = Format::pack(y[slab][first + i / 2][even], y[slab][first + i / 2][even + 1]);
        }
        const int token = slab * kSlabRows + 16 * warp_ + place.row,
                  chunk = first % 8 + place.chunk;
        ptx::stmatrix(row_address(first / 8, token) + (chunk ^ lane_index() % 8) * 16, pairs);
      }
  }

  DEVICE void store_boxes(const Tile &tile) const {
    const GemmParams &params = params_.gemm;
#pragma unroll
    for (int channel = 0; channel < kGroupChannels; channel += PANEL_CHANNELS)
#pragma unroll
      for (int token = 0; token < kGroupTokens; token += kBoxTokens)
        if (tile.token + token < params.m && tile.channel + channel < params.n)
          ptx::tma_store_2d(&params_.y, tile.token + token, tile.channel + channel,
                            row_address(channel / PANEL_CHANNELS, token));
  }

  DEVICE char *locate_y(int token, int channel) const {
    return params_.gemm.out.y + token * params_.gemm.out.stride + 2 * i64(channel);
  }

  template <class Format>
  DEVICE void store_rows(const Sums &y, const Tile &tile) const {
    const GemmParams &params = params_.gemm;
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int token = tile.token + place_of(i / 2, 0, i % 2 * 2).token;
      store_side<Format>(y[i / 2], i % 2, 1, locate_y(token, tile.channel),
                         token < params.m ? params.n - tile.channel : 0);
    }
  }

  static_assert(kTokenRows || kSlabs == 1);

  // Transposed, a fragment gives each quad the warp's 16 channels of one token.
  template <class Format>
  DEVICE void store_columns(const Sums &y, const Tile &tile) const {
    const GemmParams &params = params_.gemm;
    const int token = tile.token + quad_index(),
              channel = tile.channel + 16 * warp_ + traded_channel(0);
    const int tokens = channel < params.n ? params.m - token : 0;
    char *target = locate_y(token, channel);
#pragma unroll
    for (int f = 0; f < kFragments; ++f, target += 8 * params.out.stride) {
      const uint2 cell = trade(ptx::movmatrix(Format::pack(y[0][f][0], y[0][f][1])),
                               ptx::movmatrix(Format::pack(y[0][f][2], y[0][f][3])));
      if (8 * f < tokens)
        *reinterpret_cast<uint2 *>(target) = cell;
    }
  }

  template <class Format>
  DEVICE void put(const Sums &y, const Tile &tile) const {
    if constexpr (!kStoresDirectly)
      lay_boxes<Format>(y);
    else if constexpr (kTokenRows)
      store_rows<Format>(y, tile);
    else
      store_columns<Format>(y, tile);
  }

  DEVICE void store_whole(Sums &y, const Tile &tile) const {
    const GemmParams &params = params_.gemm;
    if (!kStoresDirectly && thread() == 0)
      ptx::tma_store_wait();
    sync_group();
#pragma unroll
    for (int i = 0; i < 4 * kFragments * kSlabs; ++i) {
      const int slab = i / 4 % kSlabs, fragment = i / 4 / kSlabs;
      const EpilogueTerms terms =
          shared_.epilogue_terms[group_][place_of(slab, fragment, i % 4).channel];
      y[slab][fragment][i % 4] = fmaf(y[slab][fragment][i % 4], terms.factor, terms.bias);
    }
    if (params.out.activation != CUBINET_ACTIVATION_NONE)
#pragma unroll
      for (auto &slab : y)
        activate(slab, params.out.activation);
    if (params.out.dtype == CUBINET_FP16)
      put<format::fp16>(y, tile);
    else
      put<format::bf16>(y, tile);
    if (!kStoresDirectly)
      ptx::fence_proxy_async();
    sync_group();
    if (!kStoresDirectly && thread() == 0)
      store_boxes(tile);
  }

  // The loads that a thread has in flight.
  static constexpr int kCells = kGroupTokens * kGroupChannels >= 4096 ? 4 : 2;
  static constexpr int kParts = kRegisters >= 128 ? 3 : 2;

  // Cells `step` tokens apart, of which the first `tokens` exist, from block `first` on.
  DEVICE void add_from_cluster(float4 (&totals)[kCells], const float *cell, int step, int tokens,
                               int first) const {
    float4 loaded[kParts][kCells] = {};
#pragma unroll
    for (int i = 0; i < kParts * kCells; ++i) {
      const int part = first + i / kCells, token = i % kCells * step;
      if (part < int(params_.gemm.parts.value) && token < tokens)
        loaded[i / kCells][i % kCells] = ptx::ld_shared_cluster(u32(
            ptx::mapa(ptx::shared_address(cell), u32(part)) + token * sizeof(shared_.parts[0][0])));
    }
#pragma unroll
    for (int i = 0; i < kParts * kCells; ++i)
      add_cell(totals[i % kCells], loaded[i / kCells][i % kCells]);
  }

  DEVICE void add_parts(const Sums &sums, const Tile &tile) const {
    constexpr int kRowCells = kGroupChannels <= 32 ? 8 : kGroupChannels <= 64 ? 16 : 32;
    const GemmParams &params = params_.gemm;
    const int parts = int(params.parts.value);
    auto &own = shared_.parts[group_];
    ptx::bar_sync<kConsumerThreads>(1 + kGroups);
#pragma unroll
    for (int i = 0; i < 4 * kFragments * kSlabs; ++i) {
      const int slab = i / 4 % kSlabs, fragment = i / 4 / kSlabs;
      const Tile place = place_of(slab, fragment, i % 4);
      const int channel = kDense && params.dense.gating == GATING_HALVES
                              ? place.channel % DENSE_BOX_ROWS * 2 + place.channel / DENSE_BOX_ROWS
                              : place.channel;
      own[place.token][channel] = sums[slab][fragment][i % 4];
    }
    if (parts > 1)
      ptx::barrier_cluster<true>();
    else
      sync_group();
    const int channel = thread() % kRowCells * 4, step = parts * (kWarpgroupThreads / kRowCells);
    const int tokens = channel < kGroupChannels && tile.channel + channel < params.n
                           ? min(params.m - tile.token, kGroupTokens)
                           : 0;
#pragma unroll 1
    for (int token = (int(blockIdx.y) * kWarpgroupThreads + thread()) / kRowCells; token < tokens;
         token += kCells * step) {
      float4 totals[kCells] = {};
#pragma unroll 1
      for (int part = 0; part < parts; part += kParts)
        add_from_cluster(totals, &own[token][channel], step, tokens - token, part);
      store_cells(params, tile.token + token, step, tile.token + tokens, tile.channel + channel,
                  totals, &shared_.epilogue_terms[group_][channel]);
    }
    ptx::sync_warp();
  }

  Storage &shared_;
  const Sm90GemmParams &params_;
  int group_;
  int warp_; // within the group
};
