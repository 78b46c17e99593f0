// The decode kernel's pass over pages that several requests share (sharing.cuh).
//
// The warps fetch a step's tiles as always. But here each has other rows, and multiplies them with
// the tiles of all. So one block barrier a step, after each thread's wait for its copies, publishes
// a stage and frees the one before. A last one publishes the warps' findings, and frees the rings.
//
// A split is read from the pages of one member, and counts for those whose tables turn out to be
// the same there. If any are left, it is done again for them.
#pragma once

#include "attention/decode/sharing.cuh"
#include "attention/decode/tile.cuh"

namespace {

// Some of a tile's steps. The block's rows of the workspace start at `first_row`.
struct PrefixSplit {
  int window;
  u32 members;
  int first_step;
  int steps;
  int first_row;
};

// For TileStream. Other tiles of the same group read these pages too.
class OneSplit {
public:
  static constexpr bool kReadsOnce = false;

  DEVICE OneSplit(const PrefixSplit &own, i64 first_entry) {
    split_.request.first_entry = first_entry;
    split_.request.keys.end = (own.first_step + own.steps) * kStepTokens;
    split_.first_step = own.first_step;
    split_.steps = own.steps;
  }

  DEVICE bool done() const { return is_done_; }

  DEVICE Split next(const AttentionParams &) {
    is_done_ = true;
    return split_;
  }

private:
  Split split_ = {};
  bool is_done_ = false;
};

// Of the warp's share of `others`, those whose entries differ from the ones at `first_entry`.
DEVICE u32 find_strangers(const AttentionParams &params, const PrefixSplit &split,
                          const Candidate &own, i64 first_entry, u32 others, int warp) {
  const int first = int(divide(u32(split.first_step * kStepTokens), params.page_size));
  const int last =
      int(divide(u32((split.first_step + split.steps) * kStepTokens - 1), params.page_size));
  u32 strangers = 0;
#pragma unroll 1
  for (others &= ptx::ballot(rank_among(others) % kWarps == warp); others != 0;
       others &= others - 1) {
    const int lane = first_lane_of(others);
    const i64 theirs = i64(from_lane(u64(own.request().first_entry), lane));
    int difference = 0;
#pragma unroll 1
    for (const int *table = params.k.page_table;; table = params.v.page_table) {
#pragma unroll 1
      for (int base = first + lane_index(); base <= last; base += 4 * kWarpLanes)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int *entry = table + min(base + i * kWarpLanes, last);
          difference |=
              ptx::load_constant(entry + theirs) ^ ptx::load_constant(entry + first_entry);
        }
      if (table == params.v.page_table)
        break;
    }
    strangers |= u32(ptx::ballot(difference != 0) != 0) << lane;
  }
  return strangers;
}

// Lane r works out whose row r of the warp is. Spare rows repeat the last.
struct PrefixRow {
  int member; // its lane
  int head;
  bool exists;

  DEVICE PrefixRow(const AttentionParams &params, u32 members, int first_row) {
    const int rows = rows_of(params, __popc(members)),
              row = min(first_row + lane_index(), rows - 1);
    exists = first_row + lane_index() < rows;
    head = head_of_row(params, int(blockIdx.y), row);
#pragma unroll 1
    for (int before = query_of_row(params, row); before > 0; --before)
      members &= members - 1;
    member = first_lane_of(members);
  }
};

// `kept` has a bit for each of the warp's rows.
DEVICE void store_prefix_rows(const AttentionParams &params,
                              const Accumulator<kPrefixColumns> &sums, int first_row, u32 kept) {
  const float scale =
      Cache::upcast_unit() * (kQuantised ? head_scale(params.v_scales, int(blockIdx.y)) : 1);
  const int lane_channel = 16 / Cache::kBits * quad_index();
#pragma unroll
  for (int i = 0; i < 2 * kPrefixColumns; ++i) {
    const int column = i / 2, side = i % 2, row = column * kColumnRows + 2 * lane_in_quad() + side;
    const float sum = sums.softmax[column].total(side, has_token_scales(params, params.v_fine));
    const int channels = (kept >> row & 1) != 0 ? params.head_dim_v - lane_channel : 0;
    const PartialCell cell(params, first_row + row, lane_channel);
    if (channels > 0 && lane_channel == 0)
      cell.store_stats(sums.softmax[column].base[side], sum);
#pragma unroll
    for (int value = 0; value < 2 * kFragments; ++value)
      if (const int channel = value_channel<Cache::kBits>(value / 2, value % 2); channel < channels)
        cell.store_value(channel, sums.values[column][value / 2][value % 2 * 2 + side] * scale);
  }
}

