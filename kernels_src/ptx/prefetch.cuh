// Hints to L2 that each lane gives for itself. prefetch_l2 (launch.cuh) takes a lane at a time.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE void prefetch_line(const void *address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

} // namespace ptx
