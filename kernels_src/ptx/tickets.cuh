// A counter in shared memory.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// Adds one to it, and returns what it held.
DEVICE int atom_shared_add_one(SharedAddress counter) {
  int ticket;
  asm volatile("atom.shared.add.s32 %0, [%1], 1;" : "=r"(ticket) : "r"(counter) : "memory");
  return ticket;
}

} // namespace ptx
