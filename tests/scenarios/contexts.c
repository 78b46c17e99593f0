/* Contexts, threads, devices and the module cache. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/rows.h"
#include "scenarios/scenario.h"

typedef struct Place {
  DriverContext context;
  DriverStream stream;
} Place;

static void move_to(Place place) {
  GPU_CALL(cuCtxSetCurrent, place.context);
  gpu.stream = place.stream;
}

static Place new_place(int device) {
  Place place = {0};
  GPU_CALL(cuCtxCreate_v2, &place.context, 0, device);
  GPU_CALL(cuCtxPopCurrent_v2, &place.context);
  GPU_CALL(cuCtxSetCurrent, place.context);
  GPU_CALL(cuStreamCreate, &place.stream, 0);
  gpu.stream = place.stream;
  return place;
}

static DriverContext current_context(void) {
  DriverContext context = NULL;
  GPU_CALL(cuCtxGetCurrent, &context);
  return context;
}

/* With a loose bound, so that both kernels are launched. */
static AttentionSpec split_spec(void) {
  AttentionSpec spec = base_spec();
  spec.max_kv_len = 1024;
  return spec;
}

SCENARIO("context/alternating", alternating_contexts, OPEN_GPU) {
  const Place first = new_place(gpu.handle), second = new_place(gpu.handle);
  const Place order[] = {first, second, first};
  for (int i = 0; i < COUNT(order); ++i) {
    move_to(order[i]);
    expect_mean(split_spec());
  }
  EXPECT(gpu.sim == NULL || gpu.sim->counts().module_loads == 4);
  GPU_CALL(cuCtxDestroy_v2, first.context);
  new_place(gpu.handle);
  expect_mean(split_spec());
}

SCENARIO("context/primary-reset", primary_reset, OPEN_GPU) {
  expect_mean(split_spec());
  GPU_CALL(cuDevicePrimaryCtxReset_v2, gpu.handle);
  start_context();
  expect_mean(split_spec());
  GPU_CALL(cuDevicePrimaryCtxReset_v2, gpu.handle);
  EXPECT(cubinet_shutdown() == CUBINET_OK);
}

SCENARIO("context/stream-of-another", stream_of_another_context, OPEN_GPU) {
  const Place home = {gpu.context, gpu.stream};
  AttentionCase test = make_case(split_spec());
  const Place other = new_place(gpu.handle);
  EXPECT(cubinet_attention(&test.args, home.stream) == CUBINET_OK);
  EXPECT(current_context() == other.context);
  move_to(home);
  EXPECT(verify_attention_case(&test, 0, verdict));
  destroy_attention_case(&test);
}

SCENARIO("context/none-current", no_current_context, OPEN_GPU) {
  AttentionCase test = make_case(split_spec());
  GPU_CALL(cuCtxSetCurrent, NULL);
  EXPECT(cubinet_preload(NULL, NULL) == CUBINET_INVALID_ARGUMENT && error_names("context"));
  EXPECT(cubinet_attention(&test.args, NULL) == CUBINET_OK);
  EXPECT(current_context() == NULL);
  GPU_CALL(cuCtxSetCurrent, gpu.context);
  EXPECT(verify_attention_case(&test, 0, verdict));
  destroy_attention_case(&test);
}

/* Such memory, like PyTorch's expandable segments, names no context as its owner. */
SCENARIO("context/pooled-memory", pooled_memory, OPEN_GPU) {
  AttentionCase test = make_case(split_spec());
  DriverAddress q = 0;
  GPU_CALL(cuMemAllocAsync, &q, test.q.bytes, gpu.stream);
  GPU_CALL(cuMemcpyDtoD_v2, q, test.q.device, test.q.bytes);
  test.args.q = (const void *)(uintptr_t)q;
  GPU_CALL(cuCtxSetCurrent, NULL);
  EXPECT(cubinet_attention(&test.args, NULL) == CUBINET_OK && current_context() == NULL);
  GPU_CALL(cuCtxSetCurrent, gpu.context);
  EXPECT(verify_attention_case(&test, 0, verdict));
  destroy_attention_case(&test);
}

SCENARIO("context/preload-and-shutdown", preload_and_shutdown, OPEN_GPU) {
  EXPECT(cubinet_preload("nothing*", NULL) == CUBINET_INVALID_ARGUMENT && error_names("nothing*"));
  EXPECT(cubinet_preload("*_fp16_kvfp16_d128_*", gpu.stream) == CUBINET_OK);
  const long loads = gpu.sim != NULL ? gpu.sim->counts().module_loads : 0;
  expect_mean(split_spec());
  EXPECT(gpu.sim == NULL || gpu.sim->counts().module_loads == loads);
  EXPECT(cubinet_preload(NULL, NULL) == CUBINET_OK);

  new_place(gpu.handle);
  expect_mean(split_spec());
  EXPECT(cubinet_shutdown() == CUBINET_OK);
  EXPECT(gpu.sim == NULL || gpu.sim->counts().live_modules == 0);
  expect_mean(split_spec());
  EXPECT(cubinet_shutdown() == CUBINET_OK && cubinet_shutdown() == CUBINET_OK);
}

enum { THREADS = 16 };

typedef struct Worker {
  pthread_t thread;
  Place place;
  AttentionCase test;
  cubinet_status status;
  bool kept_own_error;
} Worker;

