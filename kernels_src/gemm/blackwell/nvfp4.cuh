// The operands of NVFP4 times NVFP4, for every Blackwell. A step is two K blocks, so four MMAs.
#pragma once

#include "common/fp4.cuh"
#include "gemm/blackwell/chunks.cuh"

constexpr int kStepSlices = 2 * K_BLOCK / SLICE_DEPTH;

// Packing leaves a channel's scales below 1.875, and times this they are e4m3 values again.
constexpr float kScaleUnit = 256;

// For each MMA and each of 128 rows, a word of four scales.
struct ScaleTile {
  u32 words[kStepSlices][32][4];

  DEVICE u32 &of(int slice, int row) { return words[slice][row % 32][row / 32]; }
};

struct Nvfp4Stage {
  WeightTile w;
  RowTile<TOKENS> x;
  ScaleTile w_scales, x_scales;
};

// The chunks of x that RowTile has this thread copy. Each has two scales.
struct OwnTokens {
  static constexpr int kCount = TOKENS / (kThreads / 8);

  static DEVICE int chunk() { return int(threadIdx.x) % 8; }
  static DEVICE int row(int i) { return int(threadIdx.x) / 8 + i * (kThreads / 8); }

  static DEVICE u16 &scales(Nvfp4Stage &stage, int i) {
    return reinterpret_cast<u16 *>(&stage.x_scales.of(chunk() / 2, row(i)))[chunk() % 2];
  }
};

// Fetches a block's steps, in their order. Past the end of its part of K, x and its scales are
// zeros.
class Nvfp4Loader {
public:
  DEVICE Nvfp4Loader(const GemmParams &params, const Tile &tile)
      : params_(params), tile_(tile), k_blocks_(own_k_blocks(params)),
        end_(min(k_blocks_.end * K_BLOCK, params.k)) {
#pragma unroll
    for (int i = 0; i < OwnTokens::kCount; ++i)
      scale_rows_[i] = params.prepare.nvfp4_scales +
                       offset_of_scale(min(tile.token + OwnTokens::row(i), params.m - 1), 0);
    load_x_scales(k_blocks_.first);
  }

  DEVICE int steps() const {
    return (k_blocks_.end - k_blocks_.first + 1) / 2;
  }

  DEVICE void fetch(Nvfp4Stage &stage, int step) {
    const int first = k_blocks_.first + 2 * step;
    const OwnChunks own;
#pragma unroll
    for (int slice = 0; slice < kStepSlices; ++slice) {
      const char *const k_block =
          own.k_block(params_, tile_, min(first + slice / 2, k_blocks_.end - 1));
#pragma unroll
      for (int i = 0; i < 2; ++i)
        ptx::cp_async(ptx::shared_address(&own.place(stage.w, i, 2 * slice + own.first_step / 2)),
                      own.source(k_block, slice, i), true);
      // Each eight lanes take the warp's entries of one group.
      const int column = slice % 2 * SLICE_DEPTH + lane_index() / 8 * NVFP4_BLOCK;
      ptx::cp_async_word(ptx::shared_address(&stage.w_scales.of(slice, int(threadIdx.x))),
                         u64(k_block) + kCodeBytes<Codes> + u32(lane_index() % 8 * 4) +
                             entry_offset<Codes>(params_.packed, column, own.in_panel() & -2, 0),
                         true);
    }
    stage.x.fetch(params_.x, params_.m, end_ / 2, tile_.token, first * K_BLOCK / 2);
#pragma unroll
    for (int i = 0; i < OwnTokens::kCount; ++i)
      OwnTokens::scales(stage, i) = u16(x_scales_[i][0] | x_scales_[i][1] << 8);
    load_x_scales(first + 2);
  }

private:
  // They have no alignment, so they come through registers, a step ahead.
  DEVICE void load_x_scales(int k_block) {
    const int group = k_block * K_BLOCK / NVFP4_BLOCK + 2 * OwnTokens::chunk();
    const u64 along = offset_of_scale(0, group);
#pragma unroll
    for (int i = 0; i < 2 * OwnTokens::kCount; ++i)
      if ((group + i % 2) * NVFP4_BLOCK < end_)
        x_scales_[i / 2][i % 2] = (scale_rows_[i / 2] + along)[i % 2];
      else
        x_scales_[i / 2][i % 2] = 0;
  }

  // In every layout, it is a sum of a token's part and a group's.
  DEVICE u64 offset_of_scale(int token, int group) const {
    return scale_offset(params_.prepare.scale_layout, u32(token), u32(group),
                        u32(params_.k) / NVFP4_BLOCK);
  }

