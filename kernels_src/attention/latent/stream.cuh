// Tells each thread which row to copy for each tile of a share, across items, ahead of the
// arithmetic.
//
// A few adjacent lanes share a row of every tile. They look up the rows of a whole step together,
// one tile's each, and a step early. With kWithQueries, each item starts with a step of its
// queries.
#pragma once

#include "attention/latent/items.cuh"

enum class TileKind : u32 { kNone, kQueries, kKeys };

struct RowSource {
  TileKind kind; // the same for the whole tile
  u64 address;   // 0 past the last row; of queries, what find_query takes
};

// Queries may lie in two tensors, so a stream names them by token and head.
DEVICE u64 name_query(TokenPlace place) {
  return place.page != ~0U ? u64(place.page + 1) << 32 | place.token : 0;
}

DEVICE u64 find_query(const RowParams &rows, u64 name) {
  return u64(row_address(rows, int(name >> 32) - 1, int(u32(name))));
}

template <int kThreads, int kTileTokens, bool kWithQueries>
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

  // For that many tiles.
  template <int kCount>
  DEVICE void next(RowSource (&rows)[kCount]) {
    static_assert(kStepTiles % kCount == 0);
    if (tile_ == 0) {
      step_ = {ahead_kind_, address_ahead()};
      look_up_step();
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      rows[i] = {step_.kind, from_lane(step_.address, (lane_index() & -kLanesPerRow) + tile_ + i)};
    tile_ = (tile_ + kCount) & (kStepTiles - 1);
  }

private:
  DEVICE void look_up_step() {
    ahead_kind_ = TileKind::kKeys;
    token_ += kStepTokens;
    if (--steps_left_ <= 0) {
      const Item item = items_.next(params_);
      const int row = lane_in_row() % kStepTiles * kTileTokens + own_row();
      steps_left_ = item.steps;
      token_ = item.keys.begin + row;
      end_ = item.keys.end;
      first_entry_ = item.request.first_entry;
      if (item.steps == 0) {
        ahead_kind_ = TileKind::kNone;
      } else if (kWithQueries) {
        const ResultRow query = locate_result(params_, item, row);
        ahead_kind_ = TileKind::kQueries;
        ahead_ = {row < item.rows ? u32(query.token) : ~0U, u32(query.head)};
        ++steps_left_;
        token_ -= kStepTokens;
        return;
      }
    }
    ahead_ = look_up_token(params_, params_.k.page_table, first_entry_, token_, token_ < end_);
  }

  DEVICE u64 address_ahead() const {
    if (kWithQueries && ahead_kind_ == TileKind::kQueries)
      return name_query(ahead_);
    const bool in_pool = ahead_.page < params_.page_count;
    const u64 address = in_pool ? u64(params_.k.data) + ahead_.offset(params_.k, 0) : 0;
    // A key on a page outside the pool must not pass for zeros.
    const bool is_lost = !in_pool & (token_ < end_);
    return is_lost ? ptx::address_of_nans<2 * kKeyChannels>() : address;
  }

  const AttentionParams &params_;
  ItemWalker items_;
  RowSource step_ = {};
  int tile_ = 0; // the next of that step

  // The step after it.
  TileKind ahead_kind_;
  TokenPlace ahead_; // for a query, its token and head
  int steps_left_ = 0;
  int token_ = 0;
  int end_ = 0;
  i64 first_entry_ = 0;
};
