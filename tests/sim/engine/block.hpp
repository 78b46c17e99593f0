// The running block, as the host versions of the PTX wrappers see it.
#pragma once

#include <cstdint>

#include "engine/engine.h"

namespace sim {

constexpr unsigned kLanes = 32;

struct Index {
  unsigned x, y, z;
};

extern Index thread_index, block_index, grid_size;
extern const Grid *grid;

// Stops the grid.
[[noreturn]] void fault(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Waits for the warp's other lanes, which must bring the same operation. It then runs once, on
// the operands of all of them.
using WarpOperation = void (*)(void *const (&operands)[kLanes]);
void meet_warp(WarpOperation operation, void *operands);

void meet_block();
bool vote_in_block(bool vote); // which meets too
void meet_cluster();

// Arrives at a named barrier, which opens after so many arrivals.
void meet_at(int number, unsigned arrivals, bool waits);

// Both fault on an access that is out of bounds, or not aligned to its size.
char *shared_at(uint32_t address, size_t bytes);
void check_global(const void *address, size_t bytes);

// Global memory that belongs to the module, with all bits set.
constexpr size_t kNanBytes = 2048;
const char *nans();

// Asynchronous copies of up to 16 bytes; zeros unless `present`.
void start_copy(uint32_t target, const void *source, bool present, unsigned bytes);
void cp_async_commit();
void cp_async_wait(unsigned pending_groups);

// After a dependent launch, a thread must wait before it reads what the previous kernel wrote.
void griddep_wait();
void check_previous_kernel_awaited();

// Declared at namespace scope, it makes a variant known to find_host_kernel.
struct Registration : HostKernel {
  Registration(const char *name, void (*entry)(const void *), size_t bytes) noexcept;
  Registration(const Registration &) = delete; // the list holds its address
};

template <class Params>
Params parameter_of(void (*)(Params));

template <auto kKernel>
Registration register_kernel(const char *variant) noexcept {
  using Params = decltype(parameter_of(kKernel));
  return {variant,
          [](const void *params) {
            Params aligned;
            __builtin_memcpy(&aligned, params, sizeof aligned);
            kKernel(aligned);
          },
          sizeof(Params)};
}

} // namespace sim
