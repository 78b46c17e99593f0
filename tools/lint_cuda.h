// What NVRTC has built in, as far as clang-tidy needs it to read kernels as CUDA.
#pragma once

#include <__clang_cuda_builtin_vars.h>

#include "../tests/sim/ptx/vectors.cuh"

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the names are CUDA's.
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __global__ __attribute__((global))
#define __constant__ __attribute__((constant))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __grid_constant__
#define __maxnreg__(registers)
#define __CUDACC_VER_MAJOR__ 0
#define __CUDACC_VER_MINOR__ 0

__device__ unsigned long __cvta_generic_to_shared(const void *pointer);
__device__ void *__cvta_shared_to_generic(unsigned long long address);
__device__ float __uint_as_float(unsigned bits);
__device__ unsigned __float_as_uint(float value);
__device__ int __popc(unsigned bits);
__device__ int __clz(int bits);

template <class T>
__device__ T __ldg(const T *address);

template <class T>
__device__ T __ldcg(const T *address);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp)

__device__ float fabsf(float value);
__device__ float fminf(float a, float b);
__device__ float fmaxf(float a, float b);
__device__ float fmaf(float a, float b, float c);

template <class T>
__device__ T min(T a, T b);

template <class T>
__device__ T max(T a, T b);
