// How a consumer warpgroup of block.cuh gets its sums to y.
//
// With all of K, an aligned y and nothing fused, it finishes them in registers. It then stores
// them, or lays them in its own buffer for TMA to store during the next tile. Everything else goes
// through shared memory (cells.cuh).
#pragma once

#include "gemm/sm90/cells.cuh"
#include "ptx/matrix.cuh"

template <class Storage>
class RegisterEpilogue : ConsumerWarp {
public:
  DEVICE RegisterEpilogue(Storage &shared, const Sm90GemmParams &all, const GemmParams &params,
                          const Tile &tile, int warp)
      : ConsumerWarp(warp, tile), shared_(shared), all_(all), params_(params) {}

  DEVICE void finish(Sums &y, Tile tile, EpilogueTerms own) const {
    (kTokenRows ? tile.token : tile.channel) += group_ * kGroupRows;
    if constexpr (kTokenRows)
      apply_to_columns(y, own);
    else
      apply_to_rows(y[0], own);
    if (params_.out.activation != CUBINET_ACTIVATION_NONE && !kGrouped)
#pragma unroll
      for (auto &slab : y)
        activate(slab, params_.out.activation);
    if (params_.out.dtype == CUBINET_FP16)
      put<format::fp16>(y, tile);
    else
      put<format::bf16>(y, tile);
    if (!kStoresDirectly)
      ptx::fence_proxy_async();
    if (kTokenRows)
      sync_group();
    if (!kStoresDirectly && thread() == 0)
      store_boxes(tile);
  }

private:
  DEVICE void apply_to_columns(Sums &y, EpilogueTerms own) const {
    EpilogueTerms *terms = shared_.epilogue_terms + group_ * kGroupChannels;
    if (thread() < kGroupChannels)
      terms[thread()] = own;
    if (!kStoresDirectly && thread() == 0)
      ptx::tma_store_wait();
    sync_group();
#pragma unroll
    for (int i = 0; i < 4 * kFragments * kSlabs; ++i) {
      const int slab = i / 4 % kSlabs, fragment = i / 4 / kSlabs;
      const EpilogueTerms of_item = terms[place_of(slab, fragment, i % 4).channel];
      y[slab][fragment][i % 4] = fmaf(y[slab][fragment][i % 4], of_item.factor, of_item.bias);
    }
  }

  DEVICE void apply_to_rows(Fragments &y, EpilogueTerms own) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float factor = from_lane(own.factor, quad() + 8 * side),
                  bias = from_lane(own.bias, quad() + 8 * side);
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        y[i / 2][2 * side + i % 2] = fmaf(y[i / 2][2 * side + i % 2], factor, bias);
    }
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
#pragma unroll
    for (int channel = 0; channel < kGroupChannels; channel += PANEL_CHANNELS)
#pragma unroll
      for (int token = 0; token < kGroupTokens; token += kBoxTokens)
        if (tile.token + token < params_.m && tile.channel + channel < params_.n)
          ptx::tma_store_2d(&all_.y, tile.token + token, tile.channel + channel,
                            row_address(channel / PANEL_CHANNELS, token));
  }

  DEVICE char *locate_y(int token, int channel) const {
    return params_.out.y + token * params_.out.stride + 2 * i64(channel);
  }

  template <class Format>
  DEVICE void store_rows(const Sums &y, const Tile &tile) const {
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      const int token = tile.token + place_of(i / 2, 0, i % 2 * 2).token;
      store_side<Format>(y[i / 2], i % 2, 1, locate_y(token, tile.channel),
                         token < params_.m ? params_.n - tile.channel : 0);
    }
  }

  static_assert(kTokenRows || kSlabs == 1);

  // Transposed, a fragment gives each quad the warp's 16 channels of one token.
  template <class Format>
  DEVICE void store_columns(const Sums &y, const Tile &tile) const {
    const int token = tile.token + quad(), channel = tile.channel + 16 * warp_ + traded_channel(0);
    const int tokens = channel < params_.n ? params_.m - token : 0;
    char *target = locate_y(token, channel);
#pragma unroll
    for (int f = 0; f < kFragments; ++f, target += 8 * params_.out.stride) {
      if (kGrouped && f % 2 == 0 && 8 * f >= params_.m)
        return;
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

  Storage &shared_;
  const Sm90GemmParams &all_;
  const GemmParams &params_;
};

// Calls multiply(sums, ring, product, tile) for each of the block's tiles, and finishes it.
template <class Storage, class Multiply>
DEVICE void consume_tiles(Storage &shared, const Sm90GemmParams &all, int warp, Multiply multiply) {
  const int thread = int(threadIdx.x % kWarpgroupThreads);
  const bool is_plain = !splits_k(all.gemm) && !borrows_stage(all.gemm);
  const bool starts_stores = is_plain && !kStoresDirectly && thread == 0;
  if (starts_stores)
    ptx::prefetch_tensormap(&all.y);
  Cursor<Storage> ring(shared, all.gemm);
  for_each_tile(all, [&](const GemmParams &params, const Tile &tile) INLINED {
    const int row = (kTokenRows ? 0 : warp / 4 * kGroupRows) + channel_of_terms(thread);
    const EpilogueInputs inputs(params, channel_of(params, tile, row));
    Sums sums = {};
    multiply(sums, ring, params, tile);
    if (is_plain)
      RegisterEpilogue<Storage>(shared, all, params, tile, warp)
          .finish(sums, tile, inputs.terms(params));
    else
      CellEpilogue<Storage>(shared, params, tile, warp).finish(sums, ring, inputs.terms(params));
  });
  if (starts_stores)
    ptx::tma_store_wait();
  if (is_paired(all.gemm) || splits_k(all.gemm))
    ptx::barrier_cluster<false>();
}
