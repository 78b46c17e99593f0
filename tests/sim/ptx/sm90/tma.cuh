#pragma once

#include "ptx/memory.cuh"
#include "ptx/threads.cuh"

namespace sim {

// Between the addresses of one place in neighbouring blocks of a cluster.
constexpr u32 kRankStride = 1 << 24;

} // namespace sim

namespace ptx {

inline bool elect_sync() {
  return shuffle(threadIdx.x, 0) == threadIdx.x;
}

inline char *held_shared_memory() {
  return shared_memory();
}

inline void fence_mbarrier_init() {}
inline void prefetch_tensormap(const void * /*map*/) {}

void mbarrier_arrive_expect_tx(SharedAddress barrier, u32 bytes);
void mbarrier_arrive_cluster(SharedAddress barrier);
void tma_load_1d(SharedAddress target, const void *source, u32 bytes, SharedAddress barrier,
                 u64 policy);
void tma_load_2d(SharedAddress target, const void *map, int row, int column, SharedAddress barrier,
                 u64 policy);
void tma_load_3d(SharedAddress target, const void *map, int layer, int row, int column,
                 SharedAddress barrier, u64 policy);
void tma_load_2d_multicast(SharedAddress target, const void *map, int row, int column,
                           SharedAddress barrier);
void tma_store_2d(const void *map, int row, int column, SharedAddress source);
void tma_store_wait();
float4 ld_shared_cluster(SharedAddress address);

inline SharedAddress mapa(SharedAddress address, u32 rank) {
  return address + rank * sim::kRankStride;
}

template <bool kPublishes>
void barrier_cluster() {
  sim::meet_cluster();
}

} // namespace ptx
