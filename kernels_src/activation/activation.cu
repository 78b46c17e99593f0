// An activation, gated or not. A thread has one piece of the result (common/rowwise/pieces.cuh).
// There is no shared memory and no barrier, and threads write disjoint bytes.
//
// A variant defines FORMAT.
#include "activation/params.h"
#include "common/activation/functions.cuh"
#include "common/kernel.cuh"
#include "common/rowwise/pieces.cuh"

namespace {

using Format = format::FORMAT;

constexpr int kThreads = 128;

// One half of each of the eight pairs in two chunks.
DEVICE uint4 halves_of(const uint4 (&chunks)[2], u32 selector) {
  return {
      ptx::prmt(chunks[0].x, chunks[0].y, selector), ptx::prmt(chunks[0].z, chunks[0].w, selector),
      ptx::prmt(chunks[1].x, chunks[1].y, selector), ptx::prmt(chunks[1].z, chunks[1].w, selector)};
}

DEVICE void load_interleaved(Piece &piece, uint4 (&ups)[2], const RowsParams &rows) {
  const auto *row = reinterpret_cast<const uint4 *>(rows.x + piece.row * rows.x_stride);
  uint4 pairs[2][2] = {};
#pragma unroll
  for (u32 i = 0; i < 4; ++i)
    ptx::load_ahead(pairs[i / 2][i % 2], row + (4 * piece.index + i), piece.has(rows, i / 2));
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    piece.chunks[i] = halves_of(pairs[i], 0x5410);
    ups[i] = halves_of(pairs[i], 0x7632);
  }
}

} // namespace

KERNEL_TRAITS(.op = "activation", .role = "activation", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ActivationParams), .threads = kThreads, .blocks_per_sm = 8,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(ActivationProperties, .dtype = Format::kDtype)

KERNEL_ENTRY(ActivationParams, 64) {
  await_previous_kernel();
  const RowsParams &rows = params.rows;
  Piece piece = piece_numbered(rows, blockIdx.x * kThreads + threadIdx.x);
  uint4 up_chunks[2] = {};
  if (params.is_interleaved) {
    load_interleaved(piece, up_chunks, rows);
  } else {
    load_piece(piece.chunks, rows, piece, rows.x, rows.x_stride);
    load_piece(up_chunks, rows, piece, params.up, params.up_stride, params.up != nullptr);
  }
  float values[2][8], ups[2][8];
  unpack_piece<Format>(values, piece.chunks);
  unpack_piece<Format>(ups, up_chunks);
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    apply_activation(values[i], params.function);
    if (params.is_interleaved || params.up != nullptr)
      multiply_by_ups(values[i], ups[i], params.function);
  }
  store_result<Format>(rows, piece, values);
}
