#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Only a kernel's traits depend on this, and the loader has those from the real cubin.
constexpr bool kHasDependentLaunch = true;

inline void allow_next_kernel() {}

inline void await_previous_kernel() {
  if (sim::grid->target >= 90)
    sim::await_previous_kernel();
}

} // namespace ptx
