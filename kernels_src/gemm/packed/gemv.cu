// int4 weights times one or two tokens (direct.cuh), where a unit has a single group.
//
// A warp has one strip, and takes four adjacent units at a time. The eight columns of a product are
// those units' two tokens, so x is loaded once for all four, and lane t of a quad keeps only what
// comes of unit t. Codes are multiplied with their offset; the zero points and addends then meet
// the sums of x. That takes a third fewer instructions than narrow.cu.
//
// A variant defines FORMAT.
#include "gemm/packed/direct.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::int4<Format>;

constexpr int kTokens = 2;
constexpr int kBatch = 4;

using Shared = WarpSums<kTokens, 1>;
using Sums = float[1][4];

struct Batch {
  uint4 codes[kBatch][2];
  uint4 x[2][1][2]; // of each slice
  GroupEntries entries;
};

// Units beyond the last repeat it, with an x of zeros.
DEVICE void fetch(Batch &batch, const GemmParams &params, int first, int end) {
  const PackedParams &packed = params.packed;
  const int strip = strip_of(Shared::first_channel());
  const char *panel = locate_unit(params, Shared::first_channel(), 0);
  const auto unit_offset = [&](int i) { return u32(min(first + i, end - 1) * packed.unit_bytes); };
  const char *codes = panel + (strip * PLANE_BYTES + chunk_offset(quad_index(), lane_in_quad()));
#pragma unroll
  for (int i = 0; i < 2 * kBatch; ++i)
    ptx::load_once(batch.codes[i / 2][i % 2],
                   codes + unit_offset(i / 2) + i64(i % 2) * kSliceBytes<Codes>, true);

  const int token = quad_index() % 2,
            column = (first + quad_index() / 2) * UNIT_DEPTH + 16 * lane_in_quad();
  const int columns = token < params.m ? min(params.k, end * UNIT_DEPTH) - column : 0;
  const char *x = params.x.data + token * params.x.stride + u32(2 * column);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int offset = i / 2 * SLICE_DEPTH + i % 2 * 8;
    batch.x[i / 2][0][i % 2] = {};
    ptx::load_ahead(batch.x[i / 2][0][i % 2], x + 2 * i64(offset), offset < columns);
  }
  batch.entries = Codes::absent();
  read_entries<Codes>(
      batch.entries, packed,
      panel + (unit_offset(lane_in_quad()) + entry_offset<Codes>(packed, 0, strip, quad_index())) +
          kCodeBytes<Codes>,
      [&](u32 &value, const u32 *entry, bool present) { ptx::load_ahead(value, entry, present); });
  ptx::sync_warp();
  if (params.input_scales != nullptr)
#pragma unroll
    for (int i = 0; i < 4; ++i)
      scale_inputs<Format>(batch.x[i / 2][0][i % 2], params,
                           column + i / 2 * SLICE_DEPTH + i % 2 * 8);
}

// operand(pairs, half, word) gives the weights.
template <class Operand>
DEVICE void multiply_unit(Sums &products, const Batch &batch, Operand operand) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    u32 weights[2][4];
    operand(weights[0], i / 2, i % 2 * 2);
    operand(weights[1], i / 2, i % 2 * 2 + 1);
    multiply_words<Format>(products, weights, batch.x[i / 2], i % 2 * 2);
  }
}

DEVICE void multiply(Sums &sums, const Batch &batch, const PackedParams &packed) {
  Sums of_x = {};
  multiply_unit(of_x, batch, [](u32(&pairs)[4], int, int) {
    pairs[0] = pairs[1] = pairs[2] = pairs[3] = Format::kPairOfOnes;
  });
  const Codes group(batch.entries, packed);
  const Codes::Line lines[] = {group.line<0>(), group.line<1>()};
  float start[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    start[i] = -lines[i / 2].point * of_x[0][i];
    sums[0][i] = fmaf(lines[i / 2].addend, of_x[0][i], sums[0][i]);
  }
#pragma unroll
  for (int unit = 0; unit < kBatch; ++unit) {
    Sums products = {{start[0], start[1], start[2], start[3]}};
    multiply_unit(products, batch, [&](u32(&pairs)[4], int half, int word) {
      Codes::widen_with_offset(pairs, {word_of(batch.codes[unit][half], word)});
    });
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (lane_in_quad() == unit)
        sums[0][i] = fmaf(products[0][i], lines[i / 2].scale, sums[0][i]);
  }
}

} // namespace

NARROW_TRAITS(Shared, KERNEL_INT4, Format::kDtype, kTokens, UNIT_DEPTH, METHOD_GEMV, kTokens,
              STRIP_CHANNELS, kBatch)

KERNEL_ENTRY(GemmParams, 128) {
  const int warp = find_warp_index();
  const Units units = own_units(params);
  int first = units.first + kBatch * warp;
  Batch batch = {};
  ptx::await_previous_kernel();
  fetch(batch, params, first, units.end);
  ptx::allow_next_kernel();
  const FinishInputs inputs(params, Shared::own_channel());

  Sums sums = {};
#pragma unroll 1
  while (first < units.end) {
    multiply(sums, batch, params.packed);
    first += kBatch * params.warps;
    if (first < units.end)
      fetch(batch, params, first, units.end);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = sum_over_lanes(sums[0][i], 1, 4);
    if (lane_in_quad() == 0)
      Shared::of_warp(warp).of[i % 2][i / 2 * 8 + quad_index()] = sum;
  }
  Shared::deliver(params, inputs.finish(params));
}
