#pragma once

#include "ptx/types.cuh"

namespace sim {

// One column of the thread's own lane. Both take effect only at their wait.
void start_tensor_load(void *target, u32 address);
void start_tensor_store(u32 address, u32 value);
void await_tensor_loads();
void await_tensor_stores();

} // namespace sim

namespace ptx {

void tcgen05_alloc(SharedAddress result, u32 columns);
void tcgen05_relinquish();
void tcgen05_dealloc(u32 address, u32 columns);
void tcgen05_fence_before();
void tcgen05_fence_after();
void tcgen05_mma_16_bits(u32 d, u64 a, u64 b, u32 how, bool adds);
void tcgen05_mma_8_bits(u32 d, u64 a, u64 b, u32 how, bool adds);
void tcgen05_mma_nvfp4(u32 d, u64 a, u64 b, u32 how, u32 a_scales, u32 b_scales, bool adds);
void tcgen05_cp(u32 target, u64 source);
void tcgen05_commit(SharedAddress barrier);

inline void tcgen05_ld(float (&v)[32], u32 address) {
  for (u32 i = 0; i < 32; ++i)
    sim::start_tensor_load(&v[i], address + i);
  sim::await_tensor_loads();
}

} // namespace ptx
