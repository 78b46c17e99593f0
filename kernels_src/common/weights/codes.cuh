// What the bits of packed weights mean: each format's way into a word, and out of it in registers.
//
// One word of each plane makes a lane's share of a 16x16 operand: four pairs, of which the even
// ones are in row r of the strip and the odd ones in row r + 8. A plane has a 16-byte chunk for
// each r and each 16 columns, whose words are those of the four lanes of a quad.
//
// Weights upcast to the activations' format, with a single rounding, times a power of two that the
// channel's scale undoes.
#pragma once

#include "common/formats.cuh"
#include "common/weights/blocks.h"
#include "common/weights/packing.h"

// Of a K block, zeros included.
constexpr int kMostScaleBytes = SMALL_GROUPS ? 2048 : 1024;

// The swizzle serves both ways of reading: a lane that loads a chunk, and a quad that shares one.
DEVICE u32 chunk_offset(int row, int step) {
  return u32(row * 64 + (step ^ row / 2) * 16);
}

// A group's entries in a K block. Each is a pair, for rows r and r + 8.
struct GroupEntries {
  u32 scales;
  u32 zeros;
};

namespace codes {

// Codes are unsigned here. weight = (code - zero point) * scale + addend.
template <class Format, int kCodeBits>
class Integers {
  static constexpr bool kBf16 = format::kSame<Format, format::bf16>;

public:
  using Entry = u32;
  static constexpr int kDtype = kCodeBits == 4 ? CUBINET_INT4 : CUBINET_INT8;
  static constexpr int kPlanes = kCodeBits / 4;
  static constexpr int kSmallestGroup = SMALL_GROUPS ? LEAST_GROUP : 32;
  static constexpr bool kHasZeros = true;
  static constexpr bool kMayBeFine = kBf16;
  static constexpr int kMiddle = 1 << (kCodeBits - 1);

  // log2 of a channel's largest scale. It leaves the most room below that fp16 allows.
  static constexpr int kTopExponent = 5;

  static DEVICE void place(u32 (&words)[kPlanes], int pair, int side, u32 code) {
    if (kCodeBits == 4)
      words[0] |= code << (4 * pair + 16 * side);
    else
      words[pair % kPlanes] |= (kBf16 ? code ^ 0x80 : code) << (pair / 2 * 8 + 16 * side);
  }

  static DEVICE u32 zero_points(int upper_row, int lower_row) {
    if (!kBf16)
      return u32(0x6400 + upper_row) |
             u32(kCodeBits == 4 ? 0x5400 + 16 * lower_row : 0x6400 + lower_row) << 16;
    constexpr int kBias = kCodeBits == 4 ? 128 : -128;
    return __float_as_uint(float(upper_row + kBias)) >> 16 |
           __float_as_uint(float(lower_row + kBias));
  }

  // What stands for the entries that a K block lacks.
  static DEVICE GroupEntries absent() {
    return {Format::kPairOfOnes, zero_points(kMiddle, kMiddle)};
  }

  // Of row r or r + 8.
  template <int kRow>
  static DEVICE float number(u32 pair, bool is_fine) {
    if (is_fine || !kBf16)
      return ptx::unpack_fp16<kRow>(pair);
    return kRow == 0 ? Format::first(pair) : Format::second(pair);
  }

  // For upcast, the compiler must know packed.scaling; see with_known_groups.
  DEVICE Integers(const GroupEntries &entries, const PackedParams &packed)
      : scaling_(packed.scaling), scales_(entries.scales),
        points_(packed.zeros == ZEROS_ADDENDS ? absent().zeros : entries.zeros),
        addends_(packed.zeros == ZEROS_ADDENDS ? entries.zeros : 0) {}

