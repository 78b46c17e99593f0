#include "check/gpu.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check/watchdog.h"

Gpu gpu;

void give_up(const char *format, ...) {
  fflush(stdout);
  char reason[1024];
  va_list values;
  va_start(values, format);
  vsnprintf(reason, sizeof reason, format, values);
  va_end(values);
  fprintf(stderr, "%s: %s\n", program_invocation_short_name, reason);
  fail_watched(reason);
  exit(1);
}

void require_success(const char *function, DriverResult result) {
  const char *name = NULL;
  if (result != DRIVER_SUCCESS && gpu.cuGetErrorName(result, &name) == DRIVER_SUCCESS)
    give_up("%s failed with %s", function, name);
  if (result != DRIVER_SUCCESS)
    give_up("%s failed with error %u", function, result);
}

void *allocate(size_t count, size_t size) {
  void *block = calloc(count > 0 ? count : 1, size);
  if (block == NULL)
    give_up("no host memory for %zu items of %zu bytes", count, size);
  return block;
}

static void bind_function(void *library, const char *name, void *slot) {
  void *address = dlsym(library, name);
  if (address == NULL)
    give_up("the driver has no %s", name);
  memcpy(slot, &address, sizeof address);
}

void start_context(void) {
  GPU_CALL(cuDevicePrimaryCtxRetain, &gpu.context, gpu.handle);
  GPU_CALL(cuCtxSetCurrent, gpu.context);
  GPU_CALL(cuStreamCreate, &gpu.stream, 0);
}

bool open_gpu(void) {
  gpu.device.size = sizeof gpu.device;
  const cubinet_status status = cubinet_device_query(0, &gpu.device);
  if (status == CUBINET_NO_DRIVER)
    return false;
  if (status != CUBINET_OK)
    give_up("%s", cubinet_last_error());
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define BIND_FUNCTION(name, ...) bind_function(library, #name, &gpu.name);
  DRIVER_FUNCTIONS(BIND_FUNCTION)
  HARNESS_FUNCTIONS(BIND_FUNCTION)
  gpu.sim = dlsym(library, SIM_CONTROL_SYMBOL);
  gpu.is_slow |= gpu.sim != NULL;
  if (gpu.sim == NULL) {
    TIMING_FUNCTIONS(BIND_FUNCTION)
  }
  GPU_CALL(cuDeviceGet, &gpu.handle, 0);
  start_context();
  return true;
}

DriverFunction load_ptx(const char *ptx, const char *entry) {
  DriverModule module = NULL;
  DriverFunction function = NULL;
  GPU_CALL(cuModuleLoadData, &module, ptx);
  GPU_CALL(cuModuleGetFunction, &function, module, entry);
  return function;
}

/* An SM changes its split between L1 and shared memory only while it is idle. So a kernel that
 * asked for a large L1 would keep the library's off its SM. */
DriverFunction load_companion(const char *ptx, const char *entry) {
  enum { PREFERRED_SHARED_MEMORY_CARVEOUT = 9, PERCENT = 100 };
  DriverFunction function = load_ptx(ptx, entry);
  GPU_CALL(cuFuncSetAttribute, function, PREFERRED_SHARED_MEMORY_CARVEOUT, PERCENT);
  return function;
}

void begin_capture(void) {
  enum { GLOBAL_MODE = 0 }; /* the strictest: any unsafe call ruins the capture */
  GPU_CALL(cuStreamBeginCapture_v2, gpu.stream, GLOBAL_MODE);
}

DriverGraphExec end_capture(void) {
  DriverGraph graph = NULL;
  DriverGraphExec executable = NULL;
  GPU_CALL(cuStreamEndCapture, gpu.stream, &graph);
  GPU_CALL(cuGraphInstantiateWithFlags, &executable, graph, 0);
  GPU_CALL(cuGraphDestroy, graph);
  return executable;
}
