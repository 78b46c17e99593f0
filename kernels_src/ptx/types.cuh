// Scalar types, and the qualifier of every device function. NVRTC brings no standard headers.
#pragma once

#define DEVICE __device__ __forceinline__

// For a long lambda, which the compiler might otherwise call. Asynchronous MMAs cannot cross a
// call.
#define INLINED __attribute__((always_inline))

using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// A byte address in the block's shared memory.
using SharedAddress = u32;

constexpr int kWarpLanes = 32;
