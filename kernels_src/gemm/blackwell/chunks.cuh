// Packed FP4 weights are in the order of mma.sync's fragments, and Blackwell's tensor cores want
// rows. So each thread copies chunks (codes.cuh) to places in the tile that their own codes will
// fill, and rewrites them there. A warp has its own 32 channels.
//
// A variant defines FORMAT, for which the weights were packed.
#pragma once

#include "common/weights/codes.cuh"
#include "gemm/portable.cuh"

using Format = format::FORMAT;
using Codes = codes::fp4<Format>;

// In each slice, a thread has two adjacent chunks, of rows r and r + 8 of one strip.
struct OwnChunks {
  int strip = int(threadIdx.x) / 16; // of the tile
  int r = int(threadIdx.x) % 16 / 2;
  int first_step = int(threadIdx.x) % 2 * 2;

  DEVICE int in_panel() const { return strip % (PANEL_CHANNELS / STRIP_CHANNELS); }

  DEVICE const char *k_block(const GemmParams &params, const Tile &tile, int number) const {
    return locate_k_block(
        params, channel_of_tile<kChannels>(params, tile.channel, strip * STRIP_CHANNELS), number);
  }

  DEVICE u64 source(const char *k_block, int slice, int which) const {
    return u64(k_block) + u32(slice % 2 * kSliceBytes<Codes> + in_panel() * kStripBytes<Codes>) +
           chunk_offset(r, first_step + which);
  }

  // A chunk of the tile, in row r or with `lower` in r + 8.
  DEVICE uint4 &place(WeightTile &tile, int lower, int chunk) const {
    auto &half = tile.halves[strip / (PANEL_CHANNELS / STRIP_CHANNELS)];
    return *reinterpret_cast<uint4 *>(
        &half.bytes[half.offset(in_panel() * STRIP_CHANNELS + 8 * lower + r, chunk)]);
  }
};
