// Dense weights, as a checkpoint stores them, times a few tokens (narrow.cuh). Warps take pairs of
// adjacent K blocks in turn: they load one whole, and then multiply it. In each 64 bytes, lane t
// of a quad has bytes 16t to 16t + 15.
//
// A variant defines TOKENS and STRIPS.
#include "gemm/dense/operands.cuh"
#include "gemm/narrow.cuh"

namespace {

constexpr int kColumns = TOKENS / 8;
constexpr int kRows = 2 * STRIPS; // of a lane
constexpr int kBatchBlocks = 2;
constexpr int kChunkDepth = 64; // in bytes
constexpr int kChunks = kBatchBlocks * kBlockBytes / kChunkDepth;

using Shared = WarpSums<TOKENS, STRIPS>;
using Totals = Accumulator[STRIPS][kColumns][4];

struct Batch {
  uint4 w[kChunks][kRows];
  uint4 x[kChunks][kColumns];
};

// Rows of the weights beyond the last repeat it.
class Operands {
public:
  DEVICE Operands(const GemmParams &params, int side)
      : w_(weights_of(params, side)), x_(own_x(params)),
        token_(Shared::first_token() + quad_index()), m_(params.m) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows_[i] = min(Shared::first_channel() + 8 * i + quad_index(), params.n - 1);
#pragma unroll
    for (int i = 0; i < kColumns; ++i)
      x_rows_[i] = row_of_x(params, token_ + 8 * i);
  }

  // What lies beyond byte `end` stays as it is.
  DEVICE void fetch(Batch &batch, int first, int end) const {
    const int byte = first * kBlockBytes + 16 * lane_in_quad(), left = end - byte;
#pragma unroll
    for (int i = 0; i < kChunks * kRows; ++i) {
      const int depth = i / kRows * kChunkDepth;
      ptx::load_lines_once(batch.w[i / kRows][i % kRows],
                           locate(w_, rows_[i % kRows], byte) + depth, depth < left);
    }
#pragma unroll
    for (int i = 0; i < kChunks * kColumns; ++i) {
      const int depth = i / kColumns * kChunkDepth, token = token_ + i % kColumns * 8;
      ptx::load_ahead(batch.x[i / kColumns][i % kColumns],
                      locate(x_, x_rows_[i % kColumns], byte) + depth, depth < left && token < m_);
    }
  }

private:
  static DEVICE const char *locate(const MatrixParams &matrix, int row, int byte) {
    return matrix.data + row * matrix.stride + byte;
  }

  MatrixParams w_, x_;
  int rows_[kRows], x_rows_[kColumns];
  int token_, m_;
};

DEVICE void multiply(Totals &totals, const Batch &batch) {
#pragma unroll
  for (int step = 0; step < 2 * kChunks; ++step)
#pragma unroll
    for (int i = 0; i < STRIPS * kColumns; ++i) {
      const int strip = i / kColumns, row = 2 * strip, word = step % 2 * 2;
      const uint4 &upper = batch.w[step / 2][row], &lower = batch.w[step / 2][row + 1],
                  &x = batch.x[step / 2][i % kColumns];
      mma(totals[strip][i % kColumns],
          {word_of(upper, word), word_of(lower, word), word_of(upper, word + 1),
           word_of(lower, word + 1)},
          {word_of(x, word), word_of(x, word + 1)});
    }
}

} // namespace

NARROW_TRAITS(Shared, Format::kDtype, Format::kDtype, Shared::kMostTokens, K_BLOCK, METHOD_NARROW,
              TOKENS, Shared::kChannels, kBatchBlocks / kValueBytes)

GEMM_ENTRY(128) {
  Shared::prefetch<false>(params);
  const NarrowWarp warp(params);
  const KBlocks k_blocks = own_k_blocks(params);
  const Operands operands(params, warp.side);
  await_operands();
  const Accumulation<STRIPS, kColumns> accumulation(
      params, Shared::first_token(), k_blocks.first + warp.in_side == 0, [&](int i) {
        return Channel{warp.side, Shared::first_channel() + 8 * i + quad_index()};
      });
  const EpilogueInputs inputs(params, {warp.side, Shared::own_channel()});
  Totals totals = {};
#pragma unroll 1
  for (int first = k_blocks.first + kBatchBlocks * warp.in_side; first < k_blocks.end;
       first += kBatchBlocks * params.warps) {
    Batch batch = {};
    operands.fetch(batch, first, min(kValueBytes * params.k, k_blocks.end * kBlockBytes));
    ptx::sync_warp();
    multiply(totals, batch);
  }
  float sums[STRIPS][kColumns][4];
  accumulation.finish(sums, totals);
  Shared::of_warp(warp.in_block).store(sums);
  Shared::deliver(params, warp, inputs.terms(params));
}