  template <int kPair>
  DEVICE u32 upcast(const u32 (&words)[kPlanes]) const {
    constexpr int kRow = kPair % 2;
    const u32 codes = biased<kPair>(words);
    if (scaling_ == SCALING_NONE && kBf16 && kCodeBits == 8)
      return codes;
    if (scaling_ == SCALING_FINE) {
      const float scale = number<kRow>(scales_, true);
      const float addend = fmaf(-number<kRow>(points_, false), scale, number<kRow>(addends_, true));
      return Format::pack(fmaf(Format::first(codes), scale, addend),
                          fmaf(Format::second(codes), scale, addend));
    }
    const u32 whole = format::subtract<Format>(codes, ptx::repeat_half<kRow>(points_));
    return scaling_ != SCALING_PAIRS ? whole
                                     : Format::multiply_add(whole, ptx::repeat_half<kRow>(scales_),
                                                            ptx::repeat_half<kRow>(addends_));
  }

  // The codes plus an offset, which is left only where it is too small to cost the sums precision.
  static DEVICE void upcast_with_offset(u32 (&pairs)[4], const u32 (&words)[kPlanes]) {
    pairs[0] = biased<0>(words);
    pairs[1] = biased<1>(words);
    pairs[2] = biased<2>(words);
    pairs[3] = biased<3>(words);
#pragma unroll
    for (int i = 0; i < 4 && !kBf16; ++i)
      pairs[i] = format::subtract<Format>(
          pairs[i], (zero_points(kMiddle, kMiddle) >> i % 2 * 16 & 0xffff) * 0x10001);
  }

  // weight = (what that gives - point) * scale + addend
  struct Line {
    float point;
    float scale;
    float addend;
  };

  template <int kRow>
  DEVICE Line line() const {
    const bool is_fine = scaling_ == SCALING_FINE;
    const u32 points =
        kBf16 ? points_ : format::subtract<Format>(points_, zero_points(kMiddle, kMiddle));
    return {number<kRow>(points, false), number<kRow>(scales_, is_fine),
            number<kRow>(addends_, is_fine)};
  }

private:
  // The codes plus the bias of zero_points. Under a fitting exponent, their bits are whole numbers.
  template <int kPair>
  static DEVICE u32 biased(const u32 (&words)[kPlanes]) {
    if (kCodeBits == 4 && kBf16)
      return ptx::mask_and_flip(words[0] >> 4 * kPair, 0x000f000f, 0x43004300);
    const u32 bytes = words[kPair % kPlanes] >> kPair / 2 * 8;
    if (kCodeBits == 4)
      return kPair % 2 == 0 ? ptx::mask_and_flip(bytes, 0x000f000f, 0x64006400)
                            : ptx::mask_and_flip(bytes, 0x00f000f0, 0x54005400);
    if (!kBf16)
      return ptx::prmt(words[kPair % kPlanes], 0x64, kPair < 2 ? 0x4240 : 0x4341);
    // bf16 has room for seven bits. The sign doubles the 128 that is taken from them.
    return format::subtract<Format>(ptx::mask_and_flip(bytes, 0x007f007f, 0x43004300),
                                    ptx::mask_and_flip(bytes, 0x00800080, 0x43004300));
  }

  int scaling_;
  u32 scales_;
  u32 points_;
  u32 addends_;
};

template <class Format>
using int4 = Integers<Format, 4>;

template <class Format>
using int8 = Integers<Format, 8>;

// NVFP4 and MXFP4. A code's magnitude moves to the bottom of the exponent, where it stands for
// 2^-kBiasGap of its value; the scale makes up for that. The product is exact.
//
// A scale is stored as the 8 bits of its 16 that can differ. It has no sign and is never zero: the
// codes take care of both.
template <class Format>
class fp4 {
  static constexpr bool kBf16 = format::kSame<Format, format::bf16>;
  static constexpr int kBiasGap = kBf16 ? 126 : 14;
  static constexpr int kMagnitudeBit = kBf16 ? 6 : 9;

public:
  using Entry = u16;
  static constexpr int kDtype = CUBINET_NVFP4;
  static constexpr int kPlanes = 1;
  static constexpr int kSmallestGroup = NVFP4_BLOCK;
  static constexpr bool kHasZeros = false;
  static constexpr bool kMayBeFine = false;
  static constexpr int kTopExponent = 0;

