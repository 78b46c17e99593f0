#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void sync_block() {
  sim::meet_block();
}

inline bool sync_block_or(bool vote) {
  return sim::vote_in_block(vote);
}

inline void fence_block() {}

void sync_warp();
u32 ballot(bool vote);
u32 match_any(u32 value);
u32 shuffle(u32 value, int source);

inline u32 shuffle_xor(u32 value, int mask) {
  return shuffle(value, int(threadIdx.x) ^ mask);
}

} // namespace ptx
