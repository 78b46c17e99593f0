// Where one new token goes in the cache, and by which angles it turns.
#pragma once

#include "cache_write/params.h"
#include "common/kv/request.cuh"
#include "common/kv/scales.cuh"

struct Token {
  bool exists; // false for a row of the input that no request owns
  i64 position;
  TokenPlace in_keys;
  TokenPlace in_values;
};

// The last request whose queries start at or before `row`, by a 32-way search.
DEVICE int find_request(const AttentionParams &layer, int row) {
  if (layer.queries.offsets == nullptr)
    return int(u32(row) / u32(layer.queries.max_len));
  int first = 0;
  for (int candidates = layer.batch; candidates > 1;) {
    const int per_lane = int((u32(candidates) + kWarpLanes - 1) / kWarpLanes);
    const int own = lane_index() * per_lane;
    const bool started =
        own < candidates && ptx::load_constant(layer.queries.offsets + first + own) <= row;
    const int skipped = max(__popc(ptx::ballot(started)) - 1, 0) * per_lane;
    first += skipped;
    candidates = min(per_lane, candidates - skipped);
  }
  return first;
}

DEVICE Token locate_token(const WriteParams &params, int row) {
  const AttentionParams &layer = params.layer;
  Token token = {true};
  if (params.slots != nullptr) {
    const u64 slot =
        row < params.slot_count ? u64(ptx::load_constant(params.slots + row)) : ~u64(0);
    const u64 page = slot / layer.page_size.value;
    token.in_keys = {page < layer.page_count ? u32(page) : ~0U,
                     u32(slot - page * layer.page_size.value)};
    token.in_values = token.in_keys;
  } else {
    const Request request = read_request(layer, find_request(layer, row));
    const int query = row - request.first_query;
    token.exists = query >= 0 && query < request.queries;
    token.position = i64(request.position) + request.lost_keys + query;
    const bool stored = token.exists && token.position >= 0 && token.position < request.length;
    const int key = stored ? int(token.position) : 0;
    token.in_keys = look_up_token(layer, layer.k.page_table, request.first_entry, key, stored);
    token.in_values = look_up_token(layer, layer.v.page_table, request.first_entry, key, stored);
  }
  if (params.rope.positions != nullptr)
    token.position = ptx::load_constant(params.rope.positions + row);
  // Padding often has a position of -1, which no table of angles has.
  if (params.rope.cosines != nullptr && token.position < 0 &&
      token.in_keys.page >= layer.page_count)
    token.position = 0;
  return token;
}

// The cosine and the sine for one pair of channels. At position 10^6 an angle in fp32 would be off
// by 0.03, so the whole turns are taken off in fp64.
DEVICE float2 find_angle(const RopeParams &rope, i64 position, int pair) {
  if (rope.cosines != nullptr) {
    if (u64(position) >= u64(rope.table_rows))
      return {not_a_number(), not_a_number()};
    const i64 at = position * rope.table_stride + pair;
    return {load_float(rope.cosines, rope.table_dtype, at),
            load_float(rope.sines, rope.table_dtype, at)};
  }
  const double turns = double(position) * rope.first_turns * exp2(rope.log2_step * pair);
  const float angle = float(turns - rint(turns)) * 6.28318531f;
  return {ptx::cosine(angle), ptx::sine(angle)};
}
