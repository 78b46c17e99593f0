// The headers of this folder stand in for those of kernels_src/ptx, which hold the contracts, when
// a kernel is compiled for the host. This one also supplies what NVRTC has built in.
#pragma once

#include <cstring>

#include "engine/block.hpp"
#include "ptx/vectors.cuh"

#define DEVICE inline
#define INLINED

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using SharedAddress = u32;

constexpr int kWarpLanes = sim::kLanes;

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are CUDA's.
#define __global__
#define __constant__
#define __grid_constant__
#define __maxnreg__(registers)
#define __CUDACC_VER_MAJOR__ 0
#define __CUDACC_VER_MINOR__ 0

inline float __uint_as_float(u32 bits) {
  return __builtin_bit_cast(float, bits);
}
inline u32 __float_as_uint(float value) {
  return __builtin_bit_cast(u32, value);
}
inline int __clz(int bits) {
  return bits == 0 ? 32 : __builtin_clz(u32(bits));
}
inline int __popc(u32 bits) {
  return __builtin_popcount(bits);
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

// Reading <cmath> would take a fifth of the time to compile a variant.
extern "C" {
float ceilf(float) noexcept;
float copysignf(float, float) noexcept;
float cosf(float) noexcept;
double exp2(double) noexcept;
float exp2f(float) noexcept;
float fabsf(float) noexcept;
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float log2f(float) noexcept;
float nearbyintf(float) noexcept;
double rint(double) noexcept;
float sinf(float) noexcept;
float sqrtf(float) noexcept;
}

static constexpr const sim::Index &threadIdx = sim::thread_index;
static constexpr const sim::Index &blockIdx = sim::block_index;
static constexpr const sim::Index &gridDim = sim::grid_size;

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
