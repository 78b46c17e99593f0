// Where the rows of a tile of Q, K or V come from.
#pragma once

#include "attention/append/items.cuh"
#include "common/panels.cuh"

template <class Tile>
DEVICE void copy_queries(const AttentionParams &params, const Item &item, SharedAddress tile,
                         int warp) {
  constexpr int kTailPanel = LATENT_HEAD_DIM_V / kPanelChannels;
  const int row = Tile::source_row(warp);
  const int token = item.request.first_query + query_in_item(params, item, row);
  const int head = head_of_row(params, item.kv_head, item.first_row + row);
  const auto source = [&](const RowParams &rows) {
    return row < item.rows ? u64(row_address(rows, token, head)) : 0;
  };
  if constexpr (Tile::kPanels > kTailPanel) {
    Tile::template copy<0, kTailPanel>(tile, warp, source(params.q), params.head_dim);
    Tile::template copy<kTailPanel>(tile, warp, source(params.q_tail), params.head_dim);
  } else {
    Tile::copy(tile, warp, source(params.q), params.head_dim);
  }
}

// Follows one lane's token of K or V from step to step, with its page id read a step early.
template <int kStepTokens>
class TokenCursor {
public:
  DEVICE TokenCursor(const AttentionParams &params, const CacheParams &cache, Item &item, int row)
      : params_(params), cache_(cache), item_(item), token_(item.keys.begin + row - kStepTokens) {
    advance();
  }

  DEVICE void advance() {
    token_ += kStepTokens;
    place_ =
        look_up_token(params_, cache_.page_table, item_.request.first_entry, token_, is_wanted());
  }

  // Both are 0 outside the visible keys, and for a page outside the pool. Such a page spoils the
  // item, in shared memory: whatever publishes the row's tile publishes that too.
  DEVICE u64 row() const {
    if (place_.page < params_.page_count)
      return address(cache_.data, cache_);
    if (is_wanted()) {
      item_.request.lost_keys = 1;
      ptx::fence_block();
    }
    return 0;
  }
  DEVICE u64 scale(const FineScaleParams &scales) const {
    return address(scales.of_tokens, scales);
  }

private:
  // An aligned step may start before the keys that the request sees.
  DEVICE bool is_wanted() const {
    return token_ < item_.keys.end && token_ >= item_.request.keys.begin;
  }

  template <class Strides>
  DEVICE u64 address(const char *data, const Strides &strides) const {
    return place_.page < params_.page_count ? u64(data) + place_.offset(strides, item_.kv_head) : 0;
  }

  const AttentionParams &params_;
  const CacheParams &cache_;
  Item &item_;
  int token_;
  TokenPlace place_;
};
