// Quantises activations to int8, with a scale and perhaps a zero point for each row. Block x has
// row x: it finds the row's range, and then reads the row again. A thread's first piece
// (common/rowwise/pieces.cuh) stays in its registers.
//
// Shared memory holds each warp's range, which one barrier publishes.
//
// A variant defines FORMAT.
#include "common/kernel.cuh"
#include "common/rowwise/pieces.cuh"
#include "quantize/params.h"

namespace {

using Format = format::FORMAT;

constexpr int kThreads = 1024;

// Both are NaN if the row holds one, and neither is negative.
struct Range {
  float below;
  float above;
};

struct Levels {
  float scale;
  float zero_point;
};

// Calls use(piece, values) for each of the thread's pieces.
template <class Use>
DEVICE void for_each_piece(const Int8RowsParams &params, Piece piece, Use use) {
#pragma unroll 1
  while (piece.has(params.rows, 0)) {
    Piece next = {piece.row, piece.index + u32(params.threads)};
    load_piece(next.chunks, params.rows, next, params.rows.x, params.rows.x_stride);
    float values[2][8];
    unpack_piece<Format>(values, piece.chunks);
    use(piece, values);
    piece = next;
  }
}

DEVICE Range over_lanes(Range own) {
  return {max_or_nan_over_lanes(own.below, kWarpLanes),
          max_or_nan_over_lanes(own.above, kWarpLanes)};
}

DEVICE Range over_block(Range own, int threads) {
  auto *of_warps = reinterpret_cast<Range *>(ptx::shared_memory());
  own = over_lanes(own);
  if (lane_index() == 0)
    of_warps[threadIdx.x / kWarpLanes] = own;
  ptx::sync_block();
  return over_lanes(lane_index() < threads / kWarpLanes ? of_warps[lane_index()] : Range{});
}

// int8 has no NaN, so the scale carries it. Halves cannot overflow.
DEVICE Levels choose_levels(const Int8RowsParams &params, Range range, Levels given) {
  const float half = params.zero_points != nullptr ? range.below / 2 + range.above / 2
                                                   : ptx::max_or_nan(range.below, range.above);
  if (params.rows.global_scale != nullptr)
    return {half >= 0 ? given.scale : half, given.zero_point};
  const float scale = Division(127.5f).of(ptx::max_or_nan(half, 1e-30f));
  const float point = fminf(Division(scale).of(range.below) - 128, 127);
  return {scale, params.zero_points != nullptr ? point + format::kRounder - format::kRounder : 0};
}

DEVICE void store_codes(const RowsParams &params, const Piece &piece, const float (&x)[2][8],
                        Levels levels) {
  const Division division(levels.scale);
  const float reach = 256 * levels.scale; // a quotient that overflows would be NaN
  const auto place = [&](float value) {
    return division.of(fminf(fmaxf(value, -reach), reach)) + levels.zero_point;
  };
  const auto word = [&](const float *own) {
    return format::int8::encode({place(own[0]), place(own[1]), place(own[2]), place(own[3])}, -128);
  };
  auto *row = reinterpret_cast<uint2 *>(params.out + piece.row * params.out_stride);
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    if (piece.has(params, i))
      row[2 * piece.index + i] = {word(x[i]), word(x[i] + 4)};
}

} // namespace

KERNEL_TRAITS(.op = "quantize", .role = "quantize", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(Int8RowsParams), .threads = kThreads,
              .shared_bytes = kThreads / kWarpLanes * sizeof(Range), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(QuantizeProperties, .act_dtype = CUBINET_INT8, .dtype = Format::kDtype)

KERNEL_ENTRY(Int8RowsParams, 64) {
  await_previous_kernel();
  const RowsParams &rows = params.rows;
  Piece first = {blockIdx.x, threadIdx.x};
  load_piece(first.chunks, rows, first, rows.x, rows.x_stride);
  const int *point = params.global_zero_point;
  const Levels given = {load_global_scale(rows),
                        point != nullptr ? float(ptx::load_constant(point)) : 0};
  Range range = {};
  for_each_piece(params, first, [&](const Piece &, const float(&x)[2][8]) {
#pragma unroll
    for (int i = 0; i < PIECE_COLUMNS; ++i)
      range = {ptx::max_or_nan(range.below, -x[i / 8][i % 8]),
               ptx::max_or_nan(range.above, x[i / 8][i % 8])};
  });
  const Levels levels = choose_levels(params, over_block(range, params.threads), given);
  for_each_piece(params, first, [&](const Piece &piece, const float(&x)[2][8]) {
    store_codes(rows, piece, x, levels);
  });
  if (threadIdx.x != 0)
    return;
  const i64 offset = blockIdx.x * rows.scale_row_stride;
  *reinterpret_cast<float *>(rows.scales + offset) = levels.scale;
  if (params.zero_points != nullptr)
    *reinterpret_cast<int *>(params.zero_points + offset) = int(levels.zero_point);
}
