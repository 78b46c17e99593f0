// Reads a checkpoint's tensors, an item at a time.
#pragma once

#include "common/fp4.cuh"
#include "pack/params.h"
#include "ptx/memory.cuh"

DEVICE u64 bit_offset(const SourceParams &source, u32 channel, u32 column, u32 bits) {
  u32 place =
      (channel & ((1U << source.channel_shift) - 1)) | (column & ((1U << source.column_shift) - 1));
  if (source.interleaved)
    place = place / 2 + place % 2 * 4;
  return (channel >> source.channel_shift) * u64(source.channel_stride) +
         (column >> source.column_shift) * u64(source.column_stride) + u64(place) * bits;
}

// Unsigned.
template <u32 kBits>
DEVICE u32 read_code(const SourceParams &source, int channel, int column) {
  const u64 bit = bit_offset(source, u32(channel), u32(column), kBits);
  return ((ptx::load_constant(source.data + bit / 8) >> bit % 8) ^ u32(source.flipped)) %
         (1 << kBits);
}

// GPTQ v1 takes one from each zero point of a word in a single subtraction, so a zero point of 0
// borrows from the next. Adding to the whole word gives the borrow back.
template <u32 kBits>
DEVICE u32 read_zero_point(const PackParams &params, int channel, int group) {
  const u64 bit = bit_offset(params.zeros, u32(channel), u32(group), kBits);
  u32 word = params.zeros_lack_one ? ~0U / ((1 << kBits) - 1) : 0;
#pragma unroll
  for (u32 i = 0; i < 4; ++i)
    word += u32(ptx::load_constant(params.zeros.data + bit / 32 * 4 + i)) << 8 * i;
  return (word >> bit % 32) % (1 << kBits);
}

// A scale, or an addend.
DEVICE float read_number(const PackParams &params, const SourceParams &source, int channel,
                         int group) {
  if (params.scale_dtype == CUBINET_E4M3 || params.scale_dtype == PACK_E8M0) {
    const u32 code =
        ptx::load_constant(source.data + scale_offset(params.scale_layout, u32(channel), u32(group),
                                                      u32(params.groups)));
    return params.scale_dtype == CUBINET_E4M3
               ? format::e4m3_value(code)
               : __uint_as_float(code == 0 ? 1 << 22 : code << 23 | u32(code == 255));
  }
  const unsigned char *item = source.data + bit_offset(source, u32(channel), u32(group), 0) / 8;
  if (params.scale_dtype == PACK_FP32)
    return ptx::load_constant(reinterpret_cast<const float *>(item));
  const u32 code = ptx::load_constant(reinterpret_cast<const u16 *>(item));
  return params.scale_dtype == CUBINET_FP16 ? format::fp16::first(code) : format::bf16::first(code);
}
