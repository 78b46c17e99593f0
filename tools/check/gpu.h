/* The harness's own hold on the GPU: what a serving runtime would do around the library. */
#pragma once

#include <stdbool.h>

#include "check/gpu_abi.h"
#include "check/sim_control.h"
#include "cubinet/cubinet.h"

typedef struct Gpu {
  DRIVER_FUNCTIONS(DRIVER_MEMBER)
  HARNESS_FUNCTIONS(DRIVER_MEMBER)
  TIMING_FUNCTIONS(DRIVER_MEMBER)
  const SimControl *sim; /* null on a real driver */
  bool is_slow;          /* simulated, or under a sanitizer: the checks keep to their small cases */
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

/* The harness's own kernels are PTX, so that they run on any GPU and stay out of the table. */
DriverFunction load_ptx(const char *ptx, const char *entry);

/* The same, for one that must share its SMs with the library's kernels. */
DriverFunction load_companion(const char *ptx, const char *entry);

/* What is queued on gpu.stream between these two becomes a graph. */
void begin_capture(void);
DriverGraphExec end_capture(void);
