// How a latent kernel with SPARSE_ROWS gets a row of keys: from either of two caches, of 512 or 576
// channels, in 16 bits or in a format of row_formats.h.
#pragma once

#include "attention/sparse/params.h"
#include "common/formats.cuh"
#include "common/warp.cuh"
#include "ptx/memory.cuh"

#ifndef SPARSE_ROWS
#define SPARSE_ROWS 0
#endif

constexpr bool kSparseRows = SPARSE_ROWS;

// The dense kernels never look at the rows.
#if SPARSE_ROWS
using LatentParams = SparseLatentParams;
#define LATENT_ROLE "sparse_latent"
DEVICE const AttentionParams &attention_of(const LatentParams &params) {
  return params.attention;
}
DEVICE const SparseRows *sparse_rows_of(const LatentParams &params) {
  return &params.rows;
}
#else
using LatentParams = AttentionParams;
#define LATENT_ROLE "latent"
DEVICE const AttentionParams &attention_of(const LatentParams &params) {
  return params;
}
DEVICE const SparseRows *sparse_rows_of(const LatentParams &) {
  return nullptr;
}
#endif

#define SPARSE_LATENT_PROPERTIES(rows)                                                             \
  KERNEL_PROPERTIES(AttentionProperties, .kv_dtype = Cache::kDtype, .dtype = Query::kDtype,        \
                    .head_dim = {LATENT_HEAD_DIM_V, LATENT_HEAD_DIM, 64},                          \
                    .head_dim_v = LATENT_HEAD_DIM_V, .q_len = 1, .q_per_kv = {1, 128},             \
                    .page_size = 1, .latent = 1, .scale_mode = 0, .tile_rows = (rows),             \
                    .tile_tokens = kStepTokens, .prefix_rows = 0)

// A name is a table's entry plus 1.
DEVICE StoredRow row_named(const SparseRows &rows, u64 name) {
  const u32 entry = u32(name) - 1;
  return row_in_slot(rows.caches[entry / IN_SECOND_CACHE], entry % IN_SECOND_CACHE);
}

// That of a group of channels, from the word of the row's scales that has it.
DEVICE float scale_in_word(const RowFormat &format, u32 word, int group) {
  const u32 power = word >> group % 4 * 8 & 255;
  const u32 of_power = power << 23 | (u32(power - 1) >= 254 ? 1 << 22 : 0);
  return __uint_as_float(format.has_e8m0 ? of_power : word);
}

// Eight codes, in bf16.
DEVICE uint4 dequantised(u32 low, u32 high, float scale) {
  using format::e4m3;
  const auto pair = [&](u32 halves) {
    return format::bf16::pack(format::fp16::first(halves) * e4m3::upcast_unit() * scale,
                              format::fp16::second(halves) * e4m3::upcast_unit() * scale);
  };
  return {pair(e4m3::upcast<0, 1>(low)), pair(e4m3::upcast<2, 3>(low)),
          pair(e4m3::upcast<0, 1>(high)), pair(e4m3::upcast<2, 3>(high))};
}

// For the portable kernel. A row lies in a tile as nine panels of 128 bytes, whose chunks are
// XOR-swizzled with the row's number. The 64 codes of a panel land in its first four chunks, and
// the row's scales in the fifth of the first panel. kLanes adjacent lanes share the row, and
// dequantise it in place.
template <int kLanes>
class SparseRow {
public:
  // The row's first panel is `start` bytes into a tile.
  DEVICE SparseRow(const SparseRows &rows, int start, int row)
      : rows_(rows), start_(start), row_(row) {}

  // Without a `name`, the row becomes zeros.
  DEVICE void copy(SharedAddress tile, u64 name) const {
    const RowFormat &format = rows_.format;
    const bool present = name != 0;
    const StoredRow row = row_named(rows_, name);
#pragma unroll
    for (int first = 0; first < kCodeChunks; first += kLanes)
      if (const int chunk = first + lane(); 16 * chunk < format.codes)
        ptx::cp_async(tile + place(chunk / 4, chunk % 4), u64(row.codes) + u32(16 * chunk),
                      present);
    if (4 * lane() < format.scale_bytes)
      ptx::cp_async_word(tile + place(0, kScaleChunk) + 4 * lane(),
                         u64(row.scales) + u32(4 * lane()), present);
#pragma unroll 2
    for (int chunk = format.codes / 8 + lane(); chunk < LATENT_HEAD_DIM / 8; chunk += kLanes)
      ptx::cp_async(tile + place(chunk / 8, chunk % 8),
                    u64(row.codes) + u32(format.tail + 16 * chunk - 2 * format.codes),
                    present && 8 * chunk < format.channels);
  }

  // By a whole warp, once each lane's copies have landed.
  DEVICE void dequantise(char *tile) const {
    constexpr int kAtOnce = 2;
    const RowFormat &format = rows_.format;
    if (format.codes == 0)
      return;
    ptx::sync_warp();
    const uint4 scales = chunk_at(tile, 0, kScaleChunk);
#pragma unroll
    for (int first = 0; first < kCodeChunks; first += kAtOnce * kLanes) {
      uint4 codes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int chunk = first + i * kLanes + lane();
        codes[i] = chunk_at(tile, chunk / 4, chunk % 4);
      }
      ptx::sync_warp();
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int chunk = first + i * kLanes + lane();
        const float scale = scale_of(scales, 16 * chunk >> format.group_shift);
        if (16 * chunk >= format.codes)
          continue;
        chunk_at(tile, chunk / 4, chunk % 4 * 2) = dequantised(codes[i].x, codes[i].y, scale);
        chunk_at(tile, chunk / 4, chunk % 4 * 2 + 1) = dequantised(codes[i].z, codes[i].w, scale);
      }
    }
  }

private:
  static constexpr int kCodeChunks = LATENT_HEAD_DIM_V / 16, kScaleChunk = 4;
  static_assert(kLanes % 4 == 0 && 2 * kLanes <= kCodeChunks);

  static DEVICE int lane() {
    return int(threadIdx.x % kLanes);
  }

  DEVICE int place(int panel, int chunk) const {
    return start_ + panel * 128 + (chunk ^ row_ % 8) * 16;
  }

  DEVICE uint4 &chunk_at(char *tile, int panel, int chunk) const {
    return *reinterpret_cast<uint4 *>(tile + place(panel, chunk));
  }

  DEVICE float scale_of(uint4 scales, int group) const {
    const int word = rows_.format.has_e8m0 ? group / 4 : group;
    const u32 bits = word < 2 ? (word == 0 ? scales.x : scales.y) : word == 2 ? scales.z : scales.w;
    return scale_in_word(rows_.format, bits, group);
  }

  const SparseRows &rows_;
  int start_, row_;
};
