// The sampler's first kernel (row.cuh). It is the only one that reads all logits, and it spreads
// even a single row over the GPU. A warp has one segment, and block y a few adjacent ones. There is
// no shared memory and no barrier.
#include "sample/row.cuh"

constexpr int kWarps = 4;

SAMPLE_TRAITS(summarise, kWarps *kWarpLanes, 0)

KERNEL_ENTRY(SampleParams, 64) {
  await_previous_kernel();
  const int segment = int(blockIdx.y) * kWarps + find_warp_index();
  if (segment >= params.segment_count)
    return;
  const Row row(params);
  float logits[kLaneLogits];
  row.read(logits, segment);
  Entrant peak, drawn;
#pragma unroll
  for (int i = 0; i < kLaneLogits; ++i)
    peak.meet(logits[i], Row::token_of(segment, i));
  peak.meet_lanes();
  const float base = fmaxf(peak.score, kLowestScore);
  float raw_mass = 0, mass = 0;
  if (params.logprobs != nullptr) {
#pragma unroll
    for (const float logit : logits)
      raw_mass += ptx::exp2((logit - base) * kLog2E);
    raw_mass = sum_over_lanes(raw_mass, 1, kWarpLanes);
  }
  if (!row.is_greedy) {
#pragma unroll
    for (int i = 0; i < kLaneLogits; ++i) {
      const int token = Row::token_of(segment, i);
      mass += ptx::exp2((logits[i] - base) * row.sharpness);
      drawn.meet(row.score(logits[i], base, token), token);
    }
    mass = sum_over_lanes(mass, 1, kWarpLanes);
    drawn.meet_lanes();
  }
  if (lane_index() == 0)
    params.segments[blockIdx.x * u64(params.segment_count) + u64(segment)] = {
        .peak = peak.score,
        .peak_token = peak.token,
        .raw_mass = raw_mass,
        .mass = mass,
        .drawn = drawn.score > minus_infinity() ? row.logit(drawn.token) : minus_infinity(),
        .drawn_token = drawn.token};
}
