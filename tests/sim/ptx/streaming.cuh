#pragma once

#include "ptx/memory.cuh"

namespace ptx {

inline void load_ahead(uint4 &value, const void *address, bool present) {
  if (present)
    value = load_constant(static_cast<const uint4 *>(address));
}

inline void load_streaming(uint4 &value, const void *address, bool present) {
  load_ahead(value, address, present);
}

inline void load_once(uint4 &value, const void *address, bool present) {
  load_ahead(value, address, present);
}

template <class T>
void load_ahead(u32 &value, const T *address, bool present) {
  if (present)
    value = load_constant(address);
}

inline void load_lines_once(uint4 &value, const void *address, bool present) {
  load_ahead(value, address, present);
}

} // namespace ptx
