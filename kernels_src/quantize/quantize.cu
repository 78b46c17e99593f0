// Quantises activations: to e4m3 with a scale for each 128 columns, or to NVFP4.
//
// A thread has pieces of 16 columns: a block of NVFP4, or an eighth of one of e4m3, whose lanes
// share their maximum. Rows are padded to whole blocks, and to the tiles of the scales' layout,
// with zeros. A block that holds NaN or infinity gets a scale of NaN.
//
// There is no shared memory and no barrier, and threads write disjoint bytes.
//
// A variant defines FORMAT, and TO_NVFP4 as 0 or 1.
#include "common/fp4.cuh"
#include "common/kernel.cuh"
#include "common/warp.cuh"
#include "ptx/memory.cuh"
#include "ptx/streaming.cuh"
#include "quantize/params.h"

namespace {

using Format = format::FORMAT;

constexpr int kThreads = 256;
constexpr int kBlockPieces = 128 / PIECE_COLUMNS;

struct Piece {
  u32 row;
  u32 index; // in its row
  uint4 chunks[2];

  DEVICE bool has(const QuantizeParams &params, u32 chunk) const {
    return row < u32(params.m) && index * PIECE_COLUMNS + 8 * chunk < u32(params.k);
  }
};

DEVICE Piece load_piece(const QuantizeParams &params, u32 number) {
  Piece piece = {divide(number, params.pieces)};
  piece.index = number - piece.row * params.pieces.value;
  const auto *row = reinterpret_cast<const uint4 *>(params.x + piece.row * params.x_stride);
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    ptx::load_ahead(piece.chunks[i], row + (2 * piece.index + i), piece.has(params, i));
  return piece;
}

// A reciprocal alone would break exact ties the wrong way, and 16-bit inputs have many.
class Division {
public:
  DEVICE explicit Division(float by)
      : by_(by), reciprocal_(by >= 0x1p-126f ? ptx::reciprocal(by) : 0) {}

  DEVICE float of(float value) const {
    const float rough = value * reciprocal_;
    return fmaf(fmaf(-rough, by_, value), reciprocal_, rough);
  }

private:
  float by_;
  float reciprocal_;
};

DEVICE void store_e4m3(const QuantizeParams &params, const Piece &piece, const float (&x)[2][8],
                       float largest) {
  float scale =
      Division(448).of(ptx::max_or_nan(max_or_nan_over_lanes(largest, kBlockPieces), 1e-4f));
  if (params.powers_of_two && scale > 0) // not NaN
    scale = __uint_as_float((__float_as_uint(scale) + 0x7fffff) & 0x7f800000);
  if (!piece.has(params, 0))
    return;
  if (piece.index % kBlockPieces == 0)
    *reinterpret_cast<float *>(params.scales + piece.row * params.scale_row_stride +
                               piece.index / kBlockPieces * params.scale_k_stride) = scale;
  const Division division(scale);
  u32 words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float *own = &x[i / 2][i64(i % 2) * 4];
    words[i] = format::e4m3::encode(
        {division.of(own[0]), division.of(own[1]), division.of(own[2]), division.of(own[3])});
  }
  char *target = params.codes + piece.row * params.code_stride + piece.index * u64(PIECE_COLUMNS);
  if (params.code_stride % 16 == 0 && piece.has(params, 1)) {
    *reinterpret_cast<uint4 *>(target) = {words[0], words[1], words[2], words[3]};
    return;
  }
  reinterpret_cast<uint2 *>(target)[0] = {words[0], words[1]};
  if (piece.has(params, 1))
    reinterpret_cast<uint2 *>(target)[1] = {words[2], words[3]};
}

// Those of eight 16-bit values, each as the top bit of a nibble.
DEVICE u32 gather_signs(uint4 chunk) {
  const u32 low = ptx::prmt(chunk.x, chunk.y, 0x7351), high = ptx::prmt(chunk.z, chunk.w, 0x7351);
  return (ptx::prmt(low, high, 0x5410) >> 4 & 0x08080808) |
         (ptx::prmt(low, high, 0x7632) & 0x80808080);
}

DEVICE void store_nvfp4(const QuantizeParams &params, const Piece &piece, const float (&x)[2][8],
                        float largest, float global) {
  const u32 scale = format::e4m3::encode({Division(6 * global).of(largest), 0, 0, 0}) & 0xff;
  if (piece.row < u32(params.rows))
    params.scales[scale_offset(params.scale_layout, piece.row, piece.index, params.pieces.value)] =
        char(scale);
  if (!piece.has(params, 0))
    return;
  const Division division(format::e4m3_value(scale) * global);
  u32 words[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float quotients[8];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      quotients[i] = division.of(x[half][i]);
    words[half] = format::e2m1_magnitudes(quotients) | gather_signs(piece.chunks[half]);
  }
  reinterpret_cast<uint2 *>(params.codes + piece.row * params.code_stride)[piece.index] =
      scale == 0 ? uint2{0, 0} : uint2{words[0], words[1]};
}

} // namespace

constexpr int kTarget = TO_NVFP4 ? CUBINET_NVFP4 : CUBINET_E4M3;

KERNEL_TRAITS(.op = "quantize", .role = "quantize", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(QuantizeParams), .threads = kThreads, .blocks_per_sm = 4,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(QuantizeProperties, .act_dtype = kTarget, .dtype = Format::kDtype)

KERNEL_ENTRY(QuantizeParams, 64) {
  await_previous_kernel();
  Piece pieces[QUANTIZE_PIECES];
#pragma unroll
  for (u32 i = 0; i < QUANTIZE_PIECES; ++i)
    pieces[i] = load_piece(params, (blockIdx.x * QUANTIZE_PIECES + i) * kThreads + threadIdx.x);
  float global =
      TO_NVFP4 && params.global_scale != nullptr ? ptx::load_constant(params.global_scale) : 1;
  if (TO_NVFP4 && params.global_divides)
    global = Division(global).of(1);
#pragma unroll
  for (const Piece &piece : pieces) {
    float x[2][8], largest = 0;
    format::unpack_chunk<Format>(x[0], piece.chunks[0]);
    format::unpack_chunk<Format>(x[1], piece.chunks[1]);
#pragma unroll
    for (int i = 0; i < 16; ++i)
      largest = ptx::max_or_nan(largest, fabsf(x[i / 8][i % 8]));
    if (TO_NVFP4)
      store_nvfp4(params, piece, x, largest, global);
    else
      store_e4m3(params, piece, x, largest);
  }
}
