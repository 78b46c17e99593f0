// The sampler's second kernel (row.cuh). A block merges its row's segments and applies the filters.
// Every filter keeps the logits from some floor up, so nothing is sorted, and only segments whose
// peak reaches the floor are read again.
//
// top-k's floor comes from a radix select. top-p's is never computed: if the race's winner has too
// much mass above it, so has every token that is no likelier, and the race is run again among the
// rest. That takes about 1 + ln(1 / p) rounds.
//
// All threads hold the same results and take the same branches. Shared memory holds a value for
// each warp, between two barriers, and a histogram for each digit of the radix select.
#include "sample/row.cuh"

namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kDigitBits = 8, kDigits = 32 / kDigitBits, kBins = 1 << kDigitBits;

struct SharedStorage {
  Entrant of_warps[kWarps];
  int histograms[kDigits][kBins];
};

DEVICE SharedStorage &shared() {
  return *reinterpret_cast<SharedStorage *>(ptx::shared_memory());
}

// Gives lane w what warp w has, and the lanes beyond `absent`.
DEVICE Entrant exchange(Entrant own, Entrant absent) {
  if (lane_index() == 0)
    shared().of_warps[threadIdx.x / kWarpLanes] = own;
  ptx::sync_block();
  const Entrant theirs = lane_index() < kWarps ? shared().of_warps[lane_index()] : absent;
  ptx::sync_block();
  return theirs;
}

DEVICE Entrant best_of_block(Entrant own) {
  own.meet_lanes();
  own = exchange(own, {});
  own.meet_lanes();
  return own;
}

DEVICE float sum_of_block(float own) {
  return sum_over_lanes(exchange({sum_over_lanes(own, 1, kWarpLanes)}, {0}).score, 1, kWarpLanes);
}

// Keys are in the order of their floats, and the next key is that of the next float.
DEVICE u32 key_of(float value) {
  const u32 bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1U << 31;
}

DEVICE float value_of(u32 key) {
  return __uint_as_float(key >> 31 ? key ^ 1U << 31 : ~key);
}

// The bin that holds the `rank`-th largest item, whose rank in that bin it leaves there.
DEVICE u32 find_bin(const int (&histogram)[kBins], int &rank) {
  constexpr int kLaneBins = kBins / kWarpLanes;
  const int top = kBins - 1 - lane_index() * kLaneBins;
  int own = 0;
#pragma unroll
  for (int i = 0; i < kLaneBins; ++i)
    own += histogram[top - i];
  const int through = running_sum(own);
  const int lane = first_lane_of(ptx::ballot(through >= rank));
  int left = rank - (through - own), bin = top;
  while (bin > top - kLaneBins + 1 && left > histogram[bin])
    left -= histogram[bin--];
  rank = from_lane(left, lane);
  return u32(from_lane(bin, lane));
}

// Counts the values whose higher digits are those found so far.
struct Tally {
  int *histogram;
  u32 found;
  int shift;

  DEVICE void add(float value) const {
    const u32 bin = (key_of(value) ^ found) >> shift;
    if (bin < kBins)
      ptx::red_add_one(ptx::shared_address(histogram + bin));
  }
};

// Of the values that visit(tally) adds. There are at least `rank` of them.
template <class Visit>
DEVICE float find_ranked(int rank, Visit visit) {
  for (u32 i = threadIdx.x; i < kDigits * kBins; i += kThreads)
    shared().histograms[i / kBins][i % kBins] = 0;
  ptx::sync_block();
  u32 found = 0;
#pragma unroll 1
  for (int digit = 0; digit < kDigits; ++digit) {
    const int shift = 32 - kDigitBits * (digit + 1);
    visit(Tally{shared().histograms[digit], found, shift});
    ptx::sync_block();
    found |= find_bin(shared().histograms[digit], rank) << shift;
  }
  ptx::sync_block();
  return value_of(found);
}

class Chooser {
public:
  DEVICE explicit Chooser(const SampleParams &params)
      : params_(params), row_(params), warp_(find_warp_index()),
        segments_(params.segments + blockIdx.x * u64(params.segment_count)) {
    for_each_segment([&](const Segment &s) { peak_.meet(fresh(s.peak), fresh(s.peak_token)); });
    peak_ = best_of_block(peak_);
  }

