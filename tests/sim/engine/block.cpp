// Each thread is a fiber, and the blocks of one cluster run together. A warp runs on until it has
// to wait, so warps are as far apart as their barriers allow and a missing one shows. Every other
// cluster takes its warps from last to first, and clusters themselves run from last to first.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "engine/state.hpp"

namespace sim {

Index thread_index, block_index, grid_size;
const Grid *grid;
Thread *running;

namespace {

// The masks have a bit for each lane.
struct Warp {
  uint32_t runnable, at_operation;
  WarpOperation operation;
  void *operands[kLanes];
};

const HostKernel *kernels;
Fiber host;
Block blocks[kMostBlocks];
Thread threads[kMostThreads];
Warp warps[kMostThreads / kLanes];
Barrier cluster_barrier;
unsigned block_count, warp_count, living_threads;
bool backwards;
char fault_text[400];

uint32_t bit_of(const Thread &thread) {
  return 1U << thread.number % kLanes;
}

Fiber &enter(Thread &thread) {
  running = &thread;
  thread_index.x = thread.number - thread.block->rank * grid->threads;
  block_index = thread.block->index;
  return thread.fiber;
}

[[noreturn]] void return_to_host() {
  running->fiber.switch_to(host);
  abort();
}

// Suspends the running thread until another makes it runnable.
void suspend() {
  Thread &self = *running;
  unsigned warp = self.number / kLanes;
  warps[warp].runnable &= ~bit_of(self);
  for (unsigned tried = 0; warps[warp].runnable == 0; ++tried) {
    if (tried == warp_count)
      fault("deadlock: some lanes wait at a warp operation or a barrier that others never reach");
    warp = (warp + (backwards ? warp_count - 1 : 1)) % warp_count;
  }
  self.fiber.switch_to(enter(threads[warp * kLanes + __builtin_ctz(warps[warp].runnable)]));
}

bool open_at(Barrier &barrier, unsigned arrivals) {
  if (barrier.arrived < arrivals)
    return false;
  barrier.waiters.wake(barrier.order);
  barrier = {};
  return true;
}

void arrive_at(Barrier &barrier, unsigned arrivals, bool waits) {
  if (running->has_unfenced_tensor_access)
    fault("no tcgen05.fence::before_thread_sync between a use of tensor memory and a barrier");
  running->has_synchronised = true;
  barrier.order.acquire(running->order);
  if (++barrier.arrived == arrivals && waits)
    running->order = barrier.order;
  if (!open_at(barrier, arrivals) && waits)
    barrier.waiters.wait();
}

// Threads that have exited do not hold up the barrier of a whole block or cluster.
void thread_body() {
  grid->kernel->run(grid->params);
  check_stores_awaited();
  if (--living_threads == 0) {
    check_tensor_memory_freed();
    return_to_host();
  }
  open_at(running->block->barriers[0], --running->block->living_threads);
  open_at(cluster_barrier, living_threads);
  suspend();
}

void run_cluster(Index first) {
  living_threads = block_count * grid->threads;
  cluster_barrier = {};
  reset_stores();
  reset_tensor_memory();
  for (unsigned rank = 0; rank < block_count; ++rank) {
    Block &block = blocks[rank];
    block = {{first.x, first.y + rank, first.z}, rank, grid->threads, block.shared, {}};
    memset(block.shared, kNanByte, grid->shared_bytes);
    reset_mbarriers(block);
    reset_proxies(block);
  }
  for (unsigned i = 0; i < warp_count; ++i)
    warps[i] = {~0U, 0, nullptr, {}};
  for (unsigned i = 0; i < living_threads; ++i) {
    Thread &thread = threads[i];
    thread = {thread.fiber, &blocks[i / grid->threads], {}, i};
    reset_copies(thread);
    reset_mmas(thread);
    reset_tensor_accesses(thread);
    thread.fiber.start(thread_body);
  }
  host.switch_to(enter(threads[backwards ? living_threads - kLanes : 0]));
}

} // namespace

void Waiters::wait() {
  running->next_waiter = first;
  first = running;
  suspend();
}

void Waiters::wake(const ProxyOrder &released) {
  for (; first != nullptr; first = first->next_waiter) {
    first->order.acquire(released);
    warps[first->number / kLanes].runnable |= bit_of(*first);
  }
}

Block &block_of_rank(unsigned rank) {
  if (rank >= block_count || blocks[rank].living_threads == 0)
    fault("reaches into block %u of its cluster, which is not running", rank);
  return blocks[rank];
}

void fault(const char *format, ...) { // NOLINT(cert-dcl50-cpp): the compiler checks the format
  const int used = snprintf(fault_text, sizeof fault_text,
                            "%.100s, block (%u, %u, %u), thread %u: ", grid->kernel->variant,
                            block_index.x, block_index.y, block_index.z, thread_index.x);
  va_list values;
  va_start(values, format);
  vsnprintf(fault_text + used, sizeof fault_text - size_t(used), format, values);
  va_end(values);
  return_to_host();
}

void meet_warp(WarpOperation operation, void *operands) {
  Warp &warp = warps[running->number / kLanes];
  if (warp.at_operation != 0 && warp.operation != operation)
    fault("the lanes of a warp are at different warp operations");
  warp.operation = operation;
  warp.operands[running->number % kLanes] = operands;
  warp.at_operation |= bit_of(*running);
  if (warp.at_operation != ~0U)
    return suspend();
  operation(warp.operands);
  warp.at_operation = 0;
  warp.runnable = ~0U;
}

void meet_block() {
  arrive_at(running->block->barriers[0], running->block->living_threads, true);
}

bool vote_in_block(bool vote) {
  static bool any[kMostBlocks];
  bool &result = any[running->block->rank];
  result = false;
  meet_block();
  result |= vote;
  meet_block();
  const bool seen = result;
  meet_block();
  return seen;
}

void meet_at(int number, unsigned arrivals, bool waits) {
  if (number < 1 || number > 15)
    fault("there is no named barrier %d", number);
  arrive_at(running->block->barriers[number], arrivals, waits);
}

void meet_cluster() {
  arrive_at(cluster_barrier, living_threads, true);
}

char *shared_at(uint32_t address, size_t bytes) {
  if (address + bytes > grid->shared_bytes || (bytes != 0 && address % bytes != 0))
    fault("bad access of %zu bytes at %u, in %zu bytes of shared memory", bytes, address,
          grid->shared_bytes);
  return running->block->shared + address;
}

const char *nans() {
  alignas(16) static char bytes[kNanBytes];
  if (bytes[0] == 0)
    memset(bytes, kNanByte, sizeof bytes);
  return bytes;
}

void check_global(const void *address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0)
    fault("misaligned read of %zu bytes at %p", bytes, address);
  if (!grid->is_mapped(address, bytes) &&
      reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(nans()) >= kNanBytes)
    fault("read of %zu bytes at %p, outside every allocation", bytes, address);
}

