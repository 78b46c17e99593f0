/* Times a GEMM beside a kernel that only reads its weights; or packing or quantising beside a copy
 * of as many bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "check/gemm/bench_cases.h"
#include "check/operator.h"
#include "check/quantize/case.h"
#include "check/timing.h"
#include "cli/rows.h"

/* The operands that calls rotate over. Copy 0 is the case's own, and the others lie in the pool. */
enum { WEIGHTS, ACTIVATIONS, RESULT, ROTATED };

typedef struct Rotation {
  GemmCase test;
  Verdict *verdict;
  int copies;
  Buffer pool;
  size_t starts[ROTATED + 1]; /* within one copy; the last is its size */
} Rotation;

static const Buffer *weights_of(const GemmCase *test) {
  return test->spec.w_dtype == CUBINET_E4M3 ? &test->codes : &test->packed;
}

static size_t checkpoint_bytes(const GemmCase *test) {
  return test->codes.bytes + test->scales.bytes + test->zeros.bytes;
}

static void *in_pool(const Rotation *rotation, int copy, int operand) {
  return device_pointer(&rotation->pool,
                        (size_t)(copy - 1) * rotation->starts[ROTATED] + rotation->starts[operand]);
}

static bool create_rotation(Rotation *rotation, const GemmSpec *spec, Random *random,
                            Verdict *verdict) {
  *rotation = (Rotation){.verdict = verdict};
  if (!create_gemm_case(&rotation->test, spec, random, verdict))
    return false;
  const Buffer *originals[] = {weights_of(&rotation->test), &rotation->test.x, &rotation->test.y};
  for (int i = 0; i < ROTATED; ++i)
    rotation->starts[i + 1] = rotation->starts[i] + (originals[i]->bytes + 4095) / 4096 * 4096;
  rotation->copies = copies_for(rotation->starts[ROTATED]);
  rotation->pool = create_scratch((size_t)(rotation->copies - 1) * rotation->starts[ROTATED]);
  for (int copy = 1; copy < rotation->copies; ++copy)
    for (int i = 0; i < RESULT; ++i)
      GPU_CALL(cuMemcpyDtoD_v2, (uintptr_t)in_pool(rotation, copy, i), originals[i]->device,
               originals[i]->bytes);
  return true;
}

static void destroy_rotation(Rotation *rotation) {
  destroy_gemm_case(&rotation->test);
  destroy_buffer(&rotation->pool);
}

static void queue_gemm(void *context, int copy) {
  const Rotation *rotation = context;
  cubinet_gemm_args args = rotation->test.args;
  if (copy > 0) {
    args.w = in_pool(rotation, copy, WEIGHTS);
    args.x = in_pool(rotation, copy, ACTIVATIONS);
    args.y = in_pool(rotation, copy, RESULT);
  }
  if (cubinet_gemm(&args, gpu.stream) != CUBINET_OK)
    fail(rotation->verdict, "%s", cubinet_last_error());
}

/* Its source stays in L2 only if it is small. */
static void queue_pack(void *context, int copy) {
  const Rotation *rotation = context;
  (void)copy;
  if (cubinet_pack(&rotation->test.pack, gpu.stream) != CUBINET_OK)
    fail(rotation->verdict, "%s", cubinet_last_error());
}

static const char *main_kernel(const cubinet_plan *plan) {
  return kernel_at(plan->launches[plan->main_launch].kernel).name;
}

static char *describe_in_json(const GemmBench *bench) {
  const GemmSpec *spec = &bench->spec;
  char *text = NULL;
  if (asprintf(&text,
               "{\"weight\": \"%s\", \"group_size\": %d, \"m\": %d, \"n\": %d, \"k\": %d, "
               "\"plain\": %s}",
               cubinet_dtype_name(spec->w_dtype), spec->group_size, spec->m, spec->n, spec->k,
               bench->plain ? "true" : "false") < 0)
    give_up("no host memory for a description");
  return text;
}

static void bench_weights(const GemmBench *bench, Random *random, Result *result) {
  Rotation rotation;
  GemmCase *test = &rotation.test;
  cubinet_plan plan = {.size = sizeof plan};
  if (bench->work == PACKING && bench->spec.shuffled) {
    skip(&result->verdict,
         "packing with a group index waits for the stream, so no graph can time it");
    return;
  }
  if (create_rotation(&rotation, &bench->spec, random, &result->verdict)) {
    result->bytes = (double)checkpoint_bytes(test);
    if (bench->work == PACKING) {
      cubinet_pack_match(&test->pack, &gpu.device, &plan);
      result->us = time_calls(queue_pack, &rotation, 1);
      result->floor_us = time_copy(checkpoint_bytes(test));
      launch_gemm_case(test, &result->verdict);
    } else {
      cubinet_gemm_match(&test->args, &gpu.device, &plan);
      result->request = describe_in_json(bench);
      result->us = time_calls(queue_gemm, &rotation, rotation.copies);
      result->floor_us = time_read_floor(checkpoint_bytes(test));
    }
    result->kernel = main_kernel(&plan);
    verify_gemm_case(test, &result->verdict);
  }
  destroy_rotation(&rotation);
}

typedef struct Quantisers {
  QuantizeCase *copies;
  Verdict *verdict;
} Quantisers;

static void queue_quantize(void *context, int copy) {
  const Quantisers *quantisers = context;
  launch_quantize_case(&quantisers->copies[copy], quantisers->verdict);
}

static void bench_quantize(const GemmSpec *spec, Random *random, Result *result) {
  const bool is_nvfp4 = spec->x_dtype == CUBINET_NVFP4;
  const cubinet_quantize_args args = {
      .size = sizeof args,
      .dtype = spec->dtype,
      .out_dtype = spec->x_dtype,
      .m = spec->m,
      .k = spec->k,
      .x_stride = spec->k,
      .out_stride = spec->k,
      .scales = {NULL, is_nvfp4 ? 0 : (spec->k + 127) / 128, !is_nvfp4},
      .kernel_name = spec->kernel_name};
  cubinet_plan plan = {.size = sizeof plan};
  if (cubinet_quantize_match(&args, &gpu.device, &plan) != CUBINET_OK) {
    fail(&result->verdict, "%s", cubinet_last_error());
    return;
  }
  result->kernel = main_kernel(&plan);
  result->bytes = (double)spec->m * spec->k * (2 + (is_nvfp4 ? 9.0 / 16 : 132.0 / 128));
  const int count = copies_for((size_t)result->bytes);
  QuantizeCase *copies = allocate((size_t)count, sizeof *copies);
  for (int i = 0; i < count; ++i)
    create_quantize_case(&copies[i], &args, is_nvfp4 ? 1e-3 : 0, random);
  result->us = time_calls(queue_quantize, &(Quantisers){copies, &result->verdict}, count);
  result->floor_us = time_copy((size_t)result->bytes / 2);
  verify_quantize_case(&copies[0], spec->m / 50 + 1, &result->verdict);
  for (int i = 0; i < count; ++i)
    destroy_quantize_case(&copies[i]);
  free(copies);
}

static GemmBench read_case(const char *name) {
  GemmBench bench;
  if (!parse_gemm_case(name, &bench))
    give_up("%s is no benchmark case", name);
  return bench;
}

void bench_gemm(const char *kernel_name, Random *random, Result *result) {
  GemmBench bench = read_case(result->name);
  *(bench.work == PACKING ? &bench.spec.pack_kernel_name : &bench.spec.kernel_name) = kernel_name;
  if (bench.work == QUANTISING)
    bench_quantize(&bench.spec, random, result);
  else
    bench_weights(&bench, random, result);
}
