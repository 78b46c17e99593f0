/* The harness's own hold on the GPU: what a serving runtime would do around the library. */
#ifndef CUBINET_HARNESS_GPU_H
#define CUBINET_HARNESS_GPU_H

#include <stdbool.h>

#include "cubinet/cubinet.h"
#include "driver_abi.h"

typedef struct CUgraph_st *DriverGraph;
typedef struct CUgraphExec_st *DriverGraphExec;
typedef struct CUevent_st *DriverEvent;

/* clang-format off */
#define HARNESS_FUNCTIONS(X)                                                                       \
  X(cuCtxCreate_v2, DriverContext *, unsigned, int)                                                \
  X(cuCtxDestroy_v2, DriverContext)                                                                \
  X(cuCtxSetCurrent, DriverContext)                                                                \
  X(cuDevicePrimaryCtxReset_v2, int)                                                               \
  X(cuMemAlloc_v2, DriverAddress *, size_t)                                                        \
  X(cuMemFree_v2, DriverAddress)                                                                   \
  X(cuMemcpyHtoD_v2, DriverAddress, const void *, size_t)                                          \
  X(cuMemcpyDtoH_v2, void *, DriverAddress, size_t)                                                \
  X(cuMemcpyDtoD_v2, DriverAddress, DriverAddress, size_t)                                         \
  X(cuMemsetD8_v2, DriverAddress, unsigned char, size_t)                                           \
  X(cuStreamCreate, DriverStream *, unsigned)                                                      \
  X(cuStreamDestroy_v2, DriverStream)                                                              \
  X(cuStreamSynchronize, DriverStream)                                                             \
  X(cuStreamBeginCapture_v2, DriverStream, unsigned)                                               \
  X(cuStreamEndCapture, DriverStream, DriverGraph *)                                               \
  X(cuGraphInstantiateWithFlags, DriverGraphExec *, DriverGraph, unsigned long long)               \
  X(cuGraphLaunch, DriverGraphExec, DriverStream)                                                  \
  X(cuGraphDestroy, DriverGraph)                                                                   \
  X(cuGraphExecDestroy, DriverGraphExec)                                                           \
  X(cuEventCreate, DriverEvent *, unsigned)                                                        \
  X(cuEventRecord, DriverEvent, DriverStream)                                                      \
  X(cuEventElapsedTime, float *, DriverEvent, DriverEvent)                                         \
  X(cuEventDestroy_v2, DriverEvent)
/* clang-format on */

typedef struct Gpu {
  DRIVER_FUNCTIONS(DRIVER_MEMBER)
  HARNESS_FUNCTIONS(DRIVER_MEMBER)
  cubinet_device device;
  int handle;
  DriverContext context; /* the primary one */
  DriverStream stream;   /* ordered with the default stream, which the copies use */
} Gpu;

extern Gpu gpu;

/* Makes the first GPU's primary context current. False, with cubinet_last_error, if there is no
 * driver or no GPU. */
bool open_gpu(void);

/* Retains the primary context and creates the stream; again after a reset. */
void start_context(void);

/* Ends the process with status 1: for failures of the harness, and faults that ruin a context. */
_Noreturn void give_up(const char *format, ...) __attribute__((format(printf, 1, 2)));

void require_success(const char *function, DriverResult result);
#define GPU_CALL(function, ...) require_success(#function, gpu.function(__VA_ARGS__))

/* Zeroed host memory. */
void *allocate(size_t count, size_t size);

/* What is queued on gpu.stream between these two becomes a graph. */
void begin_capture(void);
DriverGraphExec end_capture(void);

#endif
