/* Times a GEMM beside a kernel that only reads its weights. */
#include "check/gemm/check.h"
#include "check/timing.h"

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
  return test->packed.bytes > 0 ? &test->packed : &test->codes;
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

static void bench(const char *kernel_name, Random *random, Result *result) {
  GemmBench bench;
  parse_gemm_case(result->name, false, &bench);
  const GemmSpec *spec = &bench.spec;
  bench.spec.kernel_name = kernel_name;
  Rotation rotation;
  GemmCase *test = &rotation.test;
  if (create_rotation(&rotation, spec, random, &result->verdict)) {
    cubinet_plan plan = {.size = sizeof plan};
    cubinet_gemm_match(&test->args, &gpu.device, &plan);
    result->kernel = main_kernel(&plan).name;
    result->request = json_pack(
        "{s:s, s:i, s:i, s:i, s:i, s:b}", "weight",
        spec->x_dtype == CUBINET_INT8 ? "w8a8" : cubinet_dtype_name(spec->w_dtype), "group_size",
        spec->group_size, "m", spec->m, "n", spec->n, "k", spec->k, "plain", bench.plain);
    result->bytes = (double)checkpoint_bytes(test);
    result->us = time_calls(queue_gemm, &rotation, rotation.copies);
    result->floor_us = time_read_floor(checkpoint_bytes(test));
    verify_gemm_case(test, &result->verdict);
  }
  destroy_rotation(&rotation);
}

static bool is_case(const char *name) {
  return parse_gemm_case(name, false, &(GemmBench){0});
}

const Checks gemm_checks = {(const Role[]){{"gemm", check_gemm},
                                           {"prepare", check_prepare},
                                           {"permute", check_permute},
                                           {"combine_parts", check_combine_parts},
                                           {NULL}},
                            usual_gemm_cases, is_case, bench};
