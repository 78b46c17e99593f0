// int4 weights times one or two tokens (direct.cuh), where a K block has a single group.
//
// A warp has one strip, and takes four adjacent K blocks at a time. The eight columns of an MMA are
// those K blocks' two tokens, so x is loaded once for all four, and lane t of a quad keeps only
// what comes of K block t. Codes are multiplied with their offset; the zero points and addends then
// meet the sums of x. That takes a third fewer instructions than narrow.cu.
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

// K blocks beyond the last repeat it, with an x of zeros.
DEVICE void fetch(Batch &batch, const GemmParams &params, int side, int first, int end) {
  const PackedParams &packed = params.packed;
  const int strip = strip_of(Shared::first_channel());
  const char *panel = locate_k_block(params, {side, Shared::first_channel()}, 0);
  const auto k_block_offset = [&](int i) {
    return u32(min(first + i, end - 1) * packed.k_block_bytes);
  };
  const char *codes = panel + (strip * PLANE_BYTES + chunk_offset(quad_index(), lane_in_quad()));
#pragma unroll
  for (int i = 0; i < 2 * kBatch; ++i)
    ptx::load_once(batch.codes[i / 2][i % 2],
                   codes + k_block_offset(i / 2) + i64(i % 2) * kSliceBytes<Codes>, true);

  const int token = quad_index() % 2,
            column = (first + quad_index() / 2) * K_BLOCK + 16 * lane_in_quad();
  const int columns = token < params.m ? min(params.k, end * K_BLOCK) - column : 0;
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
      panel +
          (k_block_offset(lane_in_quad()) + entry_offset<Codes>(packed, 0, strip, quad_index())) +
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
DEVICE void multiply_k_block(Sums &products, const Batch &batch, Operand operand) {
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
  multiply_k_block(of_x, batch, [](u32(&pairs)[4], int, int) {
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
  for (int k_block = 0; k_block < kBatch; ++k_block) {
    Sums products = {{start[0], start[1], start[2], start[3]}};
    multiply_k_block(products, batch, [&](u32(&pairs)[4], int half, int word) {
      Codes::upcast_with_offset(pairs, {word_of(batch.codes[k_block][half], word)});
    });
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (lane_in_quad() == k_block)
        sums[0][i] = fmaf(products[0][i], lines[i / 2].scale, sums[0][i]);
  }
}

} // namespace

NARROW_TRAITS(Shared, CUBINET_INT4, Format::kDtype, kTokens, K_BLOCK, METHOD_GEMV, kTokens,
              STRIP_CHANNELS, kBatch)

KERNEL_ENTRY(GemmParams, 128) {
  const NarrowWarp warp(params);
  const KBlocks k_blocks = own_k_blocks(params);
  int first = k_blocks.first + kBatch * warp.in_side;
  Batch batch = {};
  prefetch_and_await<true>(params, Shared::first_channel(), Shared::kChannels);
  fetch(batch, params, warp.side, first, k_blocks.end);
  const EpilogueInputs inputs(params, {warp.side, Shared::own_channel()});

  Sums sums = {};
#pragma unroll 1
  while (first < k_blocks.end) {
    multiply(sums, batch, params.packed);
    first += kBatch * params.warps;
    if (first < k_blocks.end)
      fetch(batch, params, warp.side, first, k_blocks.end);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float sum = sum_over_lanes(sums[0][i], 1, 4);
    if (lane_in_quad() == 0)
      Shared::of_warp(warp.in_block).of[i % 2][i / 2 * 8 + quad_index()] = sum;
  }
  Shared::deliver(params, warp, inputs.terms(params));
}
