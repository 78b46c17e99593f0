#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void sync_block() {
  sim::meet_block();
}

inline void fence_block() {}

void sync_warp();
u32 ballot(bool vote);
u32 shuffle(u32 value, int source);

inline u32 shuffle_xor(u32 value, int mask) {
  return shuffle(value, int(threadIdx.x) ^ mask);
}

} // namespace ptx
