// Hints to L2 that each lane gives for itself. prefetch_l2 (launch.cuh) takes a lane at a time.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Like that, it is safe before the wait for the previous kernel.
DEVICE void prefetch_line(const void *address, bool present = true) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(address),
               "r"(u32(present)));
}

} // namespace ptx
