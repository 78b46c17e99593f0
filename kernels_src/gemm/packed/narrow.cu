// Packed weights times a few tokens (narrow.cuh), with the weights as the wide operand. In each
// slice, lane t of a quad has columns 16t to 16t + 15.
//
// A warp has STRIPS strips of 16 channels. Warps take the K blocks in turn, and each loads several
// slices ahead.
//
// A variant defines FORMAT, CODES, TOKENS and STRIPS.
#include "gemm/narrow.cuh"
#include "gemm/packed/slices.cuh"

namespace {

using Format = format::FORMAT;
using Codes = codes::CODES<Format>;

constexpr int kStrips = STRIPS;
constexpr int kColumns = TOKENS / 8;

// What a lane holds of a slice.
struct Slice {
  uint4 codes[kStrips][Codes::kPlanes];
  uint4 x[kColumns][2];
  GroupEntries entries[kStrips];
};

// In flight for each warp: as many as the registers hold.
constexpr int kBlocksAhead = sizeof(Slice) <= 80 ? 2 : 1;

// Where that is the fewest bytes, L2 is asked for one more, which saves up to 6%. It slows the
// others.
constexpr bool kPrefetches = kColumns == 2 && Codes::kPlanes == 1;

using Shared = WarpSums<TOKENS, kStrips>;
using Sums = float[kStrips][kColumns][4];

// Then a K block's second slice has the entries of both.
DEVICE bool has_one_group(const PackedParams &packed) {
  return 1 << packed.group_shift == K_BLOCK;
}

// A warp's walk along K.
class Stream {
public:
  DEVICE Stream(const GemmParams &params, Channel channel, int first_k_block, int end_k_block)
      : params_(params), column_(first_k_block * K_BLOCK + 16 * lane_in_quad()),
        end_(end_k_block * K_BLOCK) {
    const int strip = strip_of(channel.index);
    const char *k_block = locate_k_block(params, channel, first_k_block);
    codes_ = k_block + (strip * kStripBytes<Codes> + chunk_offset(quad_index(), lane_in_quad()));
    scales_ = k_block + (kCodeBytes<Codes> + entry_offset<Codes>(params.packed, 16 * lane_in_quad(),
                                                                 strip, quad_index()));
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int token = Shared::first_token() + 8 * i + quad_index();
      x_[i] = params.x.data + row_of_x(params, token) * params.x.stride + 2 * i64(column_);
      x_end_[i] = token < params.m ? min(params.k, end_) : 0;
    }
  }

  // Starts the loads of one slice of the next K block. Beyond K, x keeps earlier values of its
  // token, which meet weights of zero unless those have an addend.
  DEVICE void fetch(Slice &slice, const PackedParams &packed, int half) {
    const bool exists = column_ < end_;
#pragma unroll
    for (int i = 0; i < kStrips * Codes::kPlanes; ++i)
      ptx::load_once(slice.codes[i / Codes::kPlanes][i % Codes::kPlanes],
                     codes_ + (half * kSliceBytes<Codes> + i * PLANE_BYTES), exists);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      read_entries<Codes>(slice.entries[strip], packed,
                          scales_ + entry_offset<Codes>(packed, half * SLICE_DEPTH, strip, 0),
                          [&](u32 &value, const Codes::Entry *entry, bool present) {
                            ptx::load_ahead(value, entry,
                                            exists && present &&
                                                (half == 1 || !has_one_group(packed)));
                          });
#pragma unroll
    for (int i = 0; i < 2 * kColumns; ++i) {
      const int offset = half * SLICE_DEPTH + i % 2 * 8;
      if (packed.zeros == ZEROS_ADDENDS)
        slice.x[i / 2][i % 2] = {};
      ptx::load_ahead(slice.x[i / 2][i % 2], x_[i / 2] + 2 * i64(offset),
                      column_ + offset < x_end_[i / 2]);
    }
    ptx::sync_warp();
    if (half == 1)
      advance();
  }

private:
  DEVICE void advance() {
    const u32 k_blocks = u32(params_.warps);
    column_ += int(k_blocks) * K_BLOCK;
    codes_ += k_blocks * u64(u32(params_.packed.k_block_bytes));
    scales_ += k_blocks * u64(u32(params_.packed.k_block_bytes));
#pragma unroll
    for (const char *&x : x_)
      x += k_blocks * u64(2 * K_BLOCK);
    // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only for the prefetch.
    const int plane = lane_index() / 2 % kStrips, half = lane_index() % 2;
    if (kPrefetches)
      ptx::prefetch_line(codes_ + (half * kSliceBytes<Codes> + plane * PLANE_BYTES),
                         column_ < end_);
  }

  const GemmParams &params_;
  int column_; // the lane's first in the K block
  int end_;
  const char *codes_;
  const char *scales_;
  const char *x_[kColumns];
  int x_end_[kColumns];
};

// Eight columns of x, from `column` on. Those beyond the last become zeros.
DEVICE void scale_inputs(uint4 &x, const GemmParams &params, int column) {
  uint4 by = {};
  ptx::load_ahead(by, params.input_scales + column, column < params.k);
  x = {format::multiply<Format>(x.x, by.x), format::multiply<Format>(x.y, by.y),
       format::multiply<Format>(x.z, by.z), format::multiply<Format>(x.w, by.w)};
}

