// Pieces of 16 columns, and how they are stored: in 16 bits, as e4m3 with a scale for each 128
// columns, or as NVFP4.
//
// A piece is a block of NVFP4, or an eighth of one of e4m3, whose eight adjacent lanes share their
// maximum. Rows are padded to whole blocks, and to the tiles of the scales' layout, with zeros. A
// block that holds NaN or infinity gets a scale of NaN.
#pragma once

#include "common/fp4.cuh"
#include "common/rowwise/params.h"
#include "common/warp.cuh"
#include "ptx/memory.cuh"
#include "ptx/streaming.cuh"

constexpr int kBlockPieces = 128 / PIECE_COLUMNS;

struct Piece {
  u32 row;
  u32 index; // in its row
  uint4 chunks[2];

  DEVICE bool has(const RowsParams &params, u32 chunk) const {
    return row < u32(params.m) && index * PIECE_COLUMNS + 8 * chunk < u32(params.k);
  }
};

// Counted along the rows.
DEVICE Piece piece_numbered(const RowsParams &params, u32 number) {
  Piece piece = {divide(number, params.pieces)};
  piece.index = number - piece.row * params.pieces.value;
  return piece;
}

// The piece's place in a 16-bit matrix. What lies outside it stays as it is.
DEVICE void load_piece(uint4 (&chunks)[2], const RowsParams &params, const Piece &piece,
                       const char *matrix, i64 stride, bool is_given = true) {
  const auto *row = reinterpret_cast<const uint4 *>(matrix + piece.row * stride);
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    ptx::load_ahead(chunks[i], row + (2 * piece.index + i), is_given && piece.has(params, i));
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

DEVICE void store_e4m3(const RowsParams &params, const Piece &piece, const float (&x)[2][8],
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
  char *target = params.out + piece.row * params.out_stride + piece.index * u64(PIECE_COLUMNS);
  if (params.out_stride % 16 == 0 && piece.has(params, 1)) {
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

DEVICE void store_nvfp4(const RowsParams &params, const Piece &piece, const float (&x)[2][8],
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
  reinterpret_cast<uint2 *>(params.out + piece.row * params.out_stride)[piece.index] =
      scale == 0 ? uint2{0, 0} : uint2{words[0], words[1]};
}

DEVICE float load_global_scale(const RowsParams &params) {
  const float stored = params.global_scale != nullptr ? ptx::load_constant(params.global_scale) : 1;
  return params.global_divides ? Division(stored).of(1) : stored;
}

template <class Format>
DEVICE void unpack_piece(float (&values)[2][8], const uint4 (&chunks)[2]) {
  format::unpack_chunk<Format>(values[0], chunks[0]);
  format::unpack_chunk<Format>(values[1], chunks[1]);
}

// Of the piece's own chunks. All lanes call it together.
template <class Format>
DEVICE void quantize_piece(const RowsParams &params, const Piece &piece, bool to_nvfp4,
                           float global) {
  float x[2][8], largest = 0;
  unpack_piece<Format>(x, piece.chunks);
#pragma unroll
  for (int i = 0; i < 16; ++i)
    largest = ptx::max_or_nan(largest, fabsf(x[i / 8][i % 8]));
  if (to_nvfp4)
    store_nvfp4(params, piece, x, largest, global);
  else
    store_e4m3(params, piece, x, largest);
}

// Makes the values the piece's own chunks.
template <class Format>
DEVICE void round_piece(Piece &piece, const RowsParams &params, const float (&values)[2][8]) {
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    piece.chunks[i] = piece.has(params, i) ? format::pack_chunk<Format>(values[i]) : uint4{};
}

DEVICE void store_chunks(const RowsParams &params, const Piece &piece, char *matrix, i64 stride) {
#pragma unroll
  for (u32 i = 0; i < 2; ++i)
    if (piece.has(params, i))
      reinterpret_cast<uint4 *>(matrix + piece.row * stride)[2 * piece.index + i] = piece.chunks[i];
}

// A quantised result is rounded to 16 bits first, so it has the bits that a second call would give.
template <class Format>
DEVICE void store_result(const RowsParams &params, Piece piece, const float (&values)[2][8]) {
  round_piece<Format>(piece, params, values);
  if (params.out_dtype == Format::kDtype)
    store_chunks(params, piece, params.out, params.out_stride);
  else
    quantize_piece<Format>(params, piece, params.out_dtype == CUBINET_NVFP4,
                           load_global_scale(params));
}
