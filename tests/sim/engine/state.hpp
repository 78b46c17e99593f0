// What the engine's parts share: the threads and the blocks of the cluster that is running.
#pragma once

#include <algorithm>

#include "engine/block.hpp"
#include "engine/fiber.hpp"

namespace sim {

constexpr unsigned kMostBlocks = 8, kMostThreads = 4096; // of a cluster
constexpr int kNanByte = 0xff;

// What a thread, or a barrier, knows about proxy fences. It travels along with synchronisation.
struct ProxyOrder {
  uint64_t last_fence = 0;
  bool has_unfenced_reads = false; // of data from TMA

  void acquire(const ProxyOrder &other) {
    last_fence = std::max(last_fence, other.last_fence);
    has_unfenced_reads |= other.has_unfenced_reads;
  }
};

struct Block;

struct Thread {
  Fiber fiber;
  Block *block;
  ProxyOrder order;
  unsigned number; // in the cluster
  bool has_awaited_previous_kernel;
  bool has_synchronised;           // since its last tcgen05.fence::after_thread_sync
  bool has_unfenced_tensor_access; // since its last tcgen05.fence::before_thread_sync
  Thread *next_waiter;
};

// Threads that are suspended until an event.
struct Waiters {
  Thread *first = nullptr;

  void wait();
  void wake(const ProxyOrder &released);
};

struct Barrier {
  unsigned arrived = 0;
  ProxyOrder order;
  Waiters waiters;
};

struct Block {
  Index index;
  unsigned rank;
  unsigned living_threads;
  char *shared;
  Barrier barriers[16];
};

extern Thread *running;

// Faults unless the cluster has that block, and some of its threads are alive.
Block &block_of_rank(unsigned rank);

// The scheduler tells the other parts when a cluster, a block or a thread starts, and when a thread
// exits.
void reset_stores();
void reset_mbarriers(const Block &block);
void reset_proxies(const Block &block);
void reset_copies(const Thread &thread);
void reset_mmas(const Thread &thread);
void reset_tensor_memory();
void reset_tensor_accesses(const Thread &thread);
void check_stores_awaited();
void check_tensor_memory_freed();

// copies.cpp
unsigned started_copies(const Thread &thread);
void land_copies(const Thread &thread, unsigned count);

// proxies.cpp. Each notes an access to whole 16-byte chunks, and the last two fault on a missing
// fence.
void note_generic_write(const Block &block, uint32_t address);
void note_async_read(uint32_t address);
void note_tma_write(const Block &block, uint32_t address);

// The 128-byte swizzle of TMA and wgmma.
inline uint32_t swizzled(uint32_t address) {
  return address ^ (address >> 7 & 7) << 4;
}

// mbarriers.cpp. Data that lands only when a thread has waited for the phase that it belongs to.
struct Transfer {
  void (*land)(const Transfer &);
  Block *block;
  const Thread *thread;
  uint32_t target;
  uint32_t count;
  int row, column;
  TiledMatrix matrix;
};

void complete_on(uint32_t barrier, const Transfer &transfer, uint32_t bytes);

} // namespace sim