// For the first of the `pending` members, and all with the same pages. Returns the others.
DEVICE u32 attend_prefix(const AttentionParams &params, const PrefixSplit &split, u32 pending,
                         Carries &carries, int warp) {
  auto &shared = *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
  const int kv_head = int(blockIdx.y), first_row = warp * kPrefixColumns * kColumnRows;
  const Candidate own(params, split.window);
  const i64 first_entry = i64(from_lane(u64(own.request().first_entry), first_lane_of(pending)));
  TileStream<Cache, kHeadDim, kStages, kStepTokens, OneSplit> stream(
      params, shared.rings[warp], {split, first_entry}, kv_head, warp);

  const PrefixRow row(params, split.members, first_row);
  const u64 query =
      u64(row_address(params.q, from_lane(own.request().first_query, row.member), row.head));
  Queries<kPrefixColumns> queries;
#pragma unroll
  for (int column = 0; column < kPrefixColumns; ++column)
    queries.rows[column].load(
        reinterpret_cast<const char *>(from_lane(query, column * kColumnRows + quad_index())),
        params.head_dim);
  int free_stage = 0;
#pragma unroll 1
  for (; free_stage < kStages - 1; ++free_stage) {
    stream.fetch(free_stage);
    ptx::sync_warp();
  }
  const u32 own_strangers =
      find_strangers(params, split, own, first_entry, pending & (pending - 1), warp);
  const float key_scale = kQuantised ? head_scale(params.k_scales, kv_head) : 1.0f;
  prepare_queries<false>(queries, shared, params,
                         params.score_scale * key_scale * Cache::upcast_unit());

  const int tiles = first_row < rows_of(params, __popc(split.members)) ? kWarps : 0;
  Accumulator<kPrefixColumns> sums;
  take_steps<kStepTokens>(sums, carries, u32(split.steps), [&] {
    ptx::cp_async_wait<kStages - 2>();
    ptx::sync_block();
    stream.fetch(free_stage);
    free_stage = free_stage + 1 == kStages ? 0 : free_stage + 1;
#pragma unroll 1
    for (int owner = 0; owner < tiles; ++owner) {
      const SharedAddress tile = ptx::shared_address(shared.rings[owner].tiles[free_stage]);
      const float *scales = shared.rings[owner].scales[free_stage];
      float scores[kPrefixColumns][4];
      score_tile<false>(scores, tile, queries, shared);
      scale_and_cap(scores, params, read_scales(has_token_scales(params, params.k_fine), scales));
      accumulate_tile(sums, tile, shared.offsets[0], scores,
                      read_scales(has_token_scales(params, params.v_fine), scales + kTileTokens));
    }
  });

  ptx::cp_async_wait<0>();
  const bool is_lost = stream.take_loss();
  if (lane_index() == 0)
    shared.findings[warp] = {own_strangers, u32(is_lost)};
  ptx::sync_block();
  u32 strangers = 0;
#pragma unroll
  for (const uint2 finding : shared.findings) {
    strangers |= finding.x;
    spoil(sums, finding.y != 0);
  }
  store_prefix_rows(params, sums, split.first_row + first_row,
                    ptx::ballot(row.exists && ((pending & ~strangers) >> row.member & 1) != 0));
  return strangers;
}

DEVICE void attend_tiles(const AttentionParams &params, int worker_steps, Carries &carries) {
  const int warp = find_warp_index(), begin = worker_index() * worker_steps,
            end = begin + worker_steps;
  TileScan scan;
#pragma unroll 1
  for (int window = 0; window < params.sharers && scan.steps_so_far() < end; window += kWarpLanes) {
    const TilePlace place = scan.next(params, window);
    const int first_step = max(begin - place.first_step, 0);
    const int steps = min(end - place.first_step, place.prefix.steps) - first_step;
#pragma unroll 1
    for (u32 leaders = ptx::ballot(place.prefix.leads_tile() && steps > 0); leaders != 0;
         leaders &= leaders - 1) {
      const int lane = first_lane_of(leaders);
      const PrefixSplit split = {
          window, ptx::shuffle(place.prefix.members, lane), from_lane(first_step, lane),
          from_lane(steps, lane),
          prefix_row(params, worker_index(), from_lane(place.first_member, lane))};
#pragma unroll 1
      for (u32 pending = split.members; pending != 0;)
        pending = attend_prefix(params, split, pending, carries, warp);
    }
  }
}

// After may_share_pages. Returns whether the batch has prefixes, which are then no longer their
// requests' own keys.
DEVICE bool attend_prefixes(const AttentionParams &params, Carries &carries) {
  AttentionParams known = knowing_options(params, true);
  known.k_fine.of_channels = nullptr;
  const int worker_steps = plan_prefixes(known, kWarps);
  if (worker_steps != 0)
    attend_tiles(known, worker_steps, carries);
  return worker_steps != 0;
}

} // namespace
