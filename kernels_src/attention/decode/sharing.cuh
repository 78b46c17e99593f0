// Finds the requests of a batch whose page tables start alike, as under prefix caching or parallel
// sampling. The decode kernel reads such a prefix once for a whole tile of them (prefixes.cuh).
//
// Requests are compared within windows of 32, with a lane for each. Only a few entries are probed,
// so the outcome is a guess; the pages are compared in full when they are read. The tiles' steps,
// laid end to end, are cut into equal parts for the workers, which are the blocks of one KV head.
// Each member's remaining keys, its suffix, are then shared out as usual (schedule.cuh). All splits
// of a member go to the workspace.
//
// Every block of the decode kernel and of its combining kernel works this out for itself. They all
// store the same list of prefixes, and read it only after a barrier of their own.
#pragma once

#include "attention/decode/schedule.cuh"

// As long as so many steps, in each share, the extra passes take.
constexpr float kSharingOverhead = 16;

// A lane's request, as far as sharing needs it. Its length is 0 unless it has exactly one query.
class Candidate {
public:
  DEVICE Candidate(const AttentionParams &params, int window) : params_(params) {
    const int index = min(window + lane_index(), params.sharers - 1);
    const int stated = stored_length(&params, index);
    const Span queries = locate_queries(&params, index);
    request_.first_entry = u32(index) * params.page_table_stride;
    request_.first_query = queries.begin;
    fit_length(&request_, stated, params.kv_room);
    if (params.has_options)
      locate_entries(&params, index, stated, &request_);
    if (queries.end - queries.begin != 1 || index != window + lane_index())
      request_.length = 0;
  }

  DEVICE const Request &request() const { return request_; }

  DEVICE bool has(int tokens) const { return tokens <= request_.length; }

  // The page on which so many tokens end. It means nothing unless the request has them.
  DEVICE u32 last_page(int tokens) const { return read_page(tokens, has(tokens)); }

  // That of the shortest prefix. A row of the table has room for it, so the load need not wait for
  // the length.
  DEVICE u32 first_probe() const {
    const bool has_rows = !params_.has_options || params_.ranges.table_offsets == nullptr;
    return read_page(SHORTEST_PREFIX, has_rows || has(SHORTEST_PREFIX));
  }

private:
  DEVICE u32 read_page(int tokens, bool exists) const {
    const u32 entry = divide(u32(tokens - 1), params_.page_size);
    return exists ? u32(ptx::load_constant(params_.k.page_table + request_.first_entry + entry))
                  : 0;
  }

  const AttentionParams &params_;
  Request request_ = {};
};

// The lanes that take part with the same key as this one; none unless it takes part itself.
DEVICE u32 peers_of(u32 key, bool takes_part) {
  const u32 lanes = ptx::ballot(takes_part) & ptx::match_any(takes_part ? key : 0);
  return takes_part ? lanes : 0;
}

// What a tile of these members saves in each step, in halves of a step.
DEVICE int saving_of(const AttentionParams &params, u32 members) {
  return 2 * min(__popc(members), params.sharing.tile_members) - params.prefix_cost;
}

// All that a batch without shared pages pays for. Its loads of the lengths serve find_share too.
DEVICE bool may_share_pages(const AttentionParams &params, int warps) {
  bool found = false;
#pragma unroll 1
  for (int window = find_warp_index() * kWarpLanes; window < params.sharers;
       window += warps * kWarpLanes) {
    const Candidate own(params, window);
    found |= 2 * __popc(peers_of(own.first_probe(), own.has(SHORTEST_PREFIX))) > params.prefix_cost;
  }
  // The vote shows the compiler that the lanes stay together.
  return ptx::ballot(!ptx::sync_block_or(found)) == 0;
}

constexpr int kProbes = 7; // that a lane has in flight

// A lane's guess. Requests that share a short prefix with many may share a long one with few.
struct Group {
  int tokens;
  u32 members;
};

// Each request takes the power of two at which it would save most, and joins those that take the
// same.
DEVICE Group choose_group(const AttentionParams &params, const Candidate &own) {
  int tokens = 0;
  u32 page = 0, last_peers = ~0U;
  float most = 0;
#pragma unroll 1
  for (int first = SHORTEST_PREFIX;
       first <= SHORTEST_PREFIX << kProbes && ptx::ballot(saving_of(params, last_peers) > 0) != 0;
       first <<= kProbes) {
    u32 pages[kProbes];
#pragma unroll
    for (int i = 0; i < kProbes; ++i)
      pages[i] = own.last_page(first << i);
#pragma unroll
    for (int i = 0; i < kProbes; ++i) {
      last_peers = peers_of(pages[i], own.has(first << i));
      const float tile = float(clamped(__popc(last_peers), 1, params.sharing.tile_members));
      const float saving =
          float(first << i) * float(saving_of(params, last_peers)) * ptx::reciprocal(tile);
      if (saving > most) {
        most = saving;
        tokens = first << i;
        page = pages[i];
      }
    }
  }
  return {tokens, peers_of(page, tokens != 0) & ptx::match_any(u32(tokens))};
}

