// What NVRTC has built in, as far as clang-tidy needs it to read kernels_src/ptx.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are CUDA's.
#define __device__ __attribute__((device))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))

__device__ unsigned long __cvta_generic_to_shared(const void *pointer);

template <class T>
__device__ T __ldg(const T *address);

template <class T>
__device__ T __ldcg(const T *address);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)
