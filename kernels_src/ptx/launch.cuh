// Programmatic dependent launch. Before sm_90 kernels of a stream never overlap, so these calls
// are empty there.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

constexpr bool kHasDependentLaunch = __CUDA_ARCH__ >= 900;

// Lets the next kernel start, once every block of this one has made the call or exited.
DEVICE void griddep_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when the previous kernel has finished and its writes are visible.
DEVICE void griddep_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts these bytes on their way to L2. That is safe before the wait, whoever writes them, since
// all writes pass through L2. Address and size are multiples of 16.
DEVICE void prefetch_l2([[maybe_unused]] const void *address, [[maybe_unused]] u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes) : "memory");
#endif
}

} // namespace ptx
