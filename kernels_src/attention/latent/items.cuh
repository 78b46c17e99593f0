// The work of a latent kernel's block. The batch is cut into shares as for decode, and each split
// becomes an item as in append, over the block's rows.
#pragma once

#include "attention/append/items.cuh"
#include "attention/decode/schedule.cuh"
#include "attention/sparse/params.h"

constexpr int kKeyChannels = LATENT_HEAD_DIM, kValueChannels = LATENT_HEAD_DIM_V;
constexpr int kStepTokens = LATENT_STEP_TOKENS;

// The requests are then lists (sparse/params.h), many of which name the same keys.
DEVICE bool has_lists(const AttentionParams &params) {
  return params.page_count == LISTS_PAGE_COUNT;
}

DEVICE RowGroup find_lap_rows(const AttentionParams &params, const Request &request,
                              int rows_per_block) {
  const int rows = params.has_options ? min(rows_of(params, request.queries) - request.first_row,
                                            params.group_rows)
                                      : params.group_rows;
  return block_of_rows(rows, rows_per_block);
}

DEVICE Item item_of_rows(const Request &request, const RowGroup &rows) {
  return {request, rows.kv_head, request.first_row + rows.first, rows.count};
}

// Hands out the splits of a share, but for those of requests that have none of the block's rows.
class ItemWalker {
public:
  DEVICE ItemWalker(const AttentionParams &params, const Share &share) : splits_(params, share) {}

  // One without steps marks the end.
  DEVICE Item next(const AttentionParams &params) {
    while (!splits_.done()) {
      const Split split = splits_.next(params);
      const Request &request = split.request;
      const RowGroup rows = find_lap_rows(params, request, params.rows_per_block);
      if (rows.count <= 0)
        continue;
      Item item = item_of_rows(request, rows);
      item.keys = {request.keys.begin + split.first_step * kStepTokens, request.keys.end};
      item.unmasked = params.has_options
                          ? unmasked_keys(params, request, query_in_item(params, item, 0),
                                          query_in_item(params, item, rows.count))
                          : request.keys;
      item.steps = split.steps;
      item.splits = split.steps == split.request_steps ? 1 : 2;
      item.first_partial = first_row_in(params, slot_of(params, split), rows);
      return item;
    }
    return {};
  }

private:
  SplitWalker splits_;
};
