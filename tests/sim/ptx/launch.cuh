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

inline void prefetch_l2(const void *address, u32 bytes) {
  if (bytes == 0 || bytes % 16 != 0)
    sim::fault("a prefetch of %u bytes", bytes);
  sim::check_global(address, 16);
  sim::check_global(static_cast<const char *>(address) + bytes - 16, 16);
}

} // namespace ptx
