#pragma once

#include "ptx/launch.cuh"

namespace ptx {

inline void prefetch_line(const void *address) {
  prefetch_l2(address, 16);
}

} // namespace ptx
