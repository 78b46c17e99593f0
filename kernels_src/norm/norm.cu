// RMSNorm and LayerNorm over groups of columns. A group stays in the registers of a few adjacent
// lanes or, if it is wider, of a whole block; each thread has PIECES pieces of it
// (common/rowwise/pieces.cuh). A thread writes only the places that it has read.
//
// Shared memory holds two sums for each warp, for the mean and the variance. A barrier publishes
// each.
//
// A variant defines FORMAT too.
#include "common/activation/functions.cuh"
#include "common/kernel.cuh"
#include "common/rowwise/pieces.cuh"
#include "norm/params.h"

namespace {

using Format = format::FORMAT;
using Values = float[2][8];
using WarpSums = float[2];

constexpr int kThreads = PIECES == 1 ? 1024 : 512;

// Where the registers have room, weights are loaded with x and cost no wait of their own.
constexpr bool kLoadsWeightsEarly = PIECES == 1;

struct Share {
  Piece piece;
  u32 weight_index; // of the piece
};

DEVICE Share locate_share(const NormParams &params, u32 which) {
  const u32 in_block = divide(threadIdx.x, params.lanes);
  const u32 group = blockIdx.x * u32(params.block_groups) + in_block;
  const u32 row = divide(group, params.groups);
  const u32 within = threadIdx.x + (which - in_block) * params.lanes.value;
  const u32 index = (group - row * params.groups.value) * u32(params.group_pieces) + within;
  const bool is_idle = within >= u32(params.group_pieces);
  return {{is_idle ? u32(params.rows.rows) : row, index}, params.shares_weights ? within : index};
}

template <class Use>
DEVICE void for_each(Values &values, Use use) {
#pragma unroll
  for (int i = 0; i < 16; ++i)
    use(values[i / 8][i % 8], i / 8, i % 8);
}

DEVICE void round_values(Values &values) {
#pragma unroll
  for (auto &chunk : values)
    format::unpack_chunk<Format>(chunk, format::pack_chunk<Format>(chunk));
}

DEVICE void apply_gate(Values &values, const NormParams &params, const Piece &piece) {
  uint4 chunks[2] = {};
  Values gates;
  load_piece(chunks, params.rows, piece, params.gate, params.gate_stride);
  unpack_piece<Format>(gates, chunks);
  for_each(values, [&](float &value, int i, int j) {
    value *= (params.gate_is_sigmoid ? 1 : gates[i][j]) * sigmoid(gates[i][j]);
  });
}

// What is normalised. It is zero outside the matrix.
DEVICE void gather_input(Values &values, const NormParams &params, Piece &piece,
                         const uint4 (&residual)[2]) {
  unpack_piece<Format>(values, piece.chunks);
  if (params.residual != nullptr) {
    Values addends;
    unpack_piece<Format>(addends, residual);
    for_each(values, [&](float &value, int i, int j) { value += addends[i][j]; });
    round_piece<Format>(piece, params.rows, values);
    unpack_piece<Format>(values, piece.chunks);
    if (params.sum != nullptr)
      store_chunks(params.rows, piece, params.sum, params.sum_stride);
  }
  if (params.gate != nullptr && params.gates_first)
    apply_gate(values, params, piece);
}

// Each use of it has its own `slot`.
DEVICE float mean_over_group(const NormParams &params, float own, int slot) {
  const int lanes = int(params.lanes.value);
  float sum = sum_over_lanes(own, 1, min(lanes, kWarpLanes));
  if (lanes > kWarpLanes) {
    auto *of_warps = reinterpret_cast<WarpSums *>(ptx::shared_memory());
    if (lane_index() == 0)
      of_warps[threadIdx.x / kWarpLanes][slot] = sum;
    ptx::sync_block();
    sum = sum_over_lanes(lane_index() < lanes / kWarpLanes ? of_warps[lane_index()][slot] : 0, 1,
                         kWarpLanes);
  }
  return sum * params.share;
}

DEVICE void subtract_mean(Values (&values)[PIECES], const NormParams &params,
                          const Share (&shares)[PIECES]) {
  float sum = 0;
#pragma unroll
  for (Values &own : values)
    for_each(own, [&](float value, int, int) { sum += value; });
  const float mean = mean_over_group(params, sum, 0);
#pragma unroll
  for (int p = 0; p < PIECES; ++p)
    for_each(values[p], [&](float &value, int i, int) {
      value -= shares[p].piece.has(params.rows, u32(i)) ? mean : 0;
    });
}

DEVICE void load_16_bit_table(uint4 (&chunks)[2], const NormParams &params, const char *table,
                              const Share &share) {
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    ptx::load_ahead(
        chunks[i], reinterpret_cast<const uint4 *>(table) + (2 * share.weight_index + i),
        table != nullptr && !params.has_fp32_weights && share.piece.has(params.rows, i));
}

// The weights or the bias, given what load_16_bit_table has brought.
DEVICE void read_table(Values &values, const NormParams &params, const char *table,
                       const Share &share, const uint4 (&chunks)[2]) {
  unpack_piece<Format>(values, chunks);
  if (params.has_fp32_weights)
    for_each(values, [&](float &value, int i, int j) {
      if (share.piece.has(params.rows, u32(i)))
        value = ptx::load_constant(reinterpret_cast<const float *>(table) +
                                   (share.weight_index * PIECE_COLUMNS + 8 * i + j));
    });
}

DEVICE void finish(Values &values, const NormParams &params, const Share &share,
                   uint4 (&weights)[2]) {
  Values terms;
  if (params.rounds_first)
    round_values(values);
  if (params.weights != nullptr) {
    if (!kLoadsWeightsEarly)
      load_16_bit_table(weights, params, params.weights, share);
    read_table(terms, params, params.weights, share, weights);
    for_each(values,
             [&](float &value, int i, int j) { value *= terms[i][j] + params.weight_offset; });
  }
  if (params.bias != nullptr) {
    uint4 bias[2] = {};
    load_16_bit_table(bias, params, params.bias, share);
    read_table(terms, params, params.bias, share, bias);
    for_each(values, [&](float &value, int i, int j) { value += terms[i][j]; });
  }
  if (params.gate != nullptr && !params.gates_first) {
    if (params.rounds_first)
      round_values(values);
    apply_gate(values, params, share.piece);
  }
  store_result<Format>(params.rows, share.piece, values);
}

DEVICE void normalise(const NormParams &params) {
  const RowsParams &rows = params.rows;
  Share shares[PIECES];
  uint4 residuals[PIECES][2] = {}, weights[PIECES][2] = {};
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    Piece &piece = (shares[p] = locate_share(params, u32(p))).piece;
    load_piece(piece.chunks, rows, piece, rows.x, rows.x_stride);
    load_piece(residuals[p], rows, piece, params.residual, params.residual_stride,
               params.residual != nullptr);
    if (kLoadsWeightsEarly)
      load_16_bit_table(weights[p], params, params.weights, shares[p]);
  }
  Values values[PIECES];
#pragma unroll
  for (int p = 0; p < PIECES; ++p)
    gather_input(values[p], params, shares[p].piece, residuals[p]);
  if (params.centres)
    subtract_mean(values, params, shares);
  float squares = 0;
#pragma unroll
  for (Values &own : values)
    for_each(own, [&](float value, int, int) { squares = fmaf(value, value, squares); });
  const float factor = ptx::reciprocal_root(mean_over_group(params, squares, 1) + params.epsilon);
#pragma unroll
  for (int p = 0; p < PIECES; ++p) {
    for_each(values[p], [&](float &value, int, int) { value *= factor; });
    finish(values[p], params, shares[p], weights[p]);
  }
}

// Most calls run a second copy of the code, without the rare options.
DEVICE NormParams knowing_plain(const NormParams &params) {
  NormParams known = params;
  known.gate = known.bias = nullptr;
  known.has_fp32_weights = known.centres = 0;
  known.rows.out_dtype = Format::kDtype;
  return known;
}

} // namespace

KERNEL_TRAITS(.op = "norm", .role = "norm", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(NormParams), .threads = kThreads,
              .shared_bytes = kThreads / kWarpLanes * sizeof(WarpSums), .blocks_per_sm = 1,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(NormProperties, .dtype = Format::kDtype,
                  .n = {8, kThreads *PIECES *PIECE_COLUMNS, 8}, .pieces = PIECES)

KERNEL_ENTRY(NormParams, 65536 / kThreads) {
  await_previous_kernel();
  if (PIECES == 1 && params.is_plain)
    normalise(knowing_plain(params));
  else
    normalise(params);
}
