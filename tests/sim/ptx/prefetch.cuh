#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void prefetch_line(const void *address, bool present = true) {
  if (present)
    sim::check_global(address, 1);
}

} // namespace ptx
