// The exact best units of a row of scores, by a team: one block, or a cluster of them.
//
// Each warp has a stretch of the row, and keeps the first keys of it in registers. A radix select
// finds the last winner's key, eight bits a round: each block counts the keys that still contend in
// a histogram of its own, the team adds those up, and every warp finds the bin in the sum. Then the
// warps count their winners and ties, and each writes its own in order, after those of the warps
// before it.
//
// Every round has its own bins, so its barriers only publish: the team's, a block's histogram, and
// the block's, their sum.
#pragma once

#include "select/sight.cuh"

constexpr int kDigitBits = 8, kBins = 1 << kDigitBits, kRounds = 32 / kDigitBits;

// A last bin has the NaNs or, after the first round, the keys that no longer contend.
struct alignas(16) TopShared {
  int bins[kRounds][kBins + 4];
  int of_warps[kWarpLanes][4]; // winners and ties
};

DEVICE int sum_over_warp(int value) {
  return from_lane(running_sum(value), kWarpLanes - 1);
}

struct LoneBlock {
  static DEVICE int size() { return 1; }
  static DEVICE int rank() { return 0; }

  // Publishes a block's counts, and returns the sums of all blocks'.
  static DEVICE const int *add_bins(const int *bins) {
    ptx::sync_block();
    return bins;
  }

  // Publishes the warps' counts, and returns this lane's share of those of earlier blocks.
  static DEVICE uint2 before_block(const TopShared &, int) {
    ptx::sync_block();
    return {};
  }
};

// A warp's keys of up to 32 rows of 32 adjacent units, in batches of rows. Units past the end get
// the lowest score, and so lose even their ties.
class KeyRows {
public:
  static constexpr int kBatch = 4, kRows = kWarpLanes, kUnits = kRows * kWarpLanes;

  // `scores` are from the first on.
  DEVICE KeyRows(const float *scores, int units) : units_(units) {
    const float *own = scores + lane_index();
    const int left = units - lane_index();
    for_rows([&](int row) {
      keys_[row] =
          __float_as_uint(row * kWarpLanes < left ? ptx::load_fresh(own + i64(row) * kWarpLanes)
                                                  : minus_infinity());
    });
    // The sum makes both zeros equal, and the maximum every NaN the highest key.
    for_rows([&](int row) {
      const u32 bits =
          __float_as_uint(ptx::max_or_nan(__uint_as_float(keys_[row]) + 0.0f, minus_infinity()));
      keys_[row] = bits ^ (u32(int(bits) >> 31) | 0x80000000);
    });
  }

  template <class Use>
  DEVICE void for_keys(Use use) const {
    for_rows([&](int row) { use(keys_[row]); });
  }

  // Lane r gets a bit for each unit of row r whose key is at least that.
  DEVICE u32 reaching(u32 least) const {
    u32 own = 0;
    for_rows([&](int row) {
      const u32 votes = ptx::ballot(keys_[row] >= least);
      own = lane_index() == row ? votes : own;
    });
    return own;
  }

private:
  template <class Use>
  DEVICE void for_rows(Use use) const {
#pragma unroll
    for (int first = 0; first < kRows; first += kBatch)
      if (first * kWarpLanes < units_)
#pragma unroll
        for (int row = first; row < first + kBatch; ++row)
          use(row);
  }

  int units_;
  u32 keys_[kRows] = {};
};

template <int kWarps, class Team>
class TopUnits {
public:
  DEVICE TopUnits(TopShared &shared, const float *scores, Span units, int winners)
      : shared_(shared), scores_(scores), warp_(find_warp_index()), own_(stretch_of(units, warp_)),
        held_(scores + own_.begin, own_.end - own_.begin), missing_(winners) {}

  // False if a score is NaN.
  DEVICE bool write(int *list) {
    for (int i = int(threadIdx.x); i < kRounds * (kBins + 4); i += kThreads)
      reinterpret_cast<int *>(shared_.bins)[i] = 0;
    ptx::sync_block();
    if (!narrow_first(shared_.bins[0]))
      return false;
    NOT_UNROLLED
    for (int round = 1; round < kRounds && inside_ != missing_; ++round)
      narrow(shared_.bins[round], 32 - kDigitBits * (round + 1));
    write_winners(list);
    return true;
  }

private:
  static constexpr int kThreads = kWarps * kWarpLanes;

  // In whole batches, so that only the row's end has any filling.
  static DEVICE Span stretch_of(Span units, int warp) {
    constexpr int kStep = KeyRows::kBatch * kWarpLanes;
    const int each =
        kStep * int(u32(units.end - units.begin - 1) / u32(Team::size() * kWarps * kStep) + 1);
    const int begin = from_lane(units.begin + (Team::rank() * kWarps + warp) * each, 0);
    return {begin, from_lane(min(begin + each, units.end), 0)};
  }

  // Without the shuffle, the assembler would read the block's rank again for each batch.
  static DEVICE SharedAddress address_of(const int *bins) {
    return ptx::shuffle(ptx::shared_address(bins) + 4 * lane_index(), 0);
  }

  // Calls use(rows, their first unit). Those that are not held are read again.
  template <class Use>
  DEVICE void for_own(Use use) const {
    use(held_, own_.begin);
    NOT_UNROLLED
    for (int first = own_.begin + KeyRows::kUnits; first < own_.end; first += KeyRows::kUnits)
      use(KeyRows(scores_ + first, own_.end - first), first);
  }

