/* A context and device memory, straight from the driver, so that an example needs no CUDA toolkit.
 * With the CUDA runtime these are cudaSetDevice, cudaMalloc, cudaMemcpy and
 * cudaDeviceSynchronize. */
#ifndef CUBINET_EXAMPLES_TINY_RUNTIME_H
#define CUBINET_EXAMPLES_TINY_RUNTIME_H

#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static struct {
  void *driver;
  char device_name[100];
  bool is_simulated;
} runtime;

static _Noreturn void fail(const char *message) {
  fprintf(stderr, "error: %s\n", message);
  exit(1);
}

#define CALL_DRIVER(name, parameter_types, ...)                                                    \
  do {                                                                                             \
    unsigned(*function) parameter_types = NULL; /* NOLINT(bugprone-macro-parentheses) */           \
    *(void **)&function = dlsym(runtime.driver, name);                                             \
    if (function == NULL || function(__VA_ARGS__) != 0)                                            \
      fail("the NVIDIA driver's " name " failed");                                                 \
  } while (0)

static void start_runtime(void) {
  runtime.driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (runtime.driver == NULL)
    fail("the NVIDIA driver (libcuda.so.1) was not found");
  void *context = NULL;
  CALL_DRIVER("cuInit", (unsigned), 0);
  CALL_DRIVER("cuDevicePrimaryCtxRetain", (void **, int), &context, 0);
  CALL_DRIVER("cuCtxSetCurrent", (void *), context);
  CALL_DRIVER("cuDeviceGetName", (char *, int, int), runtime.device_name,
              sizeof runtime.device_name, 0);
  runtime.is_simulated = strncmp(runtime.device_name, "Simulated", 9) == 0;
}

static void *host_memory(size_t bytes) {
  void *block = calloc(1, bytes);
  if (block == NULL)
    fail("out of host memory");
  return block;
}

static void *device_memory(size_t bytes) {
  void *block = NULL;
  if (bytes > 0)
    CALL_DRIVER("cuMemAlloc_v2", (void **, size_t), &block, bytes);
  return block;
}

static void synchronise(void) {
  CALL_DRIVER("cuStreamSynchronize", (void *), NULL);
}

static void *to_device(const void *data, size_t bytes) {
  void *block = device_memory(bytes);
  CALL_DRIVER("cuMemcpyHtoD_v2", (void *, const void *, size_t), block, data, bytes);
  synchronise();
  return block;
}

static void from_device(void *data, const void *block, size_t bytes) {
  CALL_DRIVER("cuMemcpyDtoH_v2", (void *, const void *, size_t), data, block, bytes);
}

static double seconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

#endif
