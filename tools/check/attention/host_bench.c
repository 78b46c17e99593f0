/* The host time of a warm call. Its floor is the driver's own launch of the same kernel, loaded by
 * hand, with parameters of the same size. */
#include <stdlib.h>
#include <time.h>

#include "attention/params.h"
#include "check/attention/entry.h"
#include "check/timing.h"

enum { ROUNDS = 201, CALLS = 100 }; /* a round fits the driver's queue, so no launch waits */

static double now_us(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return 1e6 * (double)time.tv_sec + 1e-3 * (double)time.tv_nsec;
}

static DriverFunction load_by_hand(int index, DriverModule *module) {
  const cubinet_kernel kernel = kernel_at(index);
  void *image = allocate(kernel.image_bytes + 1, 1);
  if (cubinet_kernel_image(index, image, kernel.image_bytes) != CUBINET_OK)
    give_up("%s", cubinet_last_error());
  DriverFunction function = NULL;
  GPU_CALL(cuModuleLoadData, module, image);
  GPU_CALL(cuModuleGetFunction, &function, *module, kernel.name);
  GPU_CALL(cuFuncSetAttribute, function, DRIVER_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           kernel.shared_bytes);
  free(image);
  return function;
}

static void measure(const AttentionCase *test, Result *result) {
  const cubinet_launch *launch = &test->plan.launches[0];
  const cubinet_kernel kernel = kernel_at(launch->kernel);
  DriverModule module = NULL;
  DriverFunction function = load_by_hand(launch->kernel, &module);
  /* With a bound of zero tokens and no heads, it reads q and a length, and writes nothing. */
  AttentionParams params = {.kv_lens = test->args.kv_lens,
                            .batch = 1,
                            .cut = CUT_NOWHERE,
                            .q.data = (char *)test->args.q};
  void *arguments[] = {&params};

  double ours[ROUNDS], drivers[ROUNDS];
  for (int round = 0; round < ROUNDS; ++round) {
    double start = now_us();
    for (int call = 0; call < CALLS; ++call)
      launch_attention_case(test, &result->verdict);
    ours[round] = (now_us() - start) / CALLS;
    GPU_CALL(cuStreamSynchronize, gpu.stream);
    start = now_us();
    for (int call = 0; call < CALLS; ++call)
      GPU_CALL(cuLaunchKernel, function, launch->grid[0], launch->grid[1], launch->grid[2],
               (unsigned)kernel.threads, 1, 1, (unsigned)kernel.shared_bytes, gpu.stream, arguments,
               NULL);
    drivers[round] = (now_us() - start) / CALLS;
    GPU_CALL(cuStreamSynchronize, gpu.stream);
  }
  GPU_CALL(cuModuleUnload, module);
  result->kernel = kernel.name;
  result->us = median(ours, ROUNDS);
  result->floor_us = median(drivers, ROUNDS);
}

void bench_host_time(const char *kernel_name, Random *random, Result *result) {
  const AttentionSpec spec = {.kernel_name = kernel_name,
                              .dtype = CUBINET_BF16,
                              .kv_dtype = CUBINET_BF16,
                              .head_dim = 128,
                              .kv_heads = 8,
                              .q_per_kv = 4,
                              .page_size = 16,
                              .batch = 1,
                              .lengths = (int[]){17}};
  AttentionCase test;
  if (create_attention_case(&test, &spec, random, &result->verdict)) {
    measure(&test, result);
    verify_attention_case(&test, 0, &result->verdict);
  }
  destroy_attention_case(&test);
}
