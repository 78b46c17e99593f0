// Packed weights times a few tokens (direct.cuh), with the weights as the wide operand.
//
// A warp has STRIPS strips of 16 channels. Warps take the units in turn, and each loads
// several slices ahead.
//
// A variant defines FORMAT, CODES, TOKENS and STRIPS.
#include "gemm/packed/direct.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;

constexpr int kStrips = STRIPS;
constexpr int kColumns = TOKENS / 8;

// What a lane holds of a slice.
struct Slice {
  uint4 codes[kStrips][Codes::kPlanes];
  uint4 x[kColumns][2];
  GroupEntries entries[kStrips];
};

// In flight for each warp: as many as the registers hold.
constexpr int kUnitsAhead = sizeof(Slice) <= 80 ? 2 : 1;

using Shared = WarpSums<TOKENS, kStrips>;
using Sums = float[kStrips][kColumns][4];

// Then a unit's second slice has the entries of both.
DEVICE bool has_one_group(const PackedParams &packed) {
  return 1 << packed.group_shift == UNIT_DEPTH;
}

// A warp's walk along K.
class Stream {
public:
  DEVICE Stream(const GemmParams &params, int channel, int first_unit, int end_unit)
      : params_(params), column_(first_unit * UNIT_DEPTH + 16 * lane_in_quad()),
        end_(end_unit * UNIT_DEPTH) {
    const int strip = strip_of(channel);
    const char *unit = locate_unit(params, channel, first_unit);
    codes_ = unit + (strip * kStripBytes<Codes> + chunk_offset(quad_index(), lane_in_quad()));
    scales_ = unit + (kCodeBytes<Codes> +
                      entry_offset<Codes>(params.packed, 16 * lane_in_quad(), strip, quad_index()));
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int token = Shared::first_token() + 8 * i + quad_index();
      x_[i] = params.x.data + token * params.x.stride + 2 * i64(column_);
      x_end_[i] = token < params.m ? min(params.k, end_) : 0;
    }
  }

  // Starts the loads of one slice of the next unit. Beyond K, x keeps earlier values of its token,
  // which meet weights of zero unless those have an addend.
  DEVICE void fetch(Slice &slice, const PackedParams &packed, int half) {
    const bool exists = column_ < end_;
#pragma unroll
    for (int i = 0; i < kStrips * Codes::kPlanes; ++i)
      ptx::load_once(slice.codes[i / Codes::kPlanes][i % Codes::kPlanes],
                     codes_ + (half * kSliceBytes<Codes> + i * PLANE_BYTES), exists);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      read_entries<Codes>(slice.entries[strip], packed,
                          scales_ + entry_offset<Codes>(packed, half * SLICE_DEPTH, strip, 0),
                          [&](u32 &value, const Codes::Entry *entry, bool present) {
                            ptx::load_ahead(value, entry,
                                            exists && present &&
                                                (half == 1 || !has_one_group(packed)));
                          });
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      const int offset = half * SLICE_DEPTH + i % 2 * 8;
      if (packed.zeros == ZEROS_ADDENDS)
        slice.x[i / 2][i % 2] = {};
      ptx::load_ahead(slice.x[i / 2][i % 2], x_[i / 2] + 2 * i64(offset),
                      column_ + offset < x_end_[i / 2]);
    }
    ptx::sync_warp();
    if (half == 1)
      advance();
  }

private:
  DEVICE void advance() {
    const u32 units = u32(params_.warps);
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

DEVICE void scale_slice(Slice &slice, const GemmParams &params, int column) {
#pragma unroll
  for (int i = 0; i < 2 * kColumns; ++i)
    scale_inputs<Format>(slice.x[i / 2][i % 2], params, column + 16 * lane_in_quad() + i % 2 * 8);
}

DEVICE void multiply_slice(Sums &sums, const Slice &slice, const GroupEntries (&entries)[kStrips],
                           const PackedParams &packed) {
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
        widen_operand(weights[i], Codes(entries[strip], packed), words);
      }
      multiply_words<Format>(sums[strip], weights, slice.x, word);
    }
}

// Scaling a unit's products takes an eighth of the instructions that scaling its weights would, and
// rounds nothing.
template <class Codes>
DEVICE void add_scaled(Sums &sums, Sums &products, const Slice &slice, bool is_fine) {
  if constexpr (Codes::kHasZeros)
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const u32 pair = slice.entries[strip].scales;
      const float scales[] = {Codes::template number<0>(pair, is_fine),
                              Codes::template number<1>(pair, is_fine)};
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i) {
        float &product = products[strip][i / 4][i % 4], &sum = sums[strip][i / 4][i % 4];
        sum = fmaf(product, scales[i % 4 / 2], sum);
        product = 0;
      }
    }
}

DEVICE void multiply_units(Sums &sums, const GemmParams &params, const PackedParams &known,
                           Stream &stream, Slice (&slices)[2 * kUnitsAhead], Units units) {
  const bool scales_later = known.scaling == SCALING_LATER;
  Sums products = {};
#pragma unroll 1
  for (int unit = units.first; unit < units.end;)
#pragma unroll
    for (int i = 0; i < 2 * kUnitsAhead; ++i) {
      if (i % 2 == 0 && unit >= units.end)
        return;
      if (i % 2 == 0 && params.input_scales != nullptr) {
        scale_slice(slices[i], params, unit * UNIT_DEPTH);
        scale_slice(slices[i + 1], params, unit * UNIT_DEPTH + SLICE_DEPTH);
      }
      GroupEntries entries[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        entries[strip] =
            has_one_group(known) ? slices[i | 1].entries[strip] : slices[i].entries[strip];
      multiply_slice(scales_later ? products : sums, slices[i], entries, known);
      if (scales_later && i % 2 == 1)
        add_scaled<Codes>(sums, products, slices[i], params.packed.scaling == SCALING_FINE);
      stream.fetch(slices[i], known, i % 2);
      unit += i % 2 * params.warps;
    }
}

} // namespace

NARROW_TRAITS(Shared, Codes::kDtype, Format::kDtype, Shared::kMostTokens, NVFP4_BLOCK,
              METHOD_NARROW, TOKENS, Shared::kChannels, kUnitsAhead)

KERNEL_ENTRY(GemmParams, 128) {
  const int warp = find_warp_index();
  Units units = own_units(params);
  units.first += warp;
  Stream stream(params, Shared::first_channel(), units.first, units.end);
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
  const Finish finish = FinishInputs(params, Shared::own_channel()).finish(params);

  Sums sums = {};
  with_known_groups<Codes, true>(params.packed, [&](const PackedParams &known) {
    multiply_units(sums, params, known, stream, slices, units);
  });
  Shared::of_warp(warp).store(sums);
  Shared::deliver(params, finish);
}
