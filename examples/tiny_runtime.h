/* A context, device memory, a stream and graphs, straight from the driver, so that an example needs
 * no CUDA toolkit. A runtime has its own. */
#pragma once

#include <dlfcn.h>
#include <stdarg.h>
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

__attribute__((format(printf, 1, 2))) static _Noreturn void fail(const char *format, ...) {
  va_list values;
  va_start(values, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, values);
  fputs("\n", stderr);
  va_end(values);
  exit(1);
}

enum { OUT_OF_MEMORY = 2, NOT_FOUND = 500 }; /* the driver's results */

static inline void check_driver(const char *name, unsigned result) {
  if (result != 0)
    fail("the NVIDIA driver's %s failed with error %u%s", name, result,
         result == OUT_OF_MEMORY ? ": the GPU is out of memory" : "");
}

#define CALL_DRIVER(name, parameter_types, ...)                                                    \
  do {                                                                                             \
    unsigned(*function) parameter_types = NULL; /* NOLINT(bugprone-macro-parentheses) */           \
    *(void **)&function = dlsym(runtime.driver, name);                                             \
    check_driver(name, function != NULL ? function(__VA_ARGS__) : NOT_FOUND);                      \
  } while (0)

static inline void start_runtime(void) {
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

static inline void *host_memory(size_t bytes) {
  void *block = calloc(1, bytes);
  if (block == NULL)
    fail("out of host memory");
  return block;
}

static inline void *device_memory(size_t bytes) {
  void *block = NULL;
  if (bytes > 0)
    CALL_DRIVER("cuMemAlloc_v2", (void **, size_t), &block, bytes);
  return block;
}

static inline void free_on_device(const void *block) {
  if (block != NULL)
    CALL_DRIVER("cuMemFree_v2", (const void *), block);
}

static inline size_t free_device_bytes(void) {
  size_t free_bytes = 0, all_bytes = 0;
  CALL_DRIVER("cuMemGetInfo_v2", (size_t *, size_t *), &free_bytes, &all_bytes);
  return free_bytes;
}

static inline void synchronise(void) {
  CALL_DRIVER("cuStreamSynchronize", (void *), NULL);
}

static inline void copy_to_device(void *block, const void *data, size_t bytes) {
  CALL_DRIVER("cuMemcpyHtoD_v2", (void *, const void *, size_t), block, data, bytes);
  synchronise();
}

static inline void copy_on_device(void *block, const void *source, size_t bytes) {
  CALL_DRIVER("cuMemcpyDtoD_v2", (void *, const void *, size_t), block, source, bytes);
  synchronise();
}

static inline void *to_device(const void *data, size_t bytes) {
  void *block = device_memory(bytes);
  copy_to_device(block, data, bytes);
  return block;
}

static inline void from_device(void *data, const void *block, size_t bytes) {
  CALL_DRIVER("cuMemcpyDtoH_v2", (void *, const void *, size_t), data, block, bytes);
}

/* The copies above wait for it, and it for them. */
static inline void *create_stream(void) {
  void *stream = NULL;
  CALL_DRIVER("cuStreamCreate", (void **, unsigned), &stream, 0);
  return stream;
}

static inline void begin_capture(void *stream) {
  CALL_DRIVER("cuStreamBeginCapture_v2", (void *, unsigned), stream, 0);
}

static inline void *end_capture(void *stream) {
  void *recording = NULL, *graph = NULL;
  CALL_DRIVER("cuStreamEndCapture", (void *, void **), stream, &recording);
  CALL_DRIVER("cuGraphInstantiateWithFlags", (void **, void *, unsigned long long), &graph,
              recording, 0);
  CALL_DRIVER("cuGraphDestroy", (void *), recording);
  return graph;
}

static inline void replay(void *graph, void *stream) {
  CALL_DRIVER("cuGraphLaunch", (void *, void *), graph, stream);
}

static inline void destroy_graph(void *graph) {
  CALL_DRIVER("cuGraphExecDestroy", (void *), graph);
}

static inline double seconds(void) {
  struct timespec now;
  timespec_get(&now, TIME_UTC);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