  static DEVICE void place(u32 (&words)[1], int pair, int side, u32 code) {
    words[0] |= ((code & 7) << magnitude_bit(pair) | code >> 3 << sign_bit(pair)) << 16 * side;
  }

  // `scale` is below 4. In fp16, one below 2^-28 is lost.
  static DEVICE u32 scale_byte(float scale, const PackedParams &packed) {
    const u32 bits = Format::pack(scale * __uint_as_float((127 + kBiasGap) << 23), 0);
    return (max(bits, lowest_scale(packed)) - lowest_scale(packed)) / scale_step(packed);
  }

  static DEVICE GroupEntries absent() { return {}; }

  DEVICE fp4(const GroupEntries &entries, const PackedParams &packed)
      : scales_(ptx::prmt(entries.scales, 0, 0x4140) * scale_step(packed) +
                lowest_scale(packed) * 0x10001) {}

  template <int kPair>
  DEVICE u32 upcast(const u32 (&words)[1]) const {
    constexpr u32 kMagnitudes = 0x00070007 << kMagnitudeBit;
    constexpr int kLeft = kMagnitudeBit - magnitude_bit(kPair), kSignLeft = 15 - sign_bit(kPair);
    const u32 moved = words[0] << (kLeft > 0 ? kLeft : 0) >> (kLeft < 0 ? -kLeft : 0);
    const u32 bits = kLeft == kSignLeft
                         ? moved & (kMagnitudes | format::kPairOfSigns)
                         : (moved & kMagnitudes) | (words[0] << kSignLeft & format::kPairOfSigns);
    return format::multiply<Format>(bits, ptx::repeat_half<kPair % 2>(scales_));
  }

private:
  // The first two pairs reach their places by one shift.
  static DEVICE constexpr int sign_bit(int pair) {
    return pair == 0 ? 15 : pair == 1 ? 12 : 16 - pair;
  }
  static DEVICE constexpr int magnitude_bit(int pair) {
    return pair < 2 ? kMagnitudeBit - 3 * pair : pair == 3 ? 0 : kBf16 ? 9 : 3;
  }

  // In bf16, NVFP4 needs three bits of the fraction, and MXFP4 the whole exponent.
  static DEVICE bool splits_exponent(const PackedParams &packed) {
    return kBf16 && 1 << packed.group_shift == NVFP4_BLOCK;
  }
  static DEVICE u32 scale_step(const PackedParams &packed) {
    return splits_exponent(packed) ? 16 : 128;
  }
  static DEVICE u32 lowest_scale(const PackedParams &packed) {
    return splits_exponent(packed) ? (127 + kBiasGap - 31) << 7 : 0;
  }

  u32 scales_;
};

// MXFP8, in the same way: an e4m3 code's magnitude moves to the bottom of the exponent, and a scale
// is stored as bits 7 to 14 of its 16.
template <class Format>
class mxfp8 {
  static constexpr bool kBf16 = format::kSame<Format, format::bf16>;
  static constexpr int kBiasGap = kBf16 ? 120 : 8;
  static constexpr int kShift = kBf16 ? 4 : 1; // of a magnitude, from the high byte

public:
  using Entry = u16;
  static constexpr int kDtype = CUBINET_MXFP8;
  static constexpr int kPlanes = 2;
  static constexpr int kSmallestGroup = MX_BLOCK;
  static constexpr bool kHasZeros = false;
  static constexpr bool kMayBeFine = false;
  static constexpr int kTopExponent = 7; // 448 times its power of two fits fp16

  static DEVICE void place(u32 (&words)[kPlanes], int pair, int side, u32 code) {
    words[pair % kPlanes] |= code << (pair / 2 * 8 + 16 * side);
  }

  // In fp16, a scale below 2^-25 is lost.
  static DEVICE u32 scale_byte(float scale, const PackedParams &) {
    return Format::pack(scale * __uint_as_float((127 + kBiasGap) << 23), 0) >> 7;
  }

  static DEVICE GroupEntries absent() { return {}; }

  DEVICE mxfp8(const GroupEntries &entries, const PackedParams &)
      : scales_(ptx::prmt(entries.scales, 0, 0x4140) << 7) {}