static pthread_barrier_t starting_line;

static void *work(void *argument) {
  Worker *worker = argument;
  cubinet_attention_args wrong = worker->test.args;
  wrong.batch = -1000 - worker->test.spec.q_per_kv;
  char number[16];
  snprintf(number, sizeof number, "%d", wrong.batch);
  pthread_barrier_wait(&starting_line);
  worker->status = cubinet_attention(&worker->test.args, worker->place.stream);
  cubinet_attention(&wrong, worker->place.stream);
  pthread_barrier_wait(&starting_line);
  worker->kept_own_error = error_names(number);
  return NULL;
}

/* No thread has a current context, and none of the kernels is loaded yet. */
SCENARIO("threads/first-calls-together", first_calls_together, OPEN_GPU) {
  static Worker workers[THREADS];
  const Place places[] = {new_place(gpu.handle), new_place(gpu.handle)};
  for (int i = 0; i < THREADS; ++i) {
    move_to(workers[i].place = places[i % 2]);
    AttentionSpec spec = split_spec();
    spec.q_per_kv = 2 * i + 1;
    workers[i].test = make_case(spec);
  }
  EXPECT(pthread_barrier_init(&starting_line, NULL, THREADS) == 0);
  for (int i = 0; i < THREADS; ++i)
    EXPECT(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
  for (int i = 0; i < THREADS; ++i)
    EXPECT(pthread_join(workers[i].thread, NULL) == 0);
  for (int i = 0; i < THREADS; ++i) {
    move_to(workers[i].place);
    EXPECT(workers[i].status == CUBINET_OK && workers[i].kept_own_error);
    EXPECT(verify_attention_case(&workers[i].test, 0, verdict));
    destroy_attention_case(&workers[i].test);
  }
  /* Two tiles and the combining kernel, once in each context. */
  EXPECT(gpu.sim == NULL || gpu.sim->counts().module_loads == 6);
}

/* The GPU either computes the right result, or is refused at query time with advice. */
static void serve_or_refuse(int ordinal) {
  new_place(ordinal);
  EXPECT(cubinet_device_query(ordinal, &gpu.device) == CUBINET_OK);
  const cubinet_attention_args request = {.size = sizeof request,
                                          .dtype = CUBINET_FP16,
                                          .batch = 1,
                                          .q_heads = 1,
                                          .kv_heads = 1,
                                          .head_dim = 128,
                                          .max_kv_len = 17};
  size_t bytes = 0;
  const cubinet_status status = cubinet_attention_workspace(&request, NULL, &bytes);
  if (status == CUBINET_OK) {
    expect_mean(split_spec());
    return;
  }
  EXPECT(status == CUBINET_UNSUPPORTED_DEVICE);
  EXPECT(error_names(gpu.device.sm < 80 ? "sm_80" : "-DCUBINET_SMS="));
  EXPECT(cubinet_preload(NULL, NULL) == CUBINET_UNSUPPORTED_DEVICE);
}

SCENARIO("device/mixed-gpus", mixed_gpus, COLD_SIM) {
  setenv("CUBINET_SIM_GPUS", "75/4,80/4,86/4,87/4,89/4,90/4,100/4,103/4,110/4,120/4,121/4", 1);
  cubinet_driver driver = {.size = sizeof driver};
  EXPECT(open_gpu() && cubinet_driver_query(&driver) == CUBINET_OK && driver.device_count == 11);
  for (int ordinal = 0; ordinal < driver.device_count; ++ordinal)
    serve_or_refuse(ordinal);
}

SCENARIO("device/little-shared-memory", little_shared_memory, COLD_SIM) {
  const cubinet_kernel kernel = kernel_at(0);
  char description[32];
  snprintf(description, sizeof description, "%d/4/8", kernel_capability(&kernel));
  setenv("CUBINET_SIM_GPUS", description, 1);
  EXPECT(open_gpu());
  const cubinet_device real = gpu.device;
  EXPECT(cubinet_device_model(real.sm, &gpu.device) == CUBINET_OK);
  AttentionCase test = make_case(base_spec());
  EXPECT(cubinet_attention(&test.args, gpu.stream) == CUBINET_UNSUPPORTED_DEVICE);
  EXPECT(error_names("shared memory"));
  expect_untouched(&test);
  destroy_attention_case(&test);
}

SCENARIO("device/none", no_gpu, COLD_SIM) {
  setenv("CUBINET_SIM_GPUS", "none", 1);
  EXPECT(cubinet_preload(NULL, NULL) == CUBINET_NO_DRIVER && error_names("NO_DEVICE"));
}

SCENARIO("device/old-driver", old_driver, COLD_SIM) {
  setenv("CUBINET_SIM_VERSION", "11080", 1);
  EXPECT(open_gpu());
  if (kernel_at(0).features & CUBINET_KERNEL_PTX) {
    skip(verdict, "PTX records no compiler version");
    return;
  }
  char compiler[32];
  const int version = kernel_at(0).compiler_version;
  snprintf(compiler, sizeof compiler, "CUDA %d.%d", version / 1000, version % 1000 / 10);
  EXPECT(cubinet_preload(NULL, NULL) == CUBINET_BAD_IMAGE);
  EXPECT(error_names(compiler) && error_names("CUDA 11.8"));
}
