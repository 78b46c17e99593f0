// cp.async. A copy's target holds NaN from its start until a wait that covers it.
#include <cstring>

#include "engine/state.hpp"

namespace sim {
namespace {

constexpr unsigned kMostCopies = 256; // in flight, for one thread

struct Copy {
  const void *source;
  uint32_t target;
  unsigned bytes;
  unsigned group;
};

struct Queue {
  unsigned started, landed, open_group;
  Copy copies[kMostCopies];
} queues[kMostThreads];

} // namespace

void reset_copies(const Thread &thread) {
  Queue &queue = queues[thread.number];
  queue.started = queue.landed = queue.open_group = 0;
}

void start_copy(uint32_t target, const void *source, bool present, unsigned bytes) {
  Queue &queue = queues[running->number];
  if (queue.started - queue.landed == kMostCopies)
    fault("more than %u copies are in flight", kMostCopies);
  if (present)
    check_global(source, bytes);
  if (present && grid->copied_bytes != nullptr)
    *grid->copied_bytes += bytes;
  memset(shared_at(target, bytes), kNanByte, bytes);
  queue.copies[queue.started++ % kMostCopies] = {present ? source : nullptr, target, bytes,
                                                 queue.open_group};
}

unsigned started_copies(const Thread &thread) {
  return queues[thread.number].started;
}

void land_copies(const Thread &thread, unsigned count) {
  static const char zeros[16] = {};
  for (Queue &queue = queues[thread.number]; queue.landed < count; ++queue.landed) {
    const Copy &copy = queue.copies[queue.landed % kMostCopies];
    memcpy(thread.block->shared + copy.target, copy.source != nullptr ? copy.source : zeros,
           copy.bytes);
    note_generic_write(*thread.block, copy.target);
  }
}

void cp_async_commit() {
  ++queues[running->number].open_group;
}

void cp_async_wait(unsigned pending_groups) {
  const Queue &queue = queues[running->number];
  unsigned count = queue.landed;
  while (count != queue.started &&
         queue.copies[count % kMostCopies].group + pending_groups < queue.open_group)
    ++count;
  land_copies(*running, count);
}

} // namespace sim
