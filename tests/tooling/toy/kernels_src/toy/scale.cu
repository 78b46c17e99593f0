// A thread scales four values. A variant defines THREADS.
#include "common/kernel.cuh"
#include "toy/params.h"

KERNEL_TRAITS(.op = "toy", .role = "scale", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ToyParams), .threads = THREADS, .blocks_per_sm = 8)
KERNEL_PROPERTIES(ToyProperties, .count = {0, 1 << 30, 4})

KERNEL_ENTRY(ToyParams, 32) {
  const int first = 4 * int(blockIdx.x * THREADS + threadIdx.x);
  for (int i = first; i < first + 4 && first < params.count; ++i)
    params.values[i] *= params.factor;
}
