#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Only a kernel's traits depend on this, and the loader has those from the real cubin.
constexpr bool kHasDependentLaunch = true;

inline void griddep_launch_dependents() {}

inline void griddep_wait() {
  if (sim::grid->target >= 90)
    sim::griddep_wait();
}

} // namespace ptx
