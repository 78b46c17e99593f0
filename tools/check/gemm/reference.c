#include "check/gemm/reference.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "check/formats.h"

static size_t ceiling(size_t count, size_t unit) {
  return (count + unit - 1) / unit;
}

static unsigned byte_at(Bytes bytes, size_t index) {
  return bytes.data[index % bytes.period];
}

static uint32_t word_at(Bytes bytes, size_t index) {
  uint32_t word = 0;
  for (size_t i = 0; i < 4; ++i)
    word |= byte_at(bytes, 4 * index + i) << 8 * i;
  return word;
}

static int field(uint32_t word, size_t index, size_t bits) {
  return (int)(word >> index * bits & ((1U << bits) - 1));
}

static double number_at(const Checkpoint *weights, Bytes bytes, size_t index) {
  if (!(weights->shape.flags & CUBINET_PACK_FP32_SCALES))
    return decode_value(weights->shape.scale_dtype,
                        (uint16_t)(byte_at(bytes, 2 * index) | byte_at(bytes, 2 * index + 1) << 8));
  const uint32_t word = word_at(bytes, index);
  float value = 0;
  memcpy(&value, &word, sizeof value);
  return value;
}

double e2m1_value(unsigned code) {
  static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return code & 8 ? -sizes[code & 7] : sizes[code & 7];
}

unsigned e2m1_code(double value) {
  unsigned code = 0;
  for (; code < 7; ++code) {
    const double middle = (e2m1_value(code) + e2m1_value(code + 1)) / 2;
    if (fabs(value) < middle || (fabs(value) == middle && code % 2 == 0))
      break;
  }
  return code | (signbit(value) ? 8 : 0);
}

size_t scale_place(int layout, size_t row, size_t column, size_t columns) {
  const size_t quads = ceiling(columns, 4);
  if (layout == CUBINET_SCALE_LAYOUT_LINEAR)
    return row * columns + column;
  if (layout == CUBINET_SCALE_LAYOUT_8X4)
    return (row / 8 * quads + column / 4) * 32 + row % 8 * 4 + column % 4;
  return (row / 128 * quads + column / 4) * 512 + row % 32 * 16 + row % 128 / 32 * 4 + column % 4;
}

size_t scale_count(int layout, size_t rows, size_t columns) {
  const size_t tile = layout == CUBINET_SCALE_LAYOUT_8X4 ? 8 : 128;
  return layout == CUBINET_SCALE_LAYOUT_LINEAR
             ? rows * columns
             : ceiling(rows, tile) * tile * ceiling(columns, 4) * 4;
}

double weight_at(const Checkpoint *weights, size_t n, size_t k) {
  const cubinet_pack_args *shape = &weights->shape;
  const size_t channels = (size_t)shape->n, depth = (size_t)shape->k;
  const size_t bits = shape->w_dtype == CUBINET_INT8 || shape->w_dtype == CUBINET_MXFP8 ? 8 : 4,
               per_word = 32 / bits;
  const size_t groups =
      shape->groups > 0 ? (size_t)shape->groups : ceiling(depth, (size_t)shape->group_size);
  const size_t group = weights->group_index != NULL ? (size_t)weights->group_index[k]
                                                    : k / (size_t)shape->group_size;
  const size_t across = ceiling(channels, per_word);
  const bool has_zeros = weights->zeros.data != NULL;
  const uint32_t ones = shape->layout != CUBINET_LAYOUT_GPTQ ? 0
                        : bits == 4                          ? 0x11111111
                                                             : 0x01010101;
  int code = 0, zero = 1 << (bits - 1);
  size_t scale_index = group * channels + n;

  switch (shape->layout) {
  case CUBINET_LAYOUT_PLAIN:
    code = field(byte_at(weights->codes, n * ceiling(depth * bits, 8) + k * bits / 8),
                 bits == 4 ? k % 2 : 0, bits);
    if (shape->w_dtype >= CUBINET_NVFP4) {
      const unsigned scale =
          byte_at(weights->scales, scale_place(shape->scale_layout, n, group, groups));
      return (bits == 8 ? decode_value(CUBINET_E4M3, (uint16_t)code) : e2m1_value((unsigned)code)) *
             weights->global *
             (shape->w_dtype == CUBINET_NVFP4 ? decode_value(CUBINET_E4M3, (uint16_t)scale)
                                              : ldexp(1, (int)scale - 127));
    }
    return decode_value(shape->w_dtype, (uint16_t)code) *
               number_at(weights, weights->scales, scale_index) +
           (has_zeros ? number_at(weights, weights->zeros, scale_index) : 0);
  case CUBINET_LAYOUT_AWQ: {
    static const size_t nibble_of_column[] = {0, 4, 1, 5, 2, 6, 3, 7};
    code = field(word_at(weights->codes, k * across + n / 8), nibble_of_column[n % 8], 4);
    if (has_zeros)
      zero = field(word_at(weights->zeros, group * across + n / 8), nibble_of_column[n % 8], 4);
    break;
  }
  case CUBINET_LAYOUT_COMPRESSED_TENSORS:
    code = field(word_at(weights->codes, n * ceiling(depth, per_word) + k / per_word), k % per_word,
                 bits);
    if (has_zeros)
      zero = field(word_at(weights->zeros, n / per_word * groups + group), n % per_word, bits);
    scale_index = n * groups + group;
    break;
  default:
    code = field(word_at(weights->codes, k / per_word * channels + n), k % per_word, bits);
    if (has_zeros)
      zero =
          field(word_at(weights->zeros, group * across + n / per_word) + ones, n % per_word, bits);
  }
  return (code - zero) * number_at(weights, weights->scales, scale_index);
}
