#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline void prefetch_line(const void *address) {
  sim::check_global(address, 1);
}

} // namespace ptx