// Lengthens the prefix, by less than its own length, as far as all members agree.
DEVICE void extend(Group &group, const AttentionParams &params, const Candidate &own) {
  const int step = 1 << params.step_shift, leader = first_lane_of(group.members);
#pragma unroll 1
  for (int range = group.tokens; ptx::ballot(range > step) != 0;) {
    const int stride = max(range / (kProbes + 1), step), known = group.tokens;
    u32 pages[kProbes];
#pragma unroll
    for (int i = 0; i < kProbes; ++i)
      pages[i] = own.last_page(known + (i + 1) * stride);
#pragma unroll
    for (int i = 0; i < kProbes; ++i) {
      const int tokens = known + (i + 1) * stride;
      const bool is_same = ptx::shuffle(pages[i], leader) == pages[i];
      const bool agree = (~ptx::ballot(is_same && own.has(tokens)) & group.members) == 0;
      if (agree && group.tokens == tokens - stride && tokens < known + range)
        group.tokens = tokens;
    }
    range = min(range, stride);
  }
}

DEVICE void list_prefixes(const AttentionParams &params, int window) {
  const Candidate own(params, window);
  Group group = choose_group(params, own);
  extend(group, params, own);
  const u32 tile = u32(rank_among(group.members)) / u32(params.sharing.tile_members);
  const u32 members = group.members & ptx::match_any(tile);
  if (window + lane_index() < params.sharers)
    params.sharing.prefixes[window + lane_index()] =
        saving_of(params, members) > 0 ? SharedPrefix{group.tokens >> params.step_shift, members}
                                       : SharedPrefix{};
}

// A lane's entry of that list.
struct Membership : SharedPrefix {
  DEVICE Membership(const AttentionParams &params, int window) : SharedPrefix{} {
    if (window + lane_index() < params.sharers) {
      const SharedPrefix &own = params.sharing.prefixes[window + lane_index()];
      steps = int(ptx::load_now(&own.steps));
      members = ptx::load_now(reinterpret_cast<const int *>(&own.members));
    }
  }

  DEVICE bool leads_tile() const { return first_lane_of(members) == lane_index(); }
};

DEVICE int worker_index() {
  return int(blockIdx.z * gridDim.x + blockIdx.x);
}

DEVICE int worker_count() {
  return int(gridDim.z * gridDim.x);
}

// By all the block's `warps`, after may_share_pages. Returns each worker's steps over prefixes, or
// 0 if sharing would not pay.
DEVICE int plan_prefixes(const AttentionParams &params, int warps) {
#pragma unroll 1
  for (int window = find_warp_index() * kWarpLanes; window < params.sharers;
       window += warps * kWarpLanes)
    list_prefixes(params, window);
  ptx::sync_block();
  int steps = 0;
  float saving = 0; // exact, as far as it is near the overhead
#pragma unroll 1
  for (int window = 0; window < params.sharers; window += kWarpLanes)
    if (const Membership own(params, window); own.leads_tile()) {
      steps += own.steps;
      saving += float(own.steps) * float(saving_of(params, own.members));
    }
  const u32 total = u32(from_lane(running_sum(steps), kWarpLanes - 1));
  const bool pays = sum_over_lanes(saving, 1, kWarpLanes) > 2 * kSharingOverhead * float(gridDim.z);
  return ptx::ballot(pays) != 0 ? int((total - 1) / u32(worker_count()) + 1) : 0;
}

// Where the tile of a lane's request stands among all tiles.
struct TilePlace {
  Membership prefix;
  int first_step;
  int first_member;
};

// Goes through the windows in order.
class TileScan {
public:
  DEVICE int steps_so_far() const { return steps_; }

  DEVICE TilePlace next(const AttentionParams &params, int window) {
    const Membership own(params, window);
    const auto before_tile = [&](int &total, int of_tile) {
      const int counted = own.leads_tile() ? of_tile : 0, through = total + running_sum(counted);
      total = from_lane(through, kWarpLanes - 1);
      return from_lane(through - counted, first_lane_of(own.members));
    };
    return {own, before_tile(steps_, own.steps), before_tile(members_, __popc(own.members))};
  }

private:
  int steps_ = 0;
  int members_ = 0;
};

// A KV head's rows of the workspace start with those of each request's suffix, where that is whole.
DEVICE int suffix_row(const AttentionParams &params, int request) {
  return params.sharing.first_row + int(blockIdx.y) * params.sharing.head_rows +
         rows_of(params, request);
}

// Then come the prefixes' splits. Either the worker or the tile moves on from one to the next, so
// no two overlap.
DEVICE int prefix_row(const AttentionParams &params, int worker, int member) {
  return suffix_row(params, params.sharers + member) + worker * params.sharing.tile_rows;
}

DEVICE bool has_prefix(const AttentionParams &params, const Request &request) {
  return params.sharing.is_in_use && request.keys.begin != 0;
}

// Suffixes are short and often alike, so that switch_steps would only cut more of them in two.
DEVICE AttentionParams knowing_prefixes(const AttentionParams &params, bool are_in_use) {
  AttentionParams known = params;
  known.sharing.is_in_use = int(are_in_use);
  known.switch_steps = are_in_use ? 0 : params.switch_steps;
  return known;
}
