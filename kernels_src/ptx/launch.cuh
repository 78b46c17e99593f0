// Programmatic dependent launch. Before sm_90 kernels of a stream never overlap, so both calls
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

} // namespace ptx
