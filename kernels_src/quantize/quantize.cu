// Quantises activations (common/rowwise/pieces.cuh). There is no shared memory and no barrier, and
// threads write disjoint bytes.
//
// A variant defines FORMAT, and TO_NVFP4 as 0 or 1.
#include "common/kernel.cuh"
#include "common/rowwise/pieces.cuh"
#include "quantize/params.h"

using Format = format::FORMAT;

constexpr int kThreads = 256;
constexpr int kTarget = TO_NVFP4 ? CUBINET_NVFP4 : CUBINET_E4M3;

KERNEL_TRAITS(.op = "quantize", .role = "quantize", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(RowsParams), .threads = kThreads, .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(QuantizeProperties, .act_dtype = kTarget, .dtype = Format::kDtype)

KERNEL_ENTRY(RowsParams, 64) {
  await_previous_kernel();
  Piece pieces[QUANTIZE_PIECES];
#pragma unroll
  for (u32 i = 0; i < QUANTIZE_PIECES; ++i) {
    pieces[i] = piece_numbered(params, (blockIdx.x * QUANTIZE_PIECES + i) * kThreads + threadIdx.x);
    load_piece(pieces[i].chunks, params, pieces[i], params.x, params.x_stride);
  }
  const float global = TO_NVFP4 ? load_global_scale(params) : 1;
#pragma unroll
  for (const Piece &piece : pieces)
    quantize_piece<Format>(params, piece, TO_NVFP4, global);
}