  const GemmParams &params_;
  Tile tile_;
  KBlocks k_blocks_;
  int end_; // column
  const unsigned char *scale_rows_[OwnTokens::kCount];
  u32 x_scales_[OwnTokens::kCount][2];
};

// A packed word with nothing but this code, as the first of a pair.
DEVICE u32 word_with(int pair, u32 code) {
  u32 word[1] = {};
  Codes::place(word, pair, 0, code);
  return word[0];
}

// Shifts the word so that the bit `from` comes to `to`.
DEVICE u32 move_bit(u32 word, u32 from, u32 to) {
  return from > to ? word / (from / to) : word * (to / from);
}

// One pair from each of a chunk's words, as eight e2m1 codes in the order of their columns.
DEVICE u32 codes_of_pair(uint4 chunk, int pair) {
  const u32 sides[] = {ptx::prmt(chunk.x, chunk.z, 0x5410), ptx::prmt(chunk.x, chunk.z, 0x7632),
                       ptx::prmt(chunk.y, chunk.w, 0x5410), ptx::prmt(chunk.y, chunk.w, 0x7632)};
  u32 codes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    codes |= (move_bit(sides[i], word_with(pair, 1), 1U << 4 * i) & 0x70007U << 4 * i) |
             (move_bit(sides[i], word_with(pair, 8), 8U << 4 * i) & 0x80008U << 4 * i);
  return codes;
}

// Of the thread's channel, from the entries that its warp has fetched.
DEVICE u32 scales_of_slice(ScaleTile &tile, const PackedParams &packed, int slice) {
  constexpr u32 kOne = 2;
  const int lane = lane_index(), byte = lane / 16 * 16 + lane % 8 * 2 + lane % 16 / 8;
  const auto scale = [&](int group) {
    const u32 entries = tile.of(slice, int(threadIdx.x) - lane + 8 * group + byte / 4);
    const Codes codes({entries >> byte % 4 * 8}, packed);
    return Format::first(codes.upcast<0>({word_with(0, kOne)})) * kScaleUnit;
  };
  return format::e4m3::encode({scale(0), scale(1), scale(2), scale(3)});
}

// For a whole warp, once each lane's copies have landed.
DEVICE void rewrite_weights(Nvfp4Stage &stage, const PackedParams &packed) {
  const OwnChunks own;
  u32 scales[kStepSlices];
  ptx::sync_warp();
#pragma unroll
  for (int slice = 0; slice < kStepSlices; ++slice) {
    const int chunk = 2 * slice + own.first_step / 2;
    const uint4 left = own.place(stage.w, 0, chunk), right = own.place(stage.w, 1, chunk);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower)
      own.place(stage.w, lower,
                chunk) = {codes_of_pair(left, lower), codes_of_pair(left, lower + 2),
                          codes_of_pair(right, lower), codes_of_pair(right, lower + 2)};
    scales[slice] = scales_of_slice(stage.w_scales, packed, slice);
  }
  ptx::sync_warp();
#pragma unroll
  for (int slice = 0; slice < kStepSlices; ++slice)
    stage.w_scales.of(slice, int(threadIdx.x)) = scales[slice];
}

// The tensor cores know no negative scale, so its sign moves to the codes.
DEVICE void move_signs(Nvfp4Stage &stage) {
  constexpr u32 kSigns = 0x88888888;
#pragma unroll
  for (int i = 0; i < OwnTokens::kCount; ++i) {
    u16 &scales = OwnTokens::scales(stage, i);
    if ((scales & 0x8080) == 0)
      continue;
    const u32 first = scales & 0x80 ? kSigns : 0, second = scales & 0x8000 ? kSigns : 0;
    uint4 &codes = *reinterpret_cast<uint4 *>(
        &stage.x.bytes[stage.x.offset(OwnTokens::row(i), OwnTokens::chunk())]);
    codes = {codes.x ^ first, codes.y ^ first, codes.z ^ second, codes.w ^ second};
    scales &= 0x7f7f;
  }
}

#define NVFP4_PROPERTIES(depth)                                                                    \
  KERNEL_PROPERTIES(GemmProperties, .weight = CUBINET_NVFP4, .act_dtype = CUBINET_NVFP4,           \
                    .dtype = Format::kDtype, .m = {1, GEMM_MOST_M}, .n = {1, GEMM_MOST_N},         \
                    .k = {NVFP4_BLOCK, GEMM_MOST_K, NVFP4_BLOCK},                                  \
                    .group_size = {0, K_BLOCK, NVFP4_BLOCK}, .row_alignment = {8, 16, 8},          \
                    .sides = {1, 2}, .method = METHOD_TILED, .tile_m = TOKENS,                     \
                    .tile_n = kChannels, .stages = (depth))
