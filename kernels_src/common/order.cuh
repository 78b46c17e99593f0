// Floats as integers that sort in the same order, with NaN on top and both zeros equal.
#pragma once

#include "ptx/types.cuh"

DEVICE u32 key_of(float value) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);
  return (bits & 0x7fffffff) > 0x7f800000 ? ~0U : bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float value_of(u32 key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}
