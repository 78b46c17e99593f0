// e4m3 weights, as a checkpoint stores them, times a few tokens (narrow.cuh). Warps take batches of
// adjacent K blocks in turn: they load one whole, and then multiply it. In each half of a K block,
// lane t of a quad has columns 16t to 16t + 15.
//
// Codes are upcast in registers, which costs less than their loads take.
//
// A variant defines FORMAT, that of the activations, and TOKENS.
#include "gemm/fp8/codes.cuh"
#include "gemm/fp8/scales.cuh"
#include "gemm/narrow.cuh"

namespace {

using Format = format::FORMAT;

constexpr int kXBytes = Format::kBits / 8;
constexpr int kColumns = TOKENS / 8;
constexpr int kRows = 2; // of a lane

using Shared = WarpSums<TOKENS, 1>;
using Sums = float[1][kColumns][4];

struct KBlock {
  uint4 w[2][kRows];
  uint4 x[2][kColumns][kXBytes];
};

constexpr int kBatch = sizeof(KBlock) <= 128 ? 2 : 1;

// Rows beyond the last repeat it.
class Operands {
public:
  DEVICE Operands(const GemmParams &params, int side) : params_(params), side_(side) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      w_[i] = weights_of(params, side).data +
              min(Shared::first_channel() + 8 * i + quad_index(), params.n - 1) * params.w.stride;
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      x_[i] = params.x.data +
              row_of_x(params, Shared::first_token() + 8 * i + quad_index()) * params.x.stride;
  }

  // What lies beyond column `end` stays as it is.
  DEVICE void fetch_codes(KBlock (&batch)[kBatch], int first, int end) const {
    const u32 column = u32(first * K_BLOCK + 16 * lane_in_quad());
    const int left = end - int(column);
#pragma unroll
    for (int slice = 0; slice < 2 * kBatch; ++slice)
#pragma unroll
      for (int i = 0; i < kRows; ++i)
        ptx::load_lines_once(batch[slice / 2].w[slice % 2][i],
                             w_[i] + column + i64(slice) * SLICE_DEPTH, slice * SLICE_DEPTH < left);
#pragma unroll
    for (int slice = 0; slice < 2 * kBatch; ++slice)
#pragma unroll
      for (int i = 0; i < kColumns * kXBytes; ++i)
        ptx::load_ahead(batch[slice / 2].x[slice % 2][i / kXBytes][i % kXBytes],
                        x_[i / kXBytes] + u32(kXBytes * column) +
                            (kXBytes * slice * SLICE_DEPTH + i % kXBytes * 16),
                        slice * SLICE_DEPTH < left &&
                            Shared::first_token() + i / kXBytes * 8 + quad_index() < params_.m);
  }

  // Lane u * TOKENS + t gets those of K block u of the batch and token t.
  DEVICE float2 fetch_scales(int first, int end) const {
    const int k_block = min(first + lane_index() / TOKENS, end - 1);
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only e4m3 activations have scales.
    const int token = min(Shared::first_token() + lane_index() % TOKENS, params_.m - 1);
    return {params_.w_scales.data != nullptr
                ? ptx::load_constant(
                      locate_weight_scale(params_, {side_, Shared::first_channel()}, k_block))
                : 1,
            kXBytes == 1 ? ptx::load_constant(
                               locate_scale(params_.x_scales, row_of_x(params_, token), k_block))
                         : 1};
  }

private:
  const GemmParams &params_;
  int side_;
  const char *w_[kRows];
  const char *x_[kColumns];
};

DEVICE void multiply_k_block(Sums &sums, const KBlock &k_block, float factor, int first_lane) {
  Sums products = {};
#pragma unroll
  for (int step = 0; step < 8; ++step)
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int half = step / 4, word = step % 4;
      const u32 upper = word_of(k_block.w[half][0], word),
                lower = word_of(k_block.w[half][1], word);
      const uint4 &x = k_block.x[half][column][word * kXBytes / 4];
      if (kXBytes == 1)
        multiply_upcast<Format>(products[0][column], upper, lower, word_of(x, word));
      else
        multiply_upcast<Format>(products[0][column], upper, lower,
                                {word_of(x, word % 2 * 2), word_of(x, word % 2 * 2 + 1)});
    }
#pragma unroll
  for (int i = 0; i < 2 * kColumns; ++i) {
    const float own = from_lane(factor, first_lane + i / 2 * 8 + 2 * lane_in_quad() + i % 2);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      float &sum = sums[0][i / 2][2 * row + i % 2];
      sum = fmaf(products[0][i / 2][2 * row + i % 2], own, sum);
    }
  }
}

} // namespace

NARROW_TRAITS(Shared, CUBINET_E4M3, Format::kDtype, Shared::kMostTokens, FP8_BLOCK, METHOD_NARROW,
              TOKENS, Shared::kChannels, kBatch)

GEMM_ENTRY(128) {
  Shared::prefetch<false>(params);
  const NarrowWarp warp(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const Operands operands(params, warp.side);
  await_operands();
  const EpilogueInputs inputs(params, {warp.side, Shared::own_channel()});
  Sums sums = {};
#pragma unroll 1
  for (int first = k_blocks.first + kBatch * warp.in_side; first < k_blocks.end;
       first += kBatch * params.warps) {
    KBlock batch[kBatch] = {};
    operands.fetch_codes(batch, first, min(params.k, k_blocks.end * K_BLOCK));
    const float2 scales = operands.fetch_scales(first, k_blocks.end);
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      multiply_k_block(sums, batch[i], scales.x * scales.y * upcast_unit<Format>(), i * TOKENS);
  }
  Shared::of_warp(warp.in_block).store(sums);
  Shared::deliver(params, warp, inputs.terms(params));
}
