// The keys and units that compete for a query.
#pragma once

#include "common/kv/owner.cuh"
#include "common/softmax.cuh"
#include "select/params.h"

// Shows the compiler which options the indexer lacks. Their code would be cold.
DEVICE AttentionParams knowing_causal(const AttentionParams &params) {
  AttentionParams known = params;
  known.has_options = ANY_OPTIONS;
  known.queries.tree_mask = nullptr;
  known.ranges = {.table_offsets = params.ranges.table_offsets,
                  .first_keys = params.ranges.first_keys,
                  .table_size = params.ranges.table_size,
                  .lengths_from_offsets = params.ranges.lengths_from_offsets,
                  .causal = 1};
  return known;
}

struct Sight {
  i64 first_entry = 0;
  Span keys = {}, units = {};
  int open_group = -1;
  bool is_lost = false;

  Sight() = default;

  // For a whole warp.
  DEVICE Sight(const SelectParams &params, int query) {
    const AttentionParams call = knowing_causal(params.call);
    const int owner = owner_of_query(call, query);
    if (owner < 0)
      return;
    const Request request = read_request(call, owner);
    const int own = query - request.first_query;
    const Span tokens = visible_keys(&call, &request, own, own);
    const Divisor group = params.tokens_per_key;
    const int end = int(divide(tokens.end, group));
    const int begin = min(int(divide(tokens.begin + group.value - 1, group)), end);
    const int end_unit = int(divide(end + params.block.value - 1, params.block));
    is_lost = request.lost_keys != 0 || request.queries == 0 || end_unit > params.unit_room;
    if (is_lost)
      return;
    first_entry = request.first_entry;
    keys = {begin, end};
    units = {begin < end ? int(divide(begin, params.block)) : end_unit, end_unit};
    open_group = end * int(group.value) < tokens.end ? end : -1;
  }

  DEVICE bool needs_scores(const SelectParams &params) const {
    return keys.begin < keys.end && (params.wants_all_scores || has_losers(params));
  }

  // What stands in the row of scores.
  DEVICE float stored(const SelectParams &params, int unit, float score) const {
    return unit >= units.end - params.keep_last ? -minus_infinity() : score;
  }

  DEVICE bool has_losers(const SelectParams &params) const {
    return units.end - units.begin > params.winners;
  }
};
