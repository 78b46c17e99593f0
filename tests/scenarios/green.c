/* Green contexts, which have some of a GPU's SMs and may run smaller clusters or none. */
#include <dlfcn.h>
#include <string.h>

#include "check/gemm/case.h"
#include "scenarios/scenario.h"

static struct { GREEN_FUNCTIONS(DRIVER_MEMBER) } green;

static bool find_function(const char *name, void *slot) {
  void *address = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  memcpy(slot, &address, sizeof address);
  return address != NULL;
}

/* Shapes that take clusters on Hopper: to split K, and to share x. */
static void run_in(DriverResource *sms) {
  enum { DEFAULT_STREAM = 1 };
  static const GemmSpec specs[] = {
      {CUBINET_BF16, CUBINET_E4M3, CUBINET_E4M3, 64, 512, 7168},
      {CUBINET_BF16, 0, CUBINET_INT4, 64, 256, 8192, .input_scales = true},
      {CUBINET_BF16, 0, CUBINET_INT4, 2048, 4096, 256}};
  DriverResourceList list = NULL;
  DriverGreenContext own = NULL;
  DriverContext context = NULL;
  EXPECT(green.cuDevResourceGenerateDesc(&list, sms, 1) == DRIVER_SUCCESS);
  EXPECT(green.cuGreenCtxCreate(&own, list, gpu.handle, DEFAULT_STREAM) == DRIVER_SUCCESS);
  EXPECT(green.cuCtxFromGreenCtx(&context, own) == DRIVER_SUCCESS);
  GPU_CALL(cuCtxSetCurrent, context);
  gpu.stream = NULL;
  for (int i = 0; i < 2 * COUNT(specs); ++i) {
    GemmSpec spec = specs[i / 2];
    spec.sm_budget = i % 2 ? (int)sms->sm_count : 0;
    run_gemm_case(&spec, &draws, verdict);
    EXPECT(verdict->outcome == PASSED);
  }
  expect_mean(base_spec());
}

SCENARIO("context/green", partitions, OPEN_GPU) {
  enum { SMS = 1, IGNORE_COSCHEDULING = 1 };
  static const unsigned sizes[] = {1, 7, 65};
  bool found = true;
#define FIND_FUNCTION(name, ...) found &= find_function(#name, &green.name);
  GREEN_FUNCTIONS(FIND_FUNCTION)
  if (!found) {
    skip(verdict, "needs a real driver for CUDA 12.4 or later");
    return;
  }
  DriverResource all, part, rest;
  EXPECT(green.cuDeviceGetDevResource(gpu.handle, &all, SMS) == DRIVER_SUCCESS);
  for (int i = 0; i < 2 * COUNT(sizes) && sizes[i / 2] + 8 < all.sm_count; ++i) {
    unsigned groups = 1;
    EXPECT(green.cuDevSmResourceSplitByCount(&part, &groups, &all, &rest,
                                             i % 2 ? IGNORE_COSCHEDULING : 0,
                                             sizes[i / 2]) == DRIVER_SUCCESS);
    run_in(&part);
    if (i / 2 == 1)
      run_in(&rest);
  }
}
