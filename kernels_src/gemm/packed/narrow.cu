// Packed weights times a few tokens, on tensor cores, with the weights as the wide operand.
//
// A warp has STRIPS strips of 16 channels. The host lays a block's warps side by side and along K,
// so that one wave of blocks covers the matrix. Warps along K take the units in turn.
//
// Nothing passes through shared memory before the end. In each slice, lane t of a quad loads columns
// 16t to 16t + 15 of both weights and x straight into registers, several slices ahead. The order of
// the columns does not matter to a product, as long as both sides agree. One barrier publishes the
// warps' sums, which are then added in the order of the warps.
//
// A variant defines FORMAT, CODES, TOKENS and STRIPS.
#include "gemm/output.cuh"
#include "gemm/packed/slices.cuh"
#include "gemm/tiles.cuh"
#include "ptx/streaming.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;

#ifndef WARPS
#define WARPS 16
#endif
constexpr int kWarps = WARPS;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kStrips = STRIPS;
constexpr int kColumns = TOKENS / 8;
constexpr int kWarpChannels = kStrips * STRIP_CHANNELS;

// What a lane holds of a slice.
struct Slice {
  uint4 codes[kStrips][Codes::kPlanes];
  uint4 x[kColumns][2];
  GroupEntries entries[kStrips];
};

// In flight for each warp: as many as the registers hold.
#ifndef AHEAD
#define AHEAD (sizeof(Slice) <= 80 ? 2 : 1)
#endif
constexpr int kUnitsAhead = AHEAD;

struct SharedStorage {
  float sums[kWarps][TOKENS][kWarpChannels + 4];
  Finish finishes[kWarps * kWarpChannels];
};

using Sums = float[kStrips][kColumns][4];

DEVICE u32 word_of(const uint4 &chunk, int index) {
  return index == 0 ? chunk.x : index == 1 ? chunk.y : index == 2 ? chunk.z : chunk.w;
}

// A warp's walk along K.
class Stream {
public:
  DEVICE Stream(const GemmParams &params, int channel, int first_unit, int end_unit)
      : params_(params), column_(first_unit * UNIT_DEPTH + 16 * lane_in_quad()),
        end_(end_unit * UNIT_DEPTH) {
    const int strip = int(u32(channel) % PANEL_CHANNELS / STRIP_CHANNELS);
    const char *unit = locate_unit(params, channel, first_unit);
    codes_ = unit + (strip * kStripBytes<Codes> + chunk_offset(quad_index(), lane_in_quad()));
    scales_ = unit + (kCodeBytes<Codes> +
                      entry_offset<Codes>(params.packed, 16 * lane_in_quad(), strip, quad_index()));
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int token = 8 * i + quad_index();
      x_[i] = params.x.data + token * params.x.stride + 2 * i64(column_);
      x_end_[i] = token < params.m ? min(params.k, end_) : 0;
    }
  }

  // Starts the loads of one slice of the next unit.
  DEVICE void fetch(Slice &slice, const PackedParams &packed, int half) {
    const bool exists = column_ < end_;
#pragma unroll
    for (int i = 0; i < kStrips * Codes::kPlanes; ++i)
      ptx::load_once(slice.codes[i / Codes::kPlanes][i % Codes::kPlanes],
                     codes_ + half * kSliceBytes<Codes> + i * PLANE_BYTES, exists);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      read_entries<Codes>(slice.entries[strip], packed,
                          scales_ + entry_offset<Codes>(packed, half * SLICE_DEPTH, strip, 0),
                          [&](u32 &value, const Codes::Entry *entry, bool present) {
                            ptx::load_ahead(value, entry, exists && present);
                          });
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      const int offset = half * SLICE_DEPTH + i % 2 * 8;
      slice.x[i / 2][i % 2] = {};
      ptx::load_ahead(slice.x[i / 2][i % 2], x_[i / 2] + 2 * offset, column_ + offset < x_end_[i / 2]);
    }
    ptx::sync_warp();
    if (half == 1)
      advance();
  }

private:
  DEVICE void advance() {
    const u32 units = params_.depth_warps.value;
    column_ += int(units) * UNIT_DEPTH;
    codes_ += units * u64(u32(params_.packed.unit_bytes));
    scales_ += units * u64(u32(params_.packed.unit_bytes));
#pragma unroll
    for (const char *&x : x_)
      x += units * u64(2 * UNIT_DEPTH);
  }

  const GemmParams &params_;
  int column_; // the lane's first in the unit
  int end_;
  const char *codes_;
  const char *scales_;
  const char *x_[kColumns];
  int x_end_[kColumns];
};

DEVICE void scale_inputs(Slice &slice, const GemmParams &params, int column) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int own = min(column + 16 * lane_in_quad() + 8 * i, params.k - 8);
    const uint4 by = ptx::load_constant(reinterpret_cast<const uint4 *>(params.input_scales + own));
#pragma unroll
    for (auto &chunks : slice.x) {
      uint4 &x = chunks[i];
      x = {format::multiply<Format>(x.x, by.x), format::multiply<Format>(x.y, by.y),
           format::multiply<Format>(x.z, by.z), format::multiply<Format>(x.w, by.w)};
    }
  }
}

