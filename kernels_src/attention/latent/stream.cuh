// Tells each thread which row to copy for each tile of a share, across items, ahead of the
// arithmetic.
//
// A few adjacent lanes share a row of every tile. They look up the rows of a whole step together,
// one tile's each, and a step early.
#pragma once

#include "attention/latent/items.cuh"

// 0 for a token that is not wanted. A key on a page outside the pool must not pass for zeros.
DEVICE u64 address_of_key(const AttentionParams &params, TokenPlace place, bool is_wanted) {
  const bool in_pool = place.page < params.page_count;
  const u64 address = in_pool ? u64(params.k.data) + place.offset(params.k, 0) : 0;
  const bool is_lost = !in_pool & is_wanted;
  return is_lost ? ptx::address_of_nans<2 * kKeyChannels>() : address;
}

struct RowSource {
  bool has_tile; // false after the share's last
  u64 address;   // 0 past the last row
};

template <int kThreads, int kTileTokens>
class RowStream {
public:
  static constexpr int kLanesPerRow = kThreads / kTileTokens;
  static constexpr int kStepTiles = kStepTokens / kTileTokens;
  static_assert(kStepTiles <= kLanesPerRow);

  static DEVICE int own_row() { return int(threadIdx.x % kThreads / kLanesPerRow); }
  static DEVICE int lane_in_row() { return int(threadIdx.x % kLanesPerRow); }

  DEVICE RowStream(const AttentionParams &params, const Share &share)
      : params_(params), items_(params, share) {
    look_up_step();
  }

  DEVICE RowSource next() {
    if (tile_ == 0) {
      step_ = {steps_left_ > 0, address_of_key(params_, ahead_, token_ < end_)};
      look_up_step();
    }
    const u64 address = from_lane(step_.address, (lane_index() & -kLanesPerRow) + tile_);
    tile_ = (tile_ + 1) & (kStepTiles - 1);
    return {step_.has_tile, address};
  }

private:
  DEVICE void look_up_step() {
    token_ += kStepTokens;
    if (--steps_left_ <= 0) {
      const Item item = items_.next(params_);
      steps_left_ = item.steps;
      token_ = item.keys.begin + lane_in_row() % kStepTiles * kTileTokens + own_row();
      end_ = item.keys.end;
      first_entry_ = item.request.first_entry;
    }
    ahead_ = look_up_token(params_, params_.k.page_table, first_entry_, token_, token_ < end_);
  }

  const AttentionParams &params_;
  ItemWalker items_;
  RowSource step_ = {};
  int tile_ = 0; // the next of that step

  // The step after it.
  TokenPlace ahead_;
  int steps_left_ = 0;
  int token_ = 0;
  int end_ = 0;
  i64 first_entry_ = 0;
};
