// Each thread of a block is a fiber. A warp runs on until it meets a block barrier, so warps are
// as far apart as the barriers allow and a missing one shows. Every other block takes its warps
// from last to first, and blocks themselves run from last to first.
#include "engine/block.hpp"

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "engine/fiber.hpp"

namespace sim {

Index thread_index, block_index, grid_size;
const Grid *grid;

namespace {

constexpr unsigned kMostThreads = 1024;
constexpr unsigned kMostCopies = 256; // in flight, for one thread
constexpr int kNanByte = 0xff;

struct Copy {
  const void *source;
  uint32_t target;
  unsigned bytes;
  unsigned group;
};

struct Progress {
  unsigned started_copies, landed_copies, open_group;
  bool awaited_previous_kernel;
};

struct Thread {
  Fiber fiber;
  Progress progress;
  Copy copies[kMostCopies];
};

// The masks have a bit for each lane.
struct Warp {
  uint32_t runnable, at_operation, at_barrier;
  WarpOperation operation;
  void *operands[kLanes];
};

const HostKernel *kernels;
Fiber host;
Thread threads[kMostThreads];
Warp warps[kMostThreads / kLanes];
unsigned warp_count, living_threads, threads_at_barrier;
bool backwards;
char *shared;
char fault_text[400];

Thread &own_thread() {
  return threads[thread_index.x];
}
Warp &own_warp() {
  return warps[thread_index.x / kLanes];
}
uint32_t own_bit() {
  return 1U << thread_index.x % kLanes;
}

[[noreturn]] void return_to_host() {
  own_thread().fiber.switch_to(host);
  abort();
}

// Suspends the running thread until another makes it runnable.
void suspend() {
  Thread &self = own_thread();
  unsigned warp = thread_index.x / kLanes;
  warps[warp].runnable &= ~own_bit();
  for (unsigned tried = 0; warps[warp].runnable == 0; ++tried) {
    if (tried == warp_count)
      fault("deadlock: some lanes wait at a warp operation or a barrier that others never reach");
    warp = (warp + (backwards ? warp_count - 1 : 1)) % warp_count;
  }
  thread_index.x = warp * kLanes + unsigned(__builtin_ctz(warps[warp].runnable));
  self.fiber.switch_to(own_thread().fiber);
}

// Threads that have exited do not hold a barrier up.
bool release_barrier() {
  if (threads_at_barrier < living_threads)
    return false;
  threads_at_barrier = 0;
  for (unsigned i = 0; i < warp_count; ++i) {
    warps[i].runnable |= warps[i].at_barrier;
    warps[i].at_barrier = 0;
  }
  return true;
}

void thread_body() {
  grid->kernel->run(grid->params);
  if (--living_threads == 0)
    return_to_host();
  release_barrier();
  suspend();
}

void run_block() {
  memset(shared, kNanByte, grid->shared_bytes);
  living_threads = grid->threads;
  threads_at_barrier = 0;
  for (unsigned i = 0; i < warp_count; ++i)
    warps[i] = {~0U, 0, 0, nullptr, {}};
  for (unsigned i = 0; i < grid->threads; ++i) {
    threads[i].progress = {};
    threads[i].fiber.start(thread_body);
  }
  thread_index = {backwards ? grid->threads - kLanes : 0, 0, 0};
  host.switch_to(own_thread().fiber);
}

} // namespace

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
  Warp &warp = own_warp();
  if (warp.at_operation != 0 && warp.operation != operation)
    fault("the lanes of a warp are at different warp operations");
  warp.operation = operation;
  warp.operands[thread_index.x % kLanes] = operands;
  warp.at_operation |= own_bit();
  if (warp.at_operation != ~0U)
    return suspend();
  operation(warp.operands);
  warp.at_operation = 0;
  warp.runnable = ~0U;
}

void meet_block() {
  own_warp().at_barrier |= own_bit();
  ++threads_at_barrier;
  if (!release_barrier())
    suspend();
}

char *shared_at(uint32_t address, size_t bytes) {
  if (address + bytes > grid->shared_bytes || (bytes != 0 && address % bytes != 0))
    fault("bad access of %zu bytes at %u, in %zu bytes of shared memory", bytes, address,
          grid->shared_bytes);
  return shared + address;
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

void start_copy(uint32_t target, const void *source, bool present, unsigned bytes) {
  Progress &progress = own_thread().progress;
  if (progress.started_copies - progress.landed_copies == kMostCopies)
    fault("more than %u copies are in flight", kMostCopies);
  if (present)
    check_global(source, bytes);
  memset(shared_at(target, bytes), kNanByte, bytes);
  own_thread().copies[progress.started_copies++ % kMostCopies] = {
      present ? source : nullptr, target, bytes, progress.open_group};
}

void commit_copies() {
  ++own_thread().progress.open_group;
}

void await_copies(unsigned pending_groups) {
  static const char zeros[16] = {};
  Progress &progress = own_thread().progress;
  for (; progress.landed_copies != progress.started_copies; ++progress.landed_copies) {
    const Copy &copy = own_thread().copies[progress.landed_copies % kMostCopies];
    if (copy.group + pending_groups >= progress.open_group)
      break;
    memcpy(shared + copy.target, copy.source != nullptr ? copy.source : zeros, copy.bytes);
  }
}

void await_previous_kernel() {
  own_thread().progress.awaited_previous_kernel = true;
}

void check_previous_kernel_awaited() {
  if (grid->starts_early && !own_thread().progress.awaited_previous_kernel)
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
  warp_count = grid->threads / kLanes;
  if (grid->threads % kLanes != 0 || grid->threads > kMostThreads)
    return "only blocks of up to 32 whole warps are simulated";
  void *memory = nullptr;
  if (posix_memalign(&memory, 128, grid->shared_bytes + (grid->shared_bytes == 0)) != 0)
    return "no host memory to stand for shared memory";
  shared = static_cast<char *>(memory);

  fault_text[0] = '\0';
  const uint64_t plane = uint64_t(grid_size.x) * grid_size.y;
  for (uint64_t block = plane * grid_size.z; block-- > 0 && fault_text[0] == '\0';) {
    block_index = {unsigned(block % grid_size.x), unsigned(block % plane / grid_size.x),
                   unsigned(block / plane)};
    backwards = block % 2 != 0;
    run_block();
  }
  free(shared);
  return fault_text[0] != '\0' ? fault_text : nullptr;
}

} // namespace sim
