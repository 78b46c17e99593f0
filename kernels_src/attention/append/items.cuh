// The items of an append call. An item is one tile of a KV head's rows, over all the keys that they
// see or, where the schedule cuts a request's tiles, over one split of them.
#pragma once

#include "attention/output.cuh"

struct Item {
  Request request;
  int kv_head;
  int first_row;
  int rows;
  Span keys;     // from its first key to the tile's last
  Span unmasked; // seen by all rows
  int steps;     // 0 when there is no work left
  int split;
  int splits;
  int first_partial; // its first row in the workspace, if there are several splits
};

DEVICE int count_units(int count, int shift) {
  return int((u32(count) + (1U << shift) - 1) >> shift);
}

DEVICE int tiles_per_head(const AttentionParams &params, const Request &request) {
  return count_units(rows_of(params, request.queries), params.append.tile_shift);
}

// Fills in the rows, the keys and the steps of a whole tile.
DEVICE Item describe_tile(const AttentionParams &params, const Request &request, int tile) {
  Item item = {request};
  item.first_row = tile << params.append.tile_shift;
  item.rows = min(rows_of(params, request.queries) - item.first_row, 1 << params.append.tile_shift);
  const int first = query_of_row(params, item.first_row);
  const int last = query_of_row(params, item.first_row + item.rows - 1);
  item.keys = visible_keys(&params, &request, first, last);
  item.keys.begin &= ~params.append.step_mask;
  item.unmasked = unmasked_keys(params, request, first, last);
  item.steps = count_units(item.keys.end - item.keys.begin, params.append.step_shift);
  return item;
}

// Items that run at the same time should share their keys in L2, so a request goes through as many
// heads at a time as fit there. Without a schedule, the items' lengths must only fall.
DEVICE u32 heads_at_once(const AttentionParams &params, const Request &request) {
  const u32 keys = u32(max(request.keys.end - request.keys.begin, 1));
  const int fitting = clamped(int(u32(params.append.cached_keys) / keys), 1, APPEND_HEADS_AT_ONCE);
  return params.append.request_items != 0 ? u32(APPEND_HEADS_AT_ONCE) : u32(fitting);
}

// Late tiles see the most keys, and come first so that the blocks end together.
DEVICE Item describe_item(const AttentionParams &params, const ScheduleEntry &entry, int own) {
  const Request request = read_request(params, entry.request);
  const u32 tiles = u32(tiles_per_head(params, request)), splits = u32(entry.splits);
  if (request.queries <= params.queries.decode_limit ||
      u32(own) >= tiles * splits * u32(params.append.kv_heads))
    return {};
  const u32 whole = splits == 1 ? u32(own) : u32(own) / splits, split = u32(own) - whole * splits;
  const u32 together = heads_at_once(params, request);
  const u32 first_head = whole / (together * tiles) * together;
  const u32 heads = min(together, u32(params.append.kv_heads) - first_head);
  const u32 rest = whole - first_head * tiles;

  Item item = describe_tile(params, request, int(tiles - 1 - rest / heads));
  item.kv_head = int(first_head + rest % heads);
  item.split = int(split);
  item.splits = entry.splits;
  item.first_partial = splits > 1 ? (entry.first_slot + own) << params.append.tile_shift : 0;
  if (splits > 1) {
    const u32 each = u32(item.steps) / splits, longer = u32(item.steps) % splits;
    const int skipped = int(split * each + min(split, longer)) << params.append.step_shift;
    item.keys.begin = min(item.keys.begin + skipped, item.keys.end);
    item.steps = int(each + (split < longer));
  }
  // Rows that see no key take one step, all masked.
  item.steps = max(item.steps, 1);
  return item;
}

// A warp's way through the schedule, once the scheduling kernel has been waited for. A call with
// few items has no such kernel. Its blocks take them in turn, forward and back, until one is
// missing.
class ScheduleReader {
public:
  DEVICE explicit ScheduleReader(const AttentionParams &params) : params_(params) {}

  DEVICE Schedule totals() const {
    if (params_.append.request_items != 0)
      return {0, params_.batch * params_.append.request_items};
    const uint4 words = ptx::load_fresh(reinterpret_cast<const uint4 *>(params_.append.schedule));
    return {int(words.x), int(words.y), int(words.z), int(words.w)};
  }

  // Lane 0 gets the number of an item that no other block has. The first gridDim.x need no ticket.
  DEVICE int take_ticket(int last) const {
    if (params_.append.request_items != 0)
      return int(2 * (u32(last) / gridDim.x + 1) * gridDim.x) - 1 - last;
    return lane_index() == 0 ? ptx::atom_add_one(&params_.append.schedule->next_item) : 0;
  }

  // `number` must not fall from one call to the next.
  DEVICE Item item(const Schedule &totals, int number) {
    if (number >= totals.items)
      return {};
    const int each = params_.append.request_items,
              request = each != 0 ? int(u32(number) / u32(each)) : 0;
    const ScheduleEntry entry = each != 0 ? ScheduleEntry{request * each, 0, request, 1}
                                          : advance(totals, number, &ScheduleEntry::first_item);
    return describe_item(params_, entry, number - entry.first_item);
  }

  DEVICE Item item_in_slot(const Schedule &totals, int slot) {
    const ScheduleEntry entry = advance(totals, slot, &ScheduleEntry::first_slot);
    return describe_item(params_, entry, slot - entry.first_slot);
  }

private:
  // To the last entry whose `start` is at most `number`.
  DEVICE ScheduleEntry advance(const Schedule &totals, int number, int ScheduleEntry::*start) {
    const auto *entries = reinterpret_cast<const ScheduleEntry *>(params_.append.schedule + 1);
    for (int passed = kWarpLanes; passed == kWarpLanes && entry_ + 1 < totals.entries;
         entry_ += passed) {
      const int own = entry_ + 1 + lane_index();
      passed = __popc(ptx::ballot(own < totals.entries && entries[own].*start <= number));
    }
    return entries[entry_];
  }

  const AttentionParams &params_;
  int entry_ = 0;
};

// In these three, spare rows stand for the last.
DEVICE int query_in_item(const AttentionParams &params, const Item &item, int row) {
  return query_of_row(params, item.first_row + min(row, item.rows - 1));
}

DEVICE int head_in_item(const AttentionParams &params, const Item &item, int row) {
  return head_of_row(params, item.kv_head, item.first_row + min(row, item.rows - 1));
}

DEVICE ResultRow locate_result(const AttentionParams &params, const Item &item, int row) {
  return result_row(params, item.request, query_in_item(params, item, row),
                    head_in_item(params, item, row));
}