// Word w of a chunk of codes has the lane's columns 2w and 2w + 1, and 8 further on. Words `word`
// and `word + 1` make the operands of two MMAs, which leaves each pair of x in adjacent registers.
DEVICE void multiply_words(float (&sums)[kColumns][4], const u32 (&weights)[2][4],
                           const uint4 (&x)[kColumns][2], int word) {
#pragma unroll
  for (int i = 0; i < 2 * kColumns; ++i) {
    const int pair = i / kColumns * 2;
    const uint4 &chunk = x[i % kColumns][i / kColumns];
    Format::mma(sums[i % kColumns],
                {weights[0][pair], weights[0][pair + 1], weights[1][pair], weights[1][pair + 1]},
                {word_of(chunk, word), word_of(chunk, word + 1)});
  }
}

DEVICE void scale_slice(Slice &slice, const GemmParams &params, int column) {
#pragma unroll
  for (int i = 0; i < 2 * kColumns; ++i)
    scale_inputs(slice.x[i / 2][i % 2], params, column + 16 * lane_in_quad() + i % 2 * 8);
}

DEVICE void multiply_slice(Sums &sums, const Slice &slice, const GroupEntries (&entries)[kStrips],
                           const PackedParams &packed) {
#pragma unroll
  for (int word = 0; word < 4; word += 2)
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      u32 weights[2][4];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        u32 words[Codes::kPlanes];
#pragma unroll
        for (int plane = 0; plane < Codes::kPlanes; ++plane)
          words[plane] = word_of(slice.codes[strip][plane], word + i);
        upcast_operand(weights[i], Codes(entries[strip], packed), words);
      }
      multiply_words(sums[strip], weights, slice.x, word);
    }
}

// Scaling a K block's products takes an eighth of the instructions that scaling its weights would,
// and rounds nothing.
template <class Codes>
DEVICE void add_scaled(Sums &sums, Sums &products, const Slice &slice, bool is_fine) {
  if constexpr (Codes::kHasZeros)
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const u32 pair = slice.entries[strip].scales;
      const float scales[] = {Codes::template number<0>(pair, is_fine),
                              Codes::template number<1>(pair, is_fine)};
#pragma unroll
      for (int i = 0; i < 4 * kColumns; ++i) {
        float &product = products[strip][i / 4][i % 4], &sum = sums[strip][i / 4][i % 4];
        sum = fmaf(product, scales[i % 4 / 2], sum);
        product = 0;
      }
    }
}

DEVICE void multiply_k_blocks(Sums &sums, const GemmParams &params, const PackedParams &known,
                              Stream &stream, Slice (&slices)[2 * kBlocksAhead], KBlocks k_blocks) {
  const bool scales_later = known.scaling == SCALING_LATER;
  Sums products = {};
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end;)
#pragma unroll
    for (int i = 0; i < 2 * kBlocksAhead; ++i) {
      if (i % 2 == 0 && k_block >= k_blocks.end)
        return;
      if (i % 2 == 0 && params.input_scales != nullptr) {
        scale_slice(slices[i], params, k_block * K_BLOCK);
        scale_slice(slices[i + 1], params, k_block * K_BLOCK + SLICE_DEPTH);
      }
      GroupEntries entries[kStrips];
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip)
        entries[strip] =
            has_one_group(known) ? slices[i | 1].entries[strip] : slices[i].entries[strip];
      multiply_slice(scales_later ? products : sums, slices[i], entries, known);
      if (scales_later && i % 2 == 1)
        add_scaled<Codes>(sums, products, slices[i], params.packed.scaling == SCALING_FINE);
      stream.fetch(slices[i], known, i % 2);
      k_block += i % 2 * params.warps;
    }
}

} // namespace

NARROW_TRAITS(Shared, Codes::kDtype, Format::kDtype, Shared::kMostTokens, LEAST_GROUP,
              METHOD_NARROW, TOKENS, Shared::kChannels, kBlocksAhead)

GEMM_ENTRY(128) {
  Shared::prefetch<true>(params);
  await_operands();
  const NarrowWarp warp(params);
  KBlocks k_blocks = own_k_blocks(params);
  k_blocks.first += warp.in_side;
  Stream stream(params, {warp.side, Shared::first_channel()}, k_blocks.first, k_blocks.end);
  Slice slices[2 * kBlocksAhead] = {};
#pragma unroll
  for (int i = 0; i < 2 * kBlocksAhead; ++i) {
#pragma unroll
    for (GroupEntries &entries : slices[i].entries)
      entries = Codes::absent();
    stream.fetch(slices[i], params.packed, i % 2);
  }
  const EpilogueTerms terms =
      EpilogueInputs(params, {warp.side, Shared::own_channel()}).terms(params);

  Sums sums = {};
  with_known_groups<Codes, true>(params.packed, [&](const PackedParams &known) {
    multiply_k_blocks(sums, params, known, stream, slices, k_blocks);
  });
  Shared::of_warp(warp.in_block).store(sums);
  Shared::deliver(params, warp, terms);
}
