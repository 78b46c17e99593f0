// How the producer of block.cuh loads x, and weights that are not packed.
#pragma once

#include "gemm/fp8/scales.cuh"
#include "gemm/sm90/block.cuh"

DEVICE u64 weight_policy(const GemmParams &params) {
  return params.streams_weights ? ptx::evict_first_policy() : ptx::usual_policy();
}

template <int kMultiple>
DEVICE int round_up(int count) {
  return int((u32(count) + kMultiple - 1) / kMultiple * kMultiple);
}

// The loads of a tile's x: one box if that holds all tokens, or else as many of kBoxTokens as have
// any. The other rows are left as they are, and what comes of them is dropped. A grouped GEMM
// has none.
class TokenBoxes {
public:
  DEVICE TokenBoxes(const Sm90GemmParams &params, const Tile &tile)
      : params_(params), first_(tile.token) {
    const int box = params.gemm.box_tokens, left = params.gemm.m - tile.token;
    tokens_ = left <= box ? box : min(round_up<kBoxTokens>(left), kTokens);
  }

  // That each call of load brings.
  DEVICE u32 bytes() const { return kGrouped ? 0 : u32(tokens_) * kRowBytes; }

  DEVICE void load(const char *target, int column, SharedAddress full) const {
    const SharedAddress start = ptx::shared_address(target);
    if (is_paired(params_.gemm)) {
#pragma unroll
      for (int i = 0; i < kTokens; i += 2 * kBoxTokens)
        if (const int token = i + int(blockIdx.y) * kBoxTokens; token < tokens_)
          ptx::tma_load_2d_multicast(start + token * kRowBytes, &params_.x, first_ + token, column,
                                     full);
    } else if (!kGrouped) {
#pragma unroll
      for (int token = 0; token < kTokens; token += kBoxTokens)
        if (token == 0 || (token < tokens_ && params_.gemm.box_tokens == kBoxTokens))
          ptx::tma_load_2d(start + token * kRowBytes, &params_.x, first_ + token, column, full,
                           ptx::usual_policy());
    }
  }

private:
  const Sm90GemmParams &params_;
  int first_;
  int tokens_;
};

// In a grouped GEMM, the copies of a tile's x, which all of the producer's threads share. The
// stage's other rows are left as they are, and what comes of them is dropped.
class GatheredTokens {
public:
  DEVICE explicit GatheredTokens(const GemmParams &params) : params_(params) {
    const Product &product = Product::of(params);
#pragma unroll
    for (int i = 0; i < kRounds; ++i)
      rows_[i] = u32(product.first + min(i * kRoundTokens + own_token(), params.m - 1));
    if (!product.group->gathers)
      return;
      // As row_of_x, but with all loads in flight at once.
#pragma unroll
    for (u32 &row : rows_)
      row = u32(product.group->slots[row]);
#pragma unroll
    for (u32 &row : rows_)
      row = divide(row, product.group->top_k);
  }

  template <class Ring>
  DEVICE void copy(const Ring &ring, int k_block) const {
    // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): a constant.
    constexpr int kPanels = sizeof(ring.tiles().x) / (kTokens * kRowBytes);
    constexpr int kXBytes = kDense ? DENSE : kPanels;
    const int chunk = lane_index() % 8, byte = k_block * kPanels * kRowBytes + 16 * chunk;
    const int left = kXBytes * params_.k - byte;
    const SharedAddress target = ptx::shared_address(ring.tiles().x) + own_token() * kRowBytes +
                                 (chunk ^ own_token() % 8) * 16;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      // A branch costs as much as several copies.
      if ((i == 1 || i == 4) && i * kRoundTokens >= params_.m)
        break;
      const u64 source = u64(params_.x.data + byte) + rows_[i] * u64(params_.x.stride);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        ptx::cp_async(target + (panel * kTokens + i * kRoundTokens) * kRowBytes,
                      source + u64(panel) * kRowBytes,
                      own_token() < params_.m - i * kRoundTokens && panel * kRowBytes < left);
    }
    ptx::cp_async_mbarrier_arrive(ring.full());
  }

private:
  static constexpr int kRoundTokens = kWarpgroupThreads / 8, kRounds = kTokens / kRoundTokens;

  static DEVICE int own_token() {
    return int(threadIdx.x % kWarpgroupThreads / 8);
  }

  const GemmParams &params_;
  u32 rows_[kRounds];
};

// Boxes beyond the last channel are left as they are, and what comes of them is dropped.
class WeightBoxes {
public:
  DEVICE WeightBoxes(const Sm90GemmParams &all, const GemmParams &params, const Tile &tile)
      : all_(all), params_(params), first_(tile.channel),
        second_(channel_of(params, tile, kChannels / 2)) {}

  // That each call of load brings.
  DEVICE u32 bytes() const {
    const int halves = HAS_TWO_BOXES(kChannels, params_.is_gated) && !has_second() ? 1 : 2;
    return first_ < params_.n ? u32(halves) * kHalfBytes : 0;
  }

  DEVICE void load(const char *target, int column, SharedAddress full) const {
    if (first_ < params_.n)
      load_box(ptx::shared_address(target), all_.w, first_, column, full);
    if (HAS_TWO_BOXES(kChannels, params_.is_gated) && has_second())
      load_box(ptx::shared_address(target) + kHalfBytes, params_.is_gated ? all_.ups : all_.w,
               second_.index, column, full);
  }

  // Those of e4m3, with cp.async; see KBlockScales.
  DEVICE void copy_scales(const float (&target)[2], int k_block) const {
    const auto copy = [&](const float &scale, Channel channel) {
      ptx::cp_async_word(ptx::shared_address(&scale),
                         u64(locate_weight_scale(params_, channel, k_block)),
                         params_.w_scales.data != nullptr && channel.index < params_.n);
    };
    copy(target[0], {0, first_});
    if (FP8_BLOCK % kChannels != 0)
      copy(target[1], {0, (first_ | (FP8_BLOCK - 1)) + 1});
    else if (params_.is_gated)
      copy(target[1], {1, first_});
  }

  // The first of a tile's channels that has the second of those scales.
  static DEVICE int edge(const GemmParams &params, const Tile &tile) {
    return FP8_BLOCK % kChannels != 0 ? FP8_BLOCK - tile.channel % FP8_BLOCK
                                      : kChannels >> params.is_gated;
  }

private:
  static constexpr u32 kHalfBytes = kChannels / 2 * kRowBytes;

  DEVICE bool has_second() const { return second_.index < params_.n; }

  DEVICE void load_box(SharedAddress target, const TensorMap &map, int row, int column,
                       SharedAddress full) const {
    if (kGrouped)
      ptx::tma_load_3d(target, &map, Product::of(params_).expert, row, column, full,
                       weight_policy(params_));
    else
      ptx::tma_load_2d(target, &map, row, column, full, weight_policy(params_));
  }

  const Sm90GemmParams &all_;
  const GemmParams &params_;
  int first_;
  Channel second_;
};
