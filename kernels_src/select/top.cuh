// The exact best units of a row of scores, by a whole block.
//
// A unit's rank is its score's key and then its position, inverted, so no two are equal. Histograms
// of 12 bits narrow down the last winner's rank: over the row until few contenders are left, and
// then over a copy of those in shared memory. Each warp has a stretch of the row, and at the end
// writes its winners in order, after those of the warps before it. Block barriers separate all
// steps.
#pragma once

#include "common/kv/owner.cuh"
#include "common/order.cuh"
#include "ptx/tickets.cuh"
#include "select/params.h"

// What a query sees.
struct Sight {
  i64 first_entry = 0;
  Span keys = {}, units = {};
  int open_group = -1;
  bool is_lost = false;

  // For a whole warp.
  DEVICE Sight(const SelectParams &params, int query) {
    const int owner = owner_of_query(params.call, query);
    if (owner < 0)
      return;
    const Request request = read_request(params.call, owner);
    const int own = query - request.first_query;
    const Span tokens = visible_keys(&params.call, &request, own, own);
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

  DEVICE bool has_losers(const SelectParams &params) const {
    return units.end - units.begin > params.winners;
  }
};

constexpr int kDigitBits = 12, kBins = 1 << kDigitBits, kMostContenders = 4096;

struct TopShared {
  u64 contenders[kMostContenders];
  int bins[kBins];
  int sums[kWarpLanes];     // of each warp's bins
  int of_warps[kWarpLanes]; // its winners
  int contender_count;
  int bin, above, inside; // the last winner's bin; how many ranks lie above it, and in it
};

template <int kWarps>
class TopUnits {
public:
  DEVICE TopUnits(TopShared &shared, const float *scores, Span units, int winners)
      : shared_(shared), scores_(scores), first_(units.begin), warp_(find_warp_index()),
        stretch_((units.end - units.begin + kThreads - 1) / kThreads * kWarpLanes),
        own_{first_ + warp_ * stretch_, min(first_ + (warp_ + 1) * stretch_, units.end)},
        missing_(winners) {}

  // False if a score is NaN.
  DEVICE bool write(int *list) {
    narrow(false);
    if (shared_.bins[kBins - 1] != 0)
      return false;
    while (inside_ > kMostContenders)
      narrow(false);
    gather();
    while (inside_ > missing_)
      narrow(true);
    for_copies([&](u64 rank) {
      if (rank >= least_)
        ptx::red_add_one(
            ptx::shared_address(&shared_.of_warps[(unit_of(rank) - first_) / stretch_]));
    });
    ptx::sync_block();
    int at = before_warp(shared_.of_warps);
    for_ranks([&](u64 rank) {
      const u32 wins = ptx::ballot(rank >= least_ && rank != 0);
      if (wins >> lane_index() & 1)
        list[at + rank_among(wins)] = unit_of(rank);
      at += __popc(wins);
    });
    return true;
  }

private:
  static constexpr int kThreads = kWarps * kWarpLanes, kOwnBins = kBins / kThreads, kAhead = 8;

  static DEVICE int unit_of(u64 rank) { return int(~u32(rank)); }

  // All lanes call `use` together, with 0 past the end of the stretch.
  template <class Use>
  DEVICE void for_ranks(Use use) const {
    for (int first = own_.begin; first < own_.end; first += kAhead * kWarpLanes) {
      float scores[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int unit = first + i * kWarpLanes + lane_index();
        scores[i] = unit < own_.end ? ptx::load_fresh(scores_ + unit) : 0;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int unit = first + i * kWarpLanes + lane_index();
        use(unit < own_.end ? u64(key_of(scores[i])) << 32 | ~u32(unit) : 0);
      }
    }
  }

  template <class Use>
  DEVICE void for_copies(Use use) const {
    for (int i = int(threadIdx.x); i < shared_.contender_count; i += kThreads)
      use(shared_.contenders[i]);
  }

  DEVICE bool contends(u64 rank) const {
    return rank - least_ <= spread_ && rank != 0;
  }

  DEVICE int before_warp(const int *counts) const {
    const int own = lane_index() < warp_ ? counts[lane_index()] : 0;
    return from_lane(running_sum(own), kWarpLanes - 1);
  }

  DEVICE void narrow(bool in_copy) {
    shift_ = max(shift_ - kDigitBits, 0);
    ptx::sync_block();
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i)
      shared_.bins[i * kThreads + threadIdx.x] = 0;
    ptx::sync_block();
    const auto count = [&](u64 rank) {
      if (contends(rank))
        ptx::red_add_one(ptx::shared_address(&shared_.bins[(rank - least_) >> shift_]));
    };
    if (in_copy)
      for_copies(count);
    else
      for_ranks(count);
    ptx::sync_block();
    find_bin();
    least_ += u64(shared_.bin) << shift_;
    spread_ = (u64(1) << shift_) - 1;
    missing_ -= shared_.above;
    inside_ = shared_.inside;
  }

  // The first threads have the highest bins.
  DEVICE void find_bin() {
    const int top = kBins - 1 - kOwnBins * int(threadIdx.x);
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i)
      own += shared_.bins[top - i];
    const int reached = running_sum(own);
    if (lane_index() == kWarpLanes - 1)
      shared_.sums[warp_] = reached;
    ptx::sync_block();
    int above = before_warp(shared_.sums) + reached - own;
    for (int bin = top; above < missing_ && bin > top - kOwnBins; above += shared_.bins[bin--])
      if (above + shared_.bins[bin] >= missing_) {
        shared_.bin = bin;
        shared_.above = above;
        shared_.inside = shared_.bins[bin];
      }
    ptx::sync_block();
  }

  // Copies the contenders, and counts each warp's certain winners.
  DEVICE void gather() {
    if (threadIdx.x == 0)
      shared_.contender_count = 0;
    ptx::sync_block();
    int certain = 0;
    for_ranks([&](u64 rank) {
      certain += rank > least_ + spread_;
      if (contends(rank))
        shared_
            .contenders[ptx::atom_shared_add_one(ptx::shared_address(&shared_.contender_count))] =
            rank;
    });
    certain = running_sum(certain);
    if (lane_index() == kWarpLanes - 1)
      shared_.of_warps[warp_] = certain;
    ptx::sync_block();
  }

  TopShared &shared_;
  const float *scores_;
  int first_, warp_, stretch_;
  Span own_;
  int missing_, inside_ = 0, shift_ = 64;
  u64 least_ = 0, spread_ = ~u64(0); // the contenders' ranks are from least_ to so much more
};

template <int kWarps>
DEVICE void write_list(const SelectParams &params, const Sight &sight, const float *scores,
                       i64 number) {
  auto &shared = *reinterpret_cast<TopShared *>(ptx::shared_memory());
  int *const list = params.selected + number * params.selected_stride;
  const bool is_written = sight.has_losers(params) &&
                          TopUnits<kWarps>(shared, scores, sight.units, params.winners).write(list);
  const bool is_lost = sight.is_lost || (sight.has_losers(params) && !is_written);
  for (int i = int(threadIdx.x); i < params.winners && !is_written; i += kWarps * kWarpLanes)
    list[i] = is_lost                                   ? CUBINET_SELECTED_LOST
              : sight.units.begin + i < sight.units.end ? sight.units.begin + i
                                                        : -1;
  if (params.adds_open_group && threadIdx.x == 0)
    list[params.winners] = is_lost ? CUBINET_SELECTED_LOST : sight.open_group;
}
