/* cubinet-faults: fails each driver call of an operation in turn, and then each allocation. Every
 * failure must give a status and a message, and leak nothing; the next call must work.
 *
 * The loader is linked in with its allocator wrapped, zstd's share of it too. */
#include <dlfcn.h>
#include <stdlib.h>

#include "scenarios/scenario.h"

static struct {
  bool watching;
  long countdown; /* the allocation that takes it to zero fails */
  bool struck;
  int live;
} heap;

static bool must_fail(void) {
  const bool now = heap.watching && --heap.countdown == 0;
  heap.struck |= now;
  return now;
}

static void *counted(void *block) {
  heap.live += heap.watching && block != NULL;
  return block;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
void *__real_malloc(size_t size);
void *__real_calloc(size_t count, size_t size);
void __real_free(void *block);

void *__wrap_malloc(size_t size) {
  return must_fail() ? NULL : counted(__real_malloc(size));
}

void *__wrap_calloc(size_t count, size_t size) {
  return must_fail() ? NULL : counted(__real_calloc(count, size));
}

void __wrap_free(void *block) {
  heap.live -= heap.watching && block != NULL;
  __real_free(block);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

typedef cubinet_status (*Operation)(void);
typedef enum Fault { DRIVER_FAULT, ALLOCATION_FAULT } Fault;

enum { UNKNOWN_ERROR = 999 };

static AttentionCase test;

static cubinet_status watched(Operation operation, long failing_allocation) {
  heap.watching = true;
  heap.countdown = failing_allocation;
  heap.struck = false;
  const cubinet_status status = operation();
  heap.watching = false;
  return status;
}

static cubinet_status launch_on_stream(void) {
  return cubinet_attention(&test.args, gpu.stream);
}
static cubinet_status launch_on_default(void) {
  return cubinet_attention(&test.args, NULL);
}
static cubinet_status validate(void) {
  return cubinet_attention_validate(&test.args, gpu.stream);
}
static cubinet_status preload(void) {
  return cubinet_preload("*_fp16_kvfp16_d128_*", gpu.stream);
}

static cubinet_status query_workspace(void) {
  return cubinet_attention_workspace(&test.args, NULL, &(size_t){0});
}

/* False once the operation has fewer than `nth` calls or allocations. */
static bool survives(Operation operation, Fault fault, long nth) {
  cubinet_kernel_query(-1, NULL); /* leaves a message that the fault must replace */
  const SimCounts before = gpu.sim->counts();
  gpu.sim->fail_call(fault == DRIVER_FAULT ? nth : 0, UNKNOWN_ERROR);
  const cubinet_status status = watched(operation, fault == ALLOCATION_FAULT ? nth : 0);
  const bool struck = heap.struck || gpu.sim->failed_function() != NULL;
  gpu.sim->fail_call(0, 0);

  EXPECT((status != CUBINET_OK) == struck && (!struck || !error_names("index")));
  EXPECT(!heap.struck || status == CUBINET_OUT_OF_MEMORY);
  EXPECT(gpu.sim->counts().stack_depth == before.stack_depth);
  EXPECT(gpu.sim->counts().primary_retains == before.primary_retains);
  EXPECT(watched(operation, 0) == CUBINET_OK);
  return struck;
}

/* Every round starts cold. With `detached`, the thread has no current context. */
static void sweep(Operation operation, Fault fault, bool detached) {
  long nth = 1;
  for (bool struck = true; struck; ++nth) {
    fill_device(&test.out, POISON);
    if (operation == cubinet_shutdown)
      EXPECT(watched(launch_on_stream, 0) == CUBINET_OK);
    GPU_CALL(cuCtxSetCurrent, detached ? NULL : gpu.context);
    struck = survives(operation, fault, nth);
    GPU_CALL(cuCtxSetCurrent, gpu.context);
    if (operation == launch_on_stream || operation == launch_on_default)
      EXPECT(verify_attention_case(&test, 0, verdict));
    EXPECT(watched(cubinet_shutdown, 0) == CUBINET_OK);
    EXPECT(gpu.sim->counts().live_modules == 0 && heap.live == 0);
  }
  EXPECT(nth > 2);
}

static void sweep_all(const Operation *operations, int count, Fault fault) {
  EXPECT(open_gpu());
  AttentionSpec spec = base_spec();
  spec.lengths = (int[]){700};
  spec.sm_budget = 1;
  test = make_case(spec);
  EXPECT(test.plan.launch_count == 2);
  for (int i = 0; i < 2 * count; ++i)
    sweep(operations[i / 2], fault, i % 2);
  destroy_attention_case(&test);
}

SCENARIO("fault/driver-calls", driver_calls, COLD_SIM) {
  const Operation operations[] = {launch_on_stream, launch_on_default, validate,
                                  preload,          query_workspace,   cubinet_shutdown};
  sweep_all(operations, COUNT(operations), DRIVER_FAULT);
}

SCENARIO("fault/allocations", allocations, COLD_SIM) {
  const Operation operations[] = {launch_on_stream, validate, preload};
  sweep_all(operations, COUNT(operations), ALLOCATION_FAULT);
}

SCENARIO("fault/opening-the-driver", opening_the_driver, COLD_SIM) {
  const SimControl *sim = dlsym(dlopen("libcuda.so.1", RTLD_NOW), SIM_CONTROL_SYMBOL);
  const char *const functions[] = {"cuInit", "cuDriverGetVersion", "cuDeviceGetCount"};
  for (int i = 0; i < COUNT(functions); ++i) {
    sim->fail_call(i + 1, UNKNOWN_ERROR);
    EXPECT(cubinet_driver_query(&(cubinet_driver){sizeof(cubinet_driver)}) != CUBINET_OK);
    EXPECT(error_names(functions[i]));
  }
  EXPECT(open_gpu());
  expect_mean(base_spec());
}
