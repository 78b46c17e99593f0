// The tensor memory accelerator (TMA), and clusters of blocks.
#pragma once

#include "ptx/memory.cuh"

namespace ptx {

// True in one lane of the warp. Behind it, the compiler gives TMA its operands directly; behind a
// test of the lane's index, it loops over their values.
DEVICE bool elect_sync() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// shared_memory(), for all lanes at once. That address has the block's rank in its cluster, which
// the assembler would otherwise read again in each round of a loop, at 50 cycles a time.
DEVICE char *held_shared_memory() {
  u32 address = shared_address(shared_memory());
  asm volatile("{ .reg .b32 own; mov.u32 own, %%laneid; mad.lo.u32 own, own, 128, %0;\n"
               "shfl.sync.idx.b32 %0, own, 0, 31, -1; }"
               : "+r"(address));
  return static_cast<char *>(__builtin_assume_aligned(__cvta_shared_to_generic(address), 128));
}

// Arrives, and holds the phase open until so many bytes have landed.
DEVICE void mbarrier_arrive_expect_tx(SharedAddress barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Shows new barriers to other blocks, after the next cluster barrier.
DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Addresses and size are multiples of 16.
DEVICE void tma_load_1d(SharedAddress target, const void *source, u32 bytes, SharedAddress barrier,
                        u64 policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1], %2, [%3], %4;" ::"r"(target),
               "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
               : "memory");
}

// A box is a rectangle of a matrix, whose tensor map gives its size. What lies outside the matrix
// is loaded as zeros, and is not stored.
DEVICE void prefetch_tensormap(const void *map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

DEVICE void tma_load_2d(SharedAddress target, const void *map, int row, int column,
                        SharedAddress barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
               "l"(map), "r"(column), "r"(row), "r"(barrier), "l"(policy)
               : "memory");
}

// From one of several matrices, which lie a fixed stride apart.
DEVICE void tma_load_3d(SharedAddress target, const void *map, int layer, int row, int column,
                        SharedAddress barrier, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
               "l"(map), "r"(column), "r"(row), "r"(layer), "r"(barrier), "l"(policy)
               : "memory");
}

// To the same address and barrier in both blocks of a cluster of two.
DEVICE void tma_load_2d_multicast(SharedAddress target, const void *map, int row, int column,
                                  SharedAddress barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
               "l"(map), "r"(column), "r"(row), "r"(barrier), "h"(u16(3))
               : "memory");
}

DEVICE void tma_store_2d(const void *map, int row, int column, SharedAddress source) {
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(map),
      "r"(column), "r"(row), "r"(source)
      : "memory");
}

// Returns when the thread's stores have read their boxes.
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The same place in another block of the cluster.
DEVICE SharedAddress mapa(SharedAddress address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

DEVICE float4 ld_shared_cluster(SharedAddress address) {
  float4 value;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

DEVICE void mbarrier_arrive_cluster(SharedAddress barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Waits for all the cluster's threads that have not exited. With kPublishes they then see each
// other's earlier writes to shared memory. The barrier's own release would wait for global memory.
template <bool kPublishes>
DEVICE void barrier_cluster() {
  if (kPublishes)
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                   : "memory");
}

} // namespace ptx
