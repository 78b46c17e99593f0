// Tensor memory, with its loads, stores and fences. A block has at most one allocation. That is not
// at column 0, and starts as NaN.
#include <cstring>
#include <vector>

#include "engine/blackwell.hpp"
#include "ptx/sm100/tcgen05.cuh"

namespace sim {
namespace {

constexpr unsigned kColumns = 512;

struct {
  u32 cells[kTensorLanes][kColumns];
  unsigned first, count;
  bool may_allocate;
} memory;

struct Access {
  void *target;
  u32 address, value;
};

std::vector<Access> loads[kMostThreads], stores[kMostThreads];

u32 &own_cell(u32 address) {
  const unsigned first_lane = thread_index.x % kTensorLanes / kLanes * kLanes;
  if (address >> 16 != first_lane)
    fault("this warp reaches tensor memory from lane %u on, not %u", first_lane, address >> 16);
  return *tensor_cells(first_lane + thread_index.x % kLanes, address & 0xffff, 1);
}

void start_access(std::vector<Access> &queue, const char *instruction, Access access) {
  check_fenced(instruction);
  if (queue.empty())
    note_form(instruction);
  running->has_unfenced_tensor_access = true;
  queue.push_back(access);
}

struct Allocation {
  u32 address, columns;
};

// Runs kAction once for the warp, whose lanes must agree.
template <void (*kAction)(Allocation)>
void as_warp(const char *instruction, Allocation own) {
  note_form(instruction);
  meet_warp(
      [](void *const(&lanes)[kLanes]) {
        for (const void *lane : lanes)
          if (memcmp(lane, lanes[0], sizeof(Allocation)) != 0)
            fault("the lanes of a warp differ on their tensor memory");
        kAction(*static_cast<Allocation *>(lanes[0]));
      },
      &own);
}

void allocate(Allocation wanted) {
  const u32 count = wanted.columns;
  if (grid->target / 10 != 10 || grid->cluster > 1)
    fault("tensor memory is simulated only for single blocks on sm_100 and sm_103");
  if (!memory.may_allocate || memory.count != 0)
    fault("tensor memory is allocated twice, or after the permit was given up");
  if (count < 32 || count > kColumns || (count & (count - 1)) != 0)
    fault("%u columns of tensor memory cannot be allocated", count);
  memory.first = kColumns - count;
  memory.count = count;
  for (auto &lane : memory.cells)
    memset(lane + memory.first, kNanByte, sizeof(u32) * count);
  memcpy(shared_at(wanted.address, sizeof(u32)), &memory.first, sizeof(u32));
}

void relinquish(Allocation) {
  memory.may_allocate = false;
}

void release(Allocation given) {
  if (given.address != memory.first || given.columns != memory.count)
    fault("the tensor memory to free is not what was allocated");
  if (has_pending_tensor_work())
    fault("tensor memory is freed before its MMAs have been waited for");
  memory.count = 0;
}

} // namespace

void reset_tensor_memory() {
  memory.count = 0;
  memory.may_allocate = true;
  reset_tensor_work();
}

void reset_tensor_accesses(const Thread &thread) {
  loads[thread.number].clear();
  stores[thread.number].clear();
}

void check_tensor_memory_freed() {
  if (memory.count != 0)
    fault("the block ends without freeing its tensor memory");
}

u32 *tensor_cells(unsigned lane, unsigned first_column, unsigned count) {
  if (first_column < memory.first || first_column + count > memory.first + memory.count)
    fault("column %u of tensor memory is not allocated", first_column);
  return &memory.cells[lane][first_column];
}

void check_fenced(const char *instruction) {
  if (running->has_synchronised)
    fault("no tcgen05.fence::after_thread_sync between a barrier and %s", instruction);
}

void start_tensor_load(void *target, u32 address) {
  memset(target, kNanByte, sizeof(u32));
  start_access(loads[running->number], "tcgen05.ld.32x32b", {target, address, own_cell(address)});
}

void start_tensor_store(u32 address, u32 value) {
  own_cell(address) = ~0U;
  start_access(stores[running->number], "tcgen05.st.32x32b", {nullptr, address, value});
}

void await_tensor_loads() {
  for (const Access &load : loads[running->number])
    memcpy(load.target, &load.value, sizeof load.value);
  loads[running->number].clear();
}

void await_tensor_stores() {
  for (const Access &store : stores[running->number])
    own_cell(store.address) = store.value;
  stores[running->number].clear();
}

} // namespace sim

namespace ptx {

using namespace sim;

void tcgen05_alloc(SharedAddress result, u32 columns) {
  as_warp<allocate>("tcgen05.alloc", {result, columns});
}

void tcgen05_relinquish() {
  as_warp<relinquish>("tcgen05.relinquish_alloc_permit", {});
}

void tcgen05_dealloc(u32 address, u32 columns) {
  check_fenced("tcgen05.dealloc");
  as_warp<release>("tcgen05.dealloc", {address, columns});
}

void tcgen05_fence_before() {
  running->has_unfenced_tensor_access = false;
}

void tcgen05_fence_after() {
  running->has_synchronised = false;
}

} // namespace ptx