  template <int kPair>
  DEVICE u32 upcast(const u32 (&words)[kPlanes]) const {
    const u32 high = words[kPair % kPlanes] << (kPair < 2 ? 8 : 0);
    const u32 bits = (high >> kShift & 0x7f007f00 >> kShift) | (high & format::kPairOfSigns);
    return format::multiply<Format>(bits, ptx::repeat_half<kPair % 2>(scales_));
  }

private:
  u32 scales_;
};

} // namespace codes

template <class Codes>
constexpr int kStripBytes = Codes::kPlanes *PLANE_BYTES; // in one slice

template <class Codes>
constexpr int kSliceBytes = PANEL_CHANNELS / STRIP_CHANNELS *kStripBytes<Codes>;

template <class Codes>
constexpr int kCodeBytes = K_BLOCK / SLICE_DEPTH *kSliceBytes<Codes>; // of a K block

// From the start of a K block's scales, or of its zeros.
template <class Codes>
DEVICE u32 entry_offset(const PackedParams &packed, int column, int strip, int row) {
  return u32((column >> packed.group_shift) * 32 + strip * 8 + row) *
         u32(sizeof(typename Codes::Entry));
}

// Calls read(value, entry, present) for a group's scales, at `scales`, and for its zeros.
template <class Codes, class Read>
DEVICE void read_entries(GroupEntries &entries, const PackedParams &packed, const char *scales,
                         Read read) {
  using Entry = typename Codes::Entry;
  read(entries.scales, reinterpret_cast<const Entry *>(scales),
       !Codes::kHasZeros || packed.scale_bytes != 0);
  if (Codes::kHasZeros)
    read(entries.zeros, reinterpret_cast<const Entry *>(scales + packed.scale_bytes),
         packed.zeros != ZEROS_NONE);
}

// Calls use(known), in which the compiler knows the scaling and, in the usual cases, the groups and
// zeros too. That saves a quarter of a main loop's instructions. With kScalesLater, integers with
// one group a K block and no addends are left unscaled.
template <class Codes, bool kScalesLater, class Use>
DEVICE void with_known_groups(const PackedParams &packed, Use use) {
  const auto use_as = [&](int scaling, int group_shift, int zeros, int scale_bytes) {
    PackedParams known = packed;
    known.scaling = scaling;
    known.group_shift = group_shift;
    known.zeros = zeros;
    known.scale_bytes = scale_bytes;
    use(known);
  };
  constexpr int kBlockShift = 7;
  const bool is_usual = packed.group_shift == kBlockShift && packed.zeros != ZEROS_ADDENDS;
  const bool is_fine = Codes::kMayBeFine && packed.scaling == SCALING_FINE;
  if (!Codes::kHasZeros) {
    if (Codes::kSmallestGroup == NVFP4_BLOCK && 1 << packed.group_shift == NVFP4_BLOCK)
      use_as(SCALING_PAIRS, 4, ZEROS_NONE, 0);
    else
      use_as(SCALING_PAIRS, 5, ZEROS_NONE, 0);
  } else if (Codes::kPlanes == 2 && packed.scaling == SCALING_NONE) {
    use_as(SCALING_NONE, kBlockShift, ZEROS_NONE, 0);
  } else if (is_usual && (kScalesLater || !is_fine)) {
    use_as(kScalesLater ? SCALING_LATER : SCALING_PAIRS, kBlockShift, packed.zeros & ZEROS_POINTS,
           packed.scale_bytes);
  } else if (is_fine) {
    use_as(SCALING_FINE, packed.group_shift, packed.zeros, packed.scale_bytes);
  } else {
    use_as(SCALING_PAIRS, packed.group_shift, packed.zeros, packed.scale_bytes);
  }
}

template <class Codes>
DEVICE void upcast_operand(u32 (&operand)[4], const Codes &group,
                           const u32 (&words)[Codes::kPlanes]) {
  operand[0] = group.template upcast<0>(words);
  operand[1] = group.template upcast<1>(words);
  operand[2] = group.template upcast<2>(words);
  operand[3] = group.template upcast<3>(words);
}