void griddep_wait() {
  running->has_awaited_previous_kernel = true;
}

void check_previous_kernel_awaited() {
  if (grid->starts_early && !running->has_awaited_previous_kernel)
    fault("reads the previous kernel's results without waiting for them");
}

Registration::Registration(const char *name, void (*entry)(const void *), size_t bytes) noexcept
    : HostKernel{name, entry, bytes, kernels} {
  kernels = this;
}

extern "C" const HostKernel *find_host_kernel(const char *variant) {
  const HostKernel *kernel = kernels;
  while (kernel != nullptr && strcmp(kernel->variant, variant) != 0)
    kernel = kernel->next;
  return kernel;
}

extern "C" const char *run_grid(const Grid *launched) {
  grid = launched;
  grid_size = {grid->blocks[0], grid->blocks[1], grid->blocks[2]};
  block_count = std::max(grid->cluster, 1U);
  warp_count = block_count * grid->threads / kLanes;
  if (grid->threads % kLanes != 0 || block_count > kMostBlocks ||
      warp_count * kLanes > kMostThreads)
    return "only whole warps, and clusters of up to 8 blocks and 4096 threads, are simulated";
  fault_text[0] = '\0';
  for (unsigned rank = 0; rank < block_count; ++rank) {
    void *memory = nullptr;
    if (posix_memalign(&memory, 128, grid->shared_bytes + (grid->shared_bytes == 0)) != 0)
      snprintf(fault_text, sizeof fault_text, "no host memory to stand for shared memory");
    blocks[rank].shared = static_cast<char *>(memory);
  }

  const uint64_t plane = uint64_t(grid_size.x) * (grid_size.y / block_count);
  for (uint64_t cluster = plane * grid_size.z; cluster-- > 0 && fault_text[0] == '\0';) {
    backwards = cluster % 2 != 0;
    run_cluster({unsigned(cluster % grid_size.x),
                 unsigned(cluster % plane / grid_size.x) * block_count, unsigned(cluster / plane)});
  }
  for (unsigned rank = 0; rank < block_count; ++rank)
    free(blocks[rank].shared);
  return fault_text[0] != '\0' ? fault_text : nullptr;
}

} // namespace sim