  DEVICE int choose() const {
    if (row_.is_greedy || peak_.score == minus_infinity())
      return peak_.token;
    const int top_k = of_row(params_.top_k, 0);
    const float top_p = of_row(params_.top_p, 1.0f), min_p = of_row(params_.min_p, 0.0f);
    const bool has_top_k = top_k > 0 && top_k < params_.n, has_top_p = top_p < 1;
    float floor = has_top_k ? kth_largest(top_k) : minus_infinity();
    const float allowed = !has_top_p  ? 0
                          : has_top_k ? top_p * mass_from(floor)
                                      : top_p * merge_masses(&Segment::mass, row_.sharpness);
    if (min_p > 0)
      floor = fmaxf(floor, peak_.score + ptx::log2(fminf(min_p, 1)) / row_.sharpness);
    floor = fminf(floor, peak_.score);
    int token = winner_of_all();
    if (row_.logit(token) < floor)
      token = winner_from(floor);
      // The floor rises in every round, so this ends even if a caller's race changes the logits.
#pragma unroll 1
    for (; has_top_p; token = winner_from(floor)) {
      const float logit = row_.logit(token);
      if (logit < floor || logit >= peak_.score)
        break;
      floor = value_of(key_of(logit) + 1);
      if (mass_from(floor) < allowed)
        break;
    }
    return token;
  }

  DEVICE float logprob_of(int token) const {
    return row_.logit(token) - peak_.score -
           ptx::log2(merge_masses(&Segment::raw_mass, kLog2E)) * (1 / kLog2E);
  }

private:
  template <class T>
  static DEVICE T fresh(const T &field) {
    return ptx::load_fresh(&field);
  }

  template <class Use>
  DEVICE void for_each_segment(Use use) const {
#pragma unroll 1
    for (int i = int(threadIdx.x); i < params_.segment_count; i += kThreads)
      use(segments_[i]);
  }

  // Calls use(logit, token) for the logits from `floor` up.
  template <class Use>
  DEVICE void for_each_logit(float floor, Use use) const {
#pragma unroll 1
    for (int first = warp_; first < params_.segment_count; first += kThreads) {
      const int own = first + lane_index() * kWarps;
      u32 reaching =
          ptx::ballot(own < params_.segment_count && fresh(segments_[own].peak) >= floor);
#pragma unroll 1
      for (; reaching != 0; reaching &= reaching - 1) {
        const int segment = first + first_lane_of(reaching) * kWarps;
        float logits[kLaneLogits];
        row_.read(logits, segment);
#pragma unroll
        for (int i = 0; i < kLaneLogits; ++i)
          if (logits[i] >= floor)
            use(logits[i], Row::token_of(segment, i));
      }
    }
  }

  DEVICE float merge_masses(float Segment::*mass, float sharpness) const {
    float sum = 0;
    for_each_segment([&](const Segment &s) {
      sum += fresh(s.*mass) * ptx::exp2((fresh(s.peak) - peak_.score) * sharpness);
    });
    return sum_of_block(sum);
  }

  DEVICE float mass_from(float floor) const {
    float sum = 0;
    for_each_logit(
        floor, [&](float logit, int) { sum += ptx::exp2((logit - peak_.score) * row_.sharpness); });
    return sum_of_block(sum);
  }

  DEVICE int winner_of_all() const {
    Entrant best;
    for_each_segment([&](const Segment &s) {
      const int token = fresh(s.drawn_token);
      best.meet(row_.score(fresh(s.drawn), peak_.score, token), token);
    });
    return best_of_block(best).token;
  }

  DEVICE int winner_from(float floor) const {
    Entrant best;
    for_each_logit(floor, [&](float logit, int token) {
      best.meet(row_.score(logit, peak_.score, token), token);
    });
    return best_of_block(best).token;
  }

  // At least k logits reach the k-th largest of the segments' peaks, and usually few more.
  DEVICE float kth_largest(int k) const {
    const auto add_peaks = [&](Tally tally) {
      for_each_segment([&](const Segment &s) { tally.add(fresh(s.peak)); });
    };
    const float bound = k > params_.segment_count ? minus_infinity() : find_ranked(k, add_peaks);
    return find_ranked(k, [&](Tally tally) {
      for_each_logit(bound, [&](float logit, int) { tally.add(logit); });
    });
  }

  const SampleParams &params_;
  Row row_;
  int warp_;
  const Segment *segments_;
  Entrant peak_;
};

} // namespace

SAMPLE_TRAITS(choose, kThreads, sizeof(SharedStorage))

KERNEL_ENTRY(SampleParams, 64) {
  await_previous_kernel();
  const Chooser chooser(params);
  const int token = chooser.choose();
  const float logprob = params.logprobs != nullptr ? chooser.logprob_of(token) : 0;
  if (threadIdx.x != 0)
    return;
  if (params.has_int64_tokens)
    static_cast<i64 *>(params.tokens)[blockIdx.x] = token;
  else
    static_cast<int *>(params.tokens)[blockIdx.x] = token;
  if (params.logprobs != nullptr)
    params.logprobs[blockIdx.x] = logprob;
}
