#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline int atom_shared_add_one(SharedAddress counter) {
  return (*reinterpret_cast<int *>(sim::shared_at(counter, sizeof(int))))++;
}

} // namespace ptx
