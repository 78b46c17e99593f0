/* The part of the CUDA driver's binary interface that the loader uses, so that building needs no
 * CUDA header. tests/unit/driver_abi_test.c compares it with cuda.h.
 *
 * Functions are found by their exported names. Unlike cuda.h's macros, each of those keeps one
 * signature for good, and means the legacy default stream. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef unsigned DriverResult;
typedef unsigned long long DriverAddress;
typedef struct CUctx_st *DriverContext;
typedef struct CUmod_st *DriverModule;
typedef struct CUfunc_st *DriverFunction;
typedef struct CUstream_st *DriverStream;
typedef struct CUtensorMap_st DriverTensorMap;

/* X(name, value): DRIVER_name here is CUDA_name in cuda.h. */
#define DRIVER_RESULTS(X)                                                                          \
  X(SUCCESS, 0)                                                                                    \
  X(ERROR_INVALID_VALUE, 1)                                                                        \
  X(ERROR_OUT_OF_MEMORY, 2)                                                                        \
  X(ERROR_INVALID_IMAGE, 200)                                                                      \
  X(ERROR_INVALID_CONTEXT, 201)                                                                    \
  X(ERROR_NO_BINARY_FOR_GPU, 209)                                                                  \
  X(ERROR_INVALID_PTX, 218)                                                                        \
  X(ERROR_UNSUPPORTED_PTX_VERSION, 222)                                                            \
  X(ERROR_INVALID_SOURCE, 300)                                                                     \
  X(ERROR_CONTEXT_IS_DESTROYED, 709)

/* X(name, value): DRIVER_name here is CU_name in cuda.h. */
#define DRIVER_CONSTANTS(X)                                                                        \
  X(DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                                                     \
  X(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                                                 \
  X(DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                                                 \
  X(DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 81)                                     \
  X(DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                                        \
  X(FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                                               \
  X(POINTER_ATTRIBUTE_CONTEXT, 1)                                                                  \
  X(POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9)                                                           \
  X(LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, 4)                                                         \
  X(LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                                         \
  X(TENSOR_MAP_DATA_TYPE_UINT8, 0)                                                                 \
  X(TENSOR_MAP_DATA_TYPE_UINT16, 1)                                                                \
  X(TENSOR_MAP_INTERLEAVE_NONE, 0)                                                                 \
  X(TENSOR_MAP_SWIZZLE_128B, 3)                                                                    \
  X(TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                                            \
  X(TENSOR_MAP_L2_PROMOTION_L2_256B, 3)                                                            \
  X(TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

#define DRIVER_ENUMERATOR(name, value) DRIVER_##name = (value),
enum { DRIVER_RESULTS(DRIVER_ENUMERATOR) DRIVER_CONSTANTS(DRIVER_ENUMERATOR) };

/* Null, and the handles 1 and 2, name default streams of whichever context is current. */
enum { DRIVER_LAST_DEFAULT_STREAM = 2 };

typedef struct DriverLaunchAttribute {
  unsigned id;
  _Alignas(8) int value[16];
} DriverLaunchAttribute;

typedef struct DriverLaunchConfig {
  unsigned grid[3];
  unsigned block[3];
  unsigned shared_bytes;
  DriverStream stream;
  DriverLaunchAttribute *attributes;
  unsigned attribute_count;
} DriverLaunchConfig;

/* X(name, parameter types...). Every driver for CUDA 12 or later has them all. */
/* clang-format off */
#define DRIVER_FUNCTIONS(X)                                                                        \
  X(cuInit, unsigned)                                                                              \
  X(cuDriverGetVersion, int *)                                                                     \
  X(cuGetErrorName, DriverResult, const char **)                                                   \
  X(cuDeviceGetCount, int *)                                                                       \
  X(cuDeviceGet, int *, int)                                                                       \
  X(cuDeviceGetName, char *, int, int)                                                             \
  X(cuDeviceGetAttribute, int *, unsigned, int)                                                    \
  X(cuDevicePrimaryCtxGetState, int, unsigned *, int *)                                            \
  X(cuDevicePrimaryCtxRetain, DriverContext *, int)                                                \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                             \
  X(cuCtxGetCurrent, DriverContext *)                                                              \
  X(cuCtxGetId, DriverContext, unsigned long long *)                                               \
  X(cuCtxGetDevice, int *)                                                                         \
  X(cuCtxPushCurrent_v2, DriverContext)                                                            \
  X(cuCtxPopCurrent_v2, DriverContext *)                                                           \
  X(cuStreamGetCtx, DriverStream, DriverContext *)                                                 \
  X(cuMemcpyDtoH_v2, void *, DriverAddress, size_t)                                                \
  X(cuStreamSynchronize, DriverStream)                                                             \
  X(cuPointerGetAttribute, void *, unsigned, DriverAddress)                                        \
  X(cuModuleLoadData, DriverModule *, const void *)                                                \
  X(cuModuleUnload, DriverModule)                                                                  \
  X(cuModuleGetFunction, DriverFunction *, DriverModule, const char *)                             \
  X(cuFuncSetAttribute, DriverFunction, unsigned, int)                                             \
  X(cuOccupancyMaxPotentialClusterSize, int *, DriverFunction, const DriverLaunchConfig *)         \
  X(cuTensorMapEncodeTiled, DriverTensorMap *, unsigned, uint32_t, void *, const uint64_t *,       \
    const uint64_t *, const uint32_t *, const uint32_t *, unsigned, unsigned, unsigned, unsigned)  \
  X(cuLaunchKernel, DriverFunction, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,    \
    unsigned, DriverStream, void **, void **)                                                      \
  X(cuLaunchKernelEx, const DriverLaunchConfig *, DriverFunction, void **, void **)
/* clang-format on */

/* Declares one of such a list as a member of a struct of pointers. */
#define DRIVER_MEMBER(name, ...) DriverResult (*(name))(__VA_ARGS__);