// Word w of a chunk has the lane's columns 2w and 2w + 1, and 8 further on. Two words make the
// operands of two products, which leaves each pair of x in adjacent registers.
DEVICE void multiply_slice(Sums &sums, const Slice &slice, const PackedParams &packed) {
#pragma unroll
  for (int word = 0; word < 4; word += 2)
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      u32 weights[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32 words[Codes::kPlanes];
#pragma unroll
        for (int plane = 0; plane < Codes::kPlanes; ++plane)
          words[plane] = word_of(slice.codes[strip][plane], word + i);
        widen_operand(weights[i], Codes(slice.entries[strip], packed), words);
      }
#pragma unroll
      for (int i = 0; i < 2 * kColumns; ++i) {
        const int pair = i / kColumns * 2;
        const uint4 &x = slice.x[i % kColumns][i / kColumns];
        Format::mma(sums[strip][i % kColumns],
                    {weights[0][pair], weights[0][pair + 1], weights[1][pair], weights[1][pair + 1]},
                    {word_of(x, word), word_of(x, word + 1)});
      }
    }
}

template <bool kScalesInputs>
DEVICE void multiply_units(Sums &sums, const GemmParams &params, const PackedParams &packed, Stream &stream,
                           Slice (&slices)[2 * kUnitsAhead], Units units) {
#pragma unroll 1
  for (int unit = units.first; unit < units.end;)
#pragma unroll
    for (int i = 0; i < 2 * kUnitsAhead; ++i) {
      if (i % 2 == 0 && unit >= units.end)
        return;
      if (kScalesInputs)
        scale_inputs(slices[i], params, unit * UNIT_DEPTH + i % 2 * SLICE_DEPTH);
      multiply_slice(sums, slices[i], packed);
      stream.fetch(slices[i], packed, i % 2);
      unit += i % 2 * int(params.depth_warps.value);
    }
}

DEVICE void add_warps(const GemmParams &params, const SharedStorage &shared, int first_channel) {
  constexpr u32 kRowCells = kWarpChannels / 4, kWarpCells = TOKENS * kRowCells;
  const u32 depth = params.depth_warps.value;
#pragma unroll 1
  for (u32 cell = threadIdx.x; cell < u32(params.strip_warps) * kWarpCells; cell += kThreads) {
    const u32 side = cell / kWarpCells, token = cell % kWarpCells / kRowCells;
    const u32 channel = cell % kRowCells * 4, in_block = side * kWarpChannels + channel;
    if (int(token) >= params.m)
      continue;
    float4 sums = {};
#pragma unroll 4
    for (u32 i = 0; i < depth; ++i)
      add_cell(sums, *reinterpret_cast<const float4 *>(&shared.sums[side * depth + i][token][channel]));
    deliver_cell(params, int(token), first_channel + int(in_block), sums, &shared.finishes[in_block]);
  }
}

} // namespace

KERNEL_TRAITS("gemm", "gemm", KERNEL_PORTABLE | kStartsEarly, kThreads, sizeof(SharedStorage), 16 / kWarps,
              sizeof(GemmParams),
              GEMM_PROPERTIES(Codes::kDtype, Format::kDtype, TOKENS, METHOD_NARROW, TOKENS,
                              kWarpChannels))

KERNEL_ENTRY(GemmParams, 128) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int warp = find_warp_index(), side = int(divide(u32(warp), params.depth_warps));
  const int block_channels = params.strip_warps * kWarpChannels;
  const int first_channel = int(blockIdx.x) * block_channels;
  const int channel = first_channel + side * kWarpChannels;
  Units units = own_units(params);
  units.first += warp - side * int(params.depth_warps.value);
  if (side >= params.strip_warps || channel >= params.n)
    units.end = 0;

  Stream stream(params, channel, units.first, units.end);
  Slice slices[2 * kUnitsAhead] = {};
  ptx::await_previous_kernel();
#pragma unroll
  for (int i = 0; i < 2 * kUnitsAhead; ++i) {
#pragma unroll
    for (GroupEntries &entries : slices[i].entries)
      entries = Codes::absent();
    stream.fetch(slices[i], params.packed, i % 2);
  }
  ptx::allow_next_kernel();
  if (int(threadIdx.x) < block_channels)
    shared.finishes[threadIdx.x] = FinishInputs(params, first_channel + int(threadIdx.x)).finish(params);

  Sums sums = {};
  if (params.input_scales == nullptr || params.prepare.x.data != nullptr)
    with_known_groups<Codes>(params.packed, [&](const PackedParams &known) { multiply_units<false>(sums, params, known, stream, slices, units); });
  else
    multiply_units<true>(sums, params, params.packed, stream, slices, units);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip)
#pragma unroll
    for (int i = 0; i < 4 * kColumns; ++i)
      shared.sums[warp][i / 4 * 8 + 2 * lane_in_quad() + i % 2]
                 [strip * STRIP_CHANNELS + i % 4 / 2 * 8 + quad_index()] = sums[strip][i / 4][i % 4];
  ptx::sync_block();
  add_warps(params, shared, first_channel);
}