  DEVICE bool narrow_first(int *bins) {
    constexpr int kShift = 32 - kDigitBits;
    const SharedAddress counters = address_of(bins);
    u32 highest = 0;
    for_own([&](const KeyRows &rows, int) INLINED {
      rows.for_keys([&](u32 key) {
        highest = max(highest, key);
        ptx::red_add_one(counters + 4 * (key >> kShift));
      });
    });
    if (highest == ~0U)
      ptx::red_add_one(counters + 4 * kBins);
    const int *sums = Team::add_bins(bins);
    least_ = u32(find_bin(sums)) << kShift;
    return sums[kBins] == 0;
  }

  DEVICE void narrow(int *bins, int shift) {
    const SharedAddress counters = address_of(bins);
    for_own([&](const KeyRows &rows, int) INLINED {
      rows.for_keys([&](u32 key) {
        ptx::red_add_one(counters + 4 * min((key ^ least_) >> shift, u32(kBins)));
      });
    });
    least_ |= u32(find_bin(Team::add_bins(bins))) << shift;
  }

  // The first lanes have the highest bins.
  DEVICE int find_bin(const int *sums) {
    constexpr int kOwn = kBins / kWarpLanes;
    const int lowest = kBins - kOwn * (lane_index() + 1);
    const uint4 low = reinterpret_cast<const uint4 *>(sums + lowest)[0],
                high = reinterpret_cast<const uint4 *>(sums + lowest)[1];
    const u32 counts[kOwn] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    int own = 0;
#pragma unroll
    for (const u32 count : counts)
      own += int(count);
    const int reached = running_sum(own), owner = __popc(ptx::ballot(reached < missing_));
    int above = reached - own, bin = 0, inside = 0, passed = above;
#pragma unroll
    for (int i = kOwn - 1; i >= 0; passed += int(counts[i--]))
      if (passed < missing_)
        above = passed, bin = lowest + i, inside = int(counts[i]);
    missing_ -= from_lane(above, owner);
    inside_ = from_lane(inside, owner);
    return from_lane(bin, owner);
  }

  // In the lane's row. Unless all that contend win, they have one key, and are ties.
  struct Marks {
    u32 certain, tied;
  };

  DEVICE Marks mark(const KeyRows &rows) const {
    const u32 reaching = rows.reaching(least_);
    const u32 certain = inside_ == missing_ ? reaching : rows.reaching(least_ + 1);
    return {certain, reaching & ~certain};
  }

  // The first `missing_` ties win too.
  DEVICE void write_winners(int *list) {
    const Marks of_held = mark(held_);
    const auto marks_of = [&](const KeyRows &rows, int first)
                              INLINED { return first == own_.begin ? of_held : mark(rows); };
    int certain = 0, ties = 0;
    for_own([&](const KeyRows &rows, int first) INLINED {
      const Marks marks = marks_of(rows, first);
      certain += __popc(marks.certain);
      ties += __popc(marks.tied);
    });
    const uint4 counts = {u32(sum_over_warp(certain)), u32(sum_over_warp(ties)), 0, 0};
    if (lane_index() == 0)
      *reinterpret_cast<uint4 *>(shared_.of_warps[warp_]) = counts;
    uint2 before = Team::before_block(shared_, kWarps);
    if (lane_index() < warp_) {
      before.x += shared_.of_warps[lane_index()][0];
      before.y += shared_.of_warps[lane_index()][1];
    }
    certain = sum_over_warp(int(before.x));
    ties = sum_over_warp(int(before.y));
    for_own([&](const KeyRows &rows, int first) INLINED {
      const Marks marks = marks_of(rows, first);
      const int own = __popc(marks.certain) | __popc(marks.tied) << 16, through = running_sum(own);
      int earlier_ties = ties + ((through - own) >> 16);
      int *place = list + certain + (through - own) % (1 << 16) + min(earlier_ties, missing_);
      for (u32 left = marks.certain | marks.tied; left != 0; left &= left - 1) {
        const int bit = first_lane_of(left);
        if ((marks.certain >> bit & 1) != 0 || earlier_ties++ < missing_)
          *place++ = first + lane_index() * kWarpLanes + bit;
      }
      const int all = from_lane(through, kWarpLanes - 1);
      certain += all % (1 << 16);
      ties += all >> 16;
    });
  }

  TopShared &shared_;
  const float *scores_;
  int warp_;
  Span own_;
  KeyRows held_;
  int missing_, inside_ = 0;
  u32 least_ = 0; // of the keys that still contend, which share its bits so far
};

template <int kWarps, class Team = LoneBlock>
DEVICE void write_list(TopShared &shared, const SelectParams &params, const Sight &sight,
                       const float *scores, i64 number) {
  int *const list = params.selected + number * params.selected_stride;
  const bool is_written =
      sight.has_losers(params) &&
      TopUnits<kWarps, Team>(shared, scores, sight.units, params.winners).write(list);
  if (Team::rank() != 0)
    return;
  const bool is_lost = sight.is_lost || (sight.has_losers(params) && !is_written);
  for (int i = int(threadIdx.x); i < params.winners && !is_written; i += kWarps * kWarpLanes)
    list[i] = is_lost                                   ? CUBINET_SELECTED_LOST
              : sight.units.begin + i < sight.units.end ? sight.units.begin + i
                                                        : -1;
  if (params.adds_open_group && threadIdx.x == 0)
    list[params.winners] = is_lost ? CUBINET_SELECTED_LOST : sight.open_group;
}
