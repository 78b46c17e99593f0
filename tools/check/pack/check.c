/* The cases that every packing entry must pass, and its benchmark. A GEMM reads the result. */
#include "check/gemm/check.h"
#include "check/timing.h"

static void check_pack(int index, Random *random, Verdict *verdict) {
  const cubinet_kernel kernel = kernel_at(index);
  for (int turn = 0; turn < 21; ++turn) {
    GemmSpec spec = {.dtype = any_value(&kernel, "dtype", random),
                     .w_dtype = any_value(&kernel, "weight", random),
                     .m = 2,
                     .n = 64 + random_below(random, 70),
                     .k = 8 + 8 * random_below(random, 70) + turn % 2 * random_below(random, 8),
                     .pack_kernel_name = kernel.name};
    draw_weights(&spec, turn, random);
    spec.shuffled = spec.w_dtype < CUBINET_NVFP4 && turn % 4 == 3;
    spec.groups = spec.group_size > 0 && turn % 4 == 2 ? 1 + random_below(random, 9) : 0;
    run_gemm_case(&spec, random, verdict);
  }
}

static void check_order(int index, Random *random, Verdict *verdict) {
  for (int turn = 0; turn < 10; ++turn)
    run_with_helper(index,
                    (GemmSpec){CUBINET_FP16, 0, CUBINET_INT4, 2, 64, 1000 + turn % 3,
                               CUBINET_LAYOUT_GPTQ, 16 << turn / 2, .zeros = true, .shuffled = true,
                               .groups = turn % 2 * 70 / (1 + turn / 3)},
                    random, verdict);
}

/* Its source stays in L2 only if it is small. */
static void queue_pack(void *context, int copy) {
  const Copies *copies = context;
  if (cubinet_pack(&((GemmCase *)copies->cases)[copy].pack, gpu.stream) != CUBINET_OK)
    fail(copies->verdict, "%s", cubinet_last_error());
}

/* The floor is a copy of as many bytes. */
static void bench(const char *kernel_name, Random *random, Result *result) {
  GemmBench bench;
  parse_gemm_case(result->name, true, &bench);
  bench.spec.pack_kernel_name = kernel_name;
  if (bench.spec.shuffled) {
    skip(&result->verdict,
         "packing with a group index waits for the stream, so no graph can time it");
    return;
  }
  GemmCase test;
  if (create_gemm_case(&test, &bench.spec, random, &result->verdict)) {
    cubinet_plan plan = {.size = sizeof plan};
    cubinet_pack_match(&test.pack, &gpu.device, &plan);
    result->kernel = main_kernel(&plan).name;
    result->bytes = (double)checkpoint_bytes(&test);
    result->us = time_calls(queue_pack, &(Copies){&test, &result->verdict}, 1);
    result->floor_us = time_copy(checkpoint_bytes(&test));
    launch_gemm_case(&test, &result->verdict);
    verify_gemm_case(&test, &result->verdict);
  }
  destroy_gemm_case(&test);
}

static bool is_case(const char *name) {
  return parse_gemm_case(name, true, &(GemmBench){0});
}

const Checks pack_checks = {(const Role[]){{"pack", check_pack}, {"order", check_order}, {NULL}},
                            (const char *const[]){"pack/int4/g128/28672x4096", NULL}, is_case,
                            bench};
