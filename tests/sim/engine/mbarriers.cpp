// A phase of an mbarrier ends as soon as its arrivals and bytes are on their way. The data itself
// lands only when some thread has waited for that phase.
#include "engine/state.hpp"
#include "ptx/sm90/barriers.cuh"
#include "ptx/sm90/tma.cuh"

namespace sim {
namespace {

constexpr unsigned kMostMbarriers = 64, kMostTransfers = 2048; // of a block

struct Phase {
  int arrivals, bytes; // that it still expects
  bool has_tma;
  ProxyOrder order;
};

struct Mbarrier {
  int count;
  unsigned phase, landed_phases;
  Phase open, ended;
  Waiters waiters;
};

struct Pending {
  const Mbarrier *barrier;
  unsigned phase;
  Transfer transfer;
};

// An mbarrier's eight bytes of shared memory hold its index here, so an unset one is caught.
struct {
  Mbarrier barriers[kMostMbarriers];
  Pending pending[kMostTransfers];
  unsigned barrier_count, pending_count;
} states[kMostBlocks];

Mbarrier &find(const Block &block, uint32_t address) {
  shared_at(address, sizeof(uint64_t));
  const uint64_t index = *reinterpret_cast<const uint64_t *>(block.shared + address);
  if (index >= states[block.rank].barrier_count)
    fault("there is no mbarrier at %u", address);
  return states[block.rank].barriers[index];
}

void count_down(Mbarrier &barrier, int arrivals, int bytes) {
  Phase &open = barrier.open;
  open.bytes -= bytes;
  if ((open.arrivals -= arrivals) < 0)
    fault("an mbarrier gets more arrivals than its phase expects");
  if (open.arrivals > 0 || open.bytes != 0)
    return;
  barrier.ended = open;
  open = {barrier.count, 0, false, {}};
  ++barrier.phase;
  barrier.waiters.wake({});
}

void arrive(const Block &block, uint32_t address, int expected_bytes) {
  Mbarrier &barrier = find(block, address);
  barrier.open.order.acquire(running->order);
  count_down(barrier, 1, -expected_bytes);
}

void land_ended_phases(Mbarrier &barrier) {
  auto &state = states[running->block->rank];
  unsigned kept = 0;
  for (unsigned i = 0; i < state.pending_count; ++i) {
    const Pending &pending = state.pending[i];
    if (pending.barrier == &barrier && pending.phase < barrier.phase)
      pending.transfer.land(pending.transfer);
    else
      state.pending[kept++] = pending;
  }
  state.pending_count = kept;
  barrier.landed_phases = barrier.phase;
}

} // namespace

void reset_mbarriers(const Block &block) {
  states[block.rank].barrier_count = states[block.rank].pending_count = 0;
}

void complete_on(uint32_t address, const Transfer &transfer, uint32_t bytes) {
  auto &state = states[transfer.block->rank];
  Mbarrier &barrier = find(*transfer.block, address);
  if (state.pending_count == kMostTransfers)
    fault("more than %u transfers have not been waited for", kMostTransfers);
  state.pending[state.pending_count++] = {&barrier, barrier.phase, transfer};
  barrier.open.has_tma |= bytes != 0;
  count_down(barrier, bytes == 0, int(bytes));
}

} // namespace sim

namespace ptx {

using namespace sim;

void mbarrier_init(SharedAddress barrier, int arrivals) {
  auto &state = states[running->block->rank];
  if (state.barrier_count == kMostMbarriers)
    fault("more than %u mbarriers", kMostMbarriers);
  *reinterpret_cast<uint64_t *>(shared_at(barrier, sizeof(uint64_t))) = state.barrier_count;
  state.barriers[state.barrier_count++] = {arrivals, 0, 0, {arrivals, 0, false, {}}, {}, {}};
}

void mbarrier_arrive_expect_tx(SharedAddress barrier, u32 bytes) {
  arrive(*running->block, barrier, int(bytes));
}

void mbarrier_arrive(SharedAddress barrier) {
  arrive(*running->block, barrier, 0);
}

void mbarrier_arrive_cluster(SharedAddress barrier) {
  arrive(block_of_rank(barrier / kRankStride), barrier % kRankStride, 0);
}

void cp_async_mbarrier_arrive(SharedAddress barrier) {
  complete_on(barrier,
              {.land = [](const Transfer &own) { land_copies(*own.thread, own.count); },
               .block = running->block,
               .thread = running,
               .count = started_copies(*running)},
              0);
}

void mbarrier_wait(SharedAddress address, u32 parity) {
  Mbarrier &barrier = find(*running->block, address);
  while (barrier.phase % 2 == parity)
    barrier.waiters.wait();
  if (barrier.landed_phases != barrier.phase)
    land_ended_phases(barrier);
  running->has_synchronised = true;
  running->order.acquire(barrier.ended.order);
  running->order.has_unfenced_reads |= barrier.ended.has_tma;
}

} // namespace ptx
