// The MMAs of the Hopper kernels whose weights are upcast to 16 bits in registers. A stage starts
// with x, as two slices.
//
// A variant defines FORMAT, that of x.
#pragma once

#include "gemm/sm90/epilogue.cuh"

using Format = format::FORMAT;
using Weights = u32[kSliceSteps][4]; // a warp's strip of a slice

static_assert(kSlabs == 1 && !kTokenRows);

// Returns when the MMAs of the slice before are done. Unless kAdds, `sums` are overwritten.
template <bool kAdds = true, int kCount, class Ring>
DEVICE void multiply_slice(float (&sums)[kCount][4], Weights &weights, const Ring &ring, int half) {
  using Mma = ptx::Wgmma<8 * kCount, format::kSame<Format, format::bf16>>;
  const u32 x = half * kTokens * kRowBytes;
  ptx::pin(weights);
  ptx::wgmma_fence();
  Mma::template start<kAdds>(sums, weights[0], ring.operand(x));
#pragma unroll
  for (int step = 1; step < kSliceSteps; ++step)
    Mma::template start<true>(sums, weights[step], ring.operand(x + 32 * step));
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>(sums);
}

// A warp upcasts each slice while the tensor cores multiply the one before. read(half) returns what
// it has read of a slice of the ring's stage, and upcast(weights, that) uses it.
template <int kColumns = kLeastWidth, class Ring, class Read, class Upcast>
DEVICE void multiply_slices(Fragments &sums, Ring &ring, const GemmParams &params, Read read,
                            Upcast upcast) {
  if constexpr (kColumns < COLUMNS)
    if (params.m > kColumns)
      return multiply_slices<COLUMNS>(sums, ring, params, read, upcast);
  const KBlocks k_blocks = own_k_blocks(params);
  SharedAddress previous = 0;
  float own[kColumns / 8][4] = {};
  ptx::pin(own);
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, ring.move_on()) {
    Weights weights[2];
    ring.await_operands();
    upcast(weights[0], read(0));
    // Read so early, it saves up to 6%.
    const auto second = read(1);
    multiply_slice(own, weights[0], ring, 0);
    if (k_block > k_blocks.first)
      ring.release_warp(previous);
    upcast(weights[1], second);
    multiply_slice(own, weights[1], ring, 1);
    previous = ring.empty();
  }
  ptx::wgmma_wait<0>(own);
  ring.release_warp(previous);
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i)
    sums[i / 4][i % 4] = own[i / 4][i % 4];
}

DEVICE void load_slices(const TokenBoxes &boxes, const char (&x)[2][kTokens * kRowBytes],
                        int k_block, SharedAddress full) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    boxes.load(x[half], k_block * K_BLOCK + half * SLICE_DEPTH, full);
}
