// Barriers, votes and shuffles. All 32 lanes of a warp must make each call together, but for a
// fence.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE void sync_block() {
  asm volatile("bar.sync 0;" ::: "memory");
}

// The same, and whether any of the block's threads votes for it.
DEVICE bool sync_block_or(bool vote) {
  u32 any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(u32(vote))
      : "memory");
  return any != 0;
}

DEVICE void sync_warp() {
  asm volatile("bar.warp.sync -1;" ::: "memory");
}

// Makes the thread's next arrival, of whatever kind, release its earlier writes to the block.
DEVICE void fence_block() {
  asm volatile("fence.acq_rel.cta;" ::: "memory");
}

DEVICE u32 ballot(bool vote) {
  u32 votes;
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; vote.sync.ballot.b32 %0, p, -1; }"
               : "=r"(votes)
               : "r"(u32(vote)));
  return votes;
}

// A bit for each lane that holds the same value.
DEVICE u32 match_any(u32 value) {
  u32 lanes;
  asm volatile("match.any.sync.b32 %0, %1, -1;" : "=r"(lanes) : "r"(value));
  return lanes;
}

// The value held by lane `source` modulo 32.
DEVICE u32 shuffle(u32 value, int source) {
  u32 result;
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, -1;" : "=r"(result) : "r"(value), "r"(source));
  return result;
}

// The value held by the lane whose index differs from the caller's in the bits of `mask`.
DEVICE u32 shuffle_xor(u32 value, int mask) {
  u32 result;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=r"(result) : "r"(value), "r"(mask));
  return result;
}

} // namespace ptx
