/* The driver functions that tests call, beyond those of the loader. */
#pragma once

#include "driver_abi.h"

typedef struct CUgraph_st *DriverGraph;
typedef struct CUgraphExec_st *DriverGraphExec;
typedef struct CUevent_st *DriverEvent;
typedef struct CUgreenCtx_st *DriverGreenContext;
typedef struct CUdevResourceDesc_st *DriverResourceList;

typedef struct DriverResource {
  _Alignas(8) char opaque[96];
  unsigned sm_count;
  char rest[44];
} DriverResource;

/* clang-format off */
#define HARNESS_FUNCTIONS(X)                                                                       \
  X(cuCtxCreate_v2, DriverContext *, unsigned, int)                                                \
  X(cuCtxDestroy_v2, DriverContext)                                                                \
  X(cuCtxSetCurrent, DriverContext)                                                                \
  X(cuDevicePrimaryCtxReset_v2, int)                                                               \
  X(cuMemAlloc_v2, DriverAddress *, size_t)                                                        \
  X(cuMemAllocAsync, DriverAddress *, size_t, DriverStream)                                        \
  X(cuMemFree_v2, DriverAddress)                                                                   \
  X(cuMemGetInfo_v2, size_t *, size_t *)                                                           \
  X(cuMemcpyHtoD_v2, DriverAddress, const void *, size_t)                                          \
  X(cuMemcpyDtoD_v2, DriverAddress, DriverAddress, size_t)                                         \
  X(cuMemsetD8_v2, DriverAddress, unsigned char, size_t)                                           \
  X(cuStreamCreate, DriverStream *, unsigned)                                                      \
  X(cuStreamDestroy_v2, DriverStream)                                                              \
  X(cuStreamBeginCapture_v2, DriverStream, unsigned)                                               \
  X(cuStreamEndCapture, DriverStream, DriverGraph *)                                               \
  X(cuGraphInstantiateWithFlags, DriverGraphExec *, DriverGraph, unsigned long long)               \
  X(cuGraphLaunch, DriverGraphExec, DriverStream)                                                  \
  X(cuGraphDestroy, DriverGraph)                                                                   \
  X(cuGraphExecDestroy, DriverGraphExec)

/* The simulated driver has none of these. */
#define TIMING_FUNCTIONS(X)                                                                        \
  X(cuEventCreate, DriverEvent *, unsigned)                                                        \
  X(cuEventRecord, DriverEvent, DriverStream)                                                      \
  X(cuEventElapsedTime, float *, DriverEvent, DriverEvent)                                         \
  X(cuEventDestroy_v2, DriverEvent)                                                                \
  X(cuMemcpyDtoDAsync_v2, DriverAddress, DriverAddress, size_t, DriverStream)

/* Nor these, which came with CUDA 12.4. */
#define GREEN_FUNCTIONS(X)                                                                         \
  X(cuDeviceGetDevResource, int, DriverResource *, unsigned)                                       \
  X(cuDevSmResourceSplitByCount, DriverResource *, unsigned *, const DriverResource *,             \
    DriverResource *, unsigned, unsigned)                                                          \
  X(cuDevResourceGenerateDesc, DriverResourceList *, DriverResource *, unsigned)                   \
  X(cuGreenCtxCreate, DriverGreenContext *, DriverResourceList, int, unsigned)                     \
  X(cuCtxFromGreenCtx, DriverContext *, DriverGreenContext)
/* clang-format on */
