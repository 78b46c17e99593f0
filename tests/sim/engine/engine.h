/* Runs a kernel's own source on the host. One grid at a time, in the whole process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A variant, compiled once for all targets. */
typedef struct HostKernel {
  const char *variant;
  void (*run)(const void *params);
  size_t params_bytes;
  const struct HostKernel *next;
} HostKernel;

/* Null if the variant was not compiled for the host. */
const HostKernel *find_host_kernel(const char *variant);

/* What the simulated driver writes into a tensor map. Boxes are 128 bytes wide, and swizzled. */
typedef struct TiledMatrix {
  char *data;
  int64_t rows;
  int64_t row_bytes;
  int64_t stride;
  uint32_t element_bytes;
  uint32_t box_rows;
  int64_t layers; /* 0 for a map of two dimensions */
  int64_t layer_stride;
} TiledMatrix;

typedef struct Grid {
  const HostKernel *kernel;
  const void *params;
  unsigned blocks[3];
  unsigned threads;
  size_t shared_bytes;
  unsigned cluster;   /* its blocks, along y; 0 for none */
  int target;         /* the capability that the code stands for, such as 86 */
  bool starts_early;  /* by dependent launch */
  long *copied_bytes; /* which its cp.async adds to */
  bool (*is_mapped)(const void *address, size_t bytes);
} Grid;

/* Returns null, or a description of the fault that stopped it. */
const char *run_grid(const Grid *grid);

#ifdef __cplusplus
}
#endif
