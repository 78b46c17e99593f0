/* The cases that every quantiser must pass, and its benchmark. */
#include "check/busy.h"
#include "check/case_names.h"
#include "check/operator.h"
#include "check/quantize/case.h"
#include "check/timing.h"

static void queue_case(const void *test, Verdict *verdict) {
  launch_quantize_case(test, verdict);
}

static void check_quantize(int index, Random *random, Verdict *verdict) {
  static const struct {
    int m, k;
  } shapes[] = {{1, 16}, {3, 128}, {9, 144}, {130, 80}, {7, 1040}, {5, 232}, {33, 512}, {2, 33000}};
  const cubinet_kernel kernel = kernel_at(index);
  for (int i = 0; i < 3 * COUNT(shapes); ++i) {
    const int m = shapes[i / 3].m, turn = i % 3;
    cubinet_quantize_args args = {.size = sizeof args,
                                  .dtype = find_property(&kernel, "dtype")->max,
                                  .out_dtype = find_property(&kernel, "act_dtype")->max,
                                  .m = m,
                                  .k = shapes[i / 3].k,
                                  .kernel_name = kernel.name};
    double global = 0;
    if (args.out_dtype == CUBINET_NVFP4) {
      args.k &= -16;
      args.scale_layout = (turn + i / 3) % 3;
      args.flags = turn == 2 ? CUBINET_QUANTIZE_GLOBAL_DIVIDES : 0;
      global = turn == 0 ? 0 : turn == 1 ? 1.3e-3 : 700;
    } else if (args.out_dtype == CUBINET_INT8) {
      args.scales.row_stride = 1 + turn % 2;
      global = turn == 2 ? 0.01 : 0;
    } else {
      args.flags = turn == 2 ? CUBINET_QUANTIZE_POWERS_OF_TWO : 0;
      args.scales = turn == 1 ? (cubinet_block_scales){NULL, 1, m + 1}
                              : (cubinet_block_scales){NULL, (args.k + 127) / 128, 1};
    }
    args.x_stride = args.k + 8 * random_below(random, 2);
    args.out_stride = args.k + 16 * random_below(random, 2);
    QuantizeCase test;
    create_quantize_case(&test, &args, global, random);
    if (args.out_dtype == CUBINET_INT8 && i % 2 == 1)
      add_zero_points(&test, random);
    check_when_busy(
        &(Call){"quantize", queue_case, &test, &test.args.flags, {&test.out, &test.scales}},
        verdict);
    launch_quantize_case(&test, verdict);
    verify_quantize_case(&test, 1, verdict);
    destroy_quantize_case(&test);
  }
}

static void queue_quantize(void *context, int copy) {
  const Copies *copies = context;
  launch_quantize_case((QuantizeCase *)copies->cases + copy, copies->verdict);
}

static bool parse_case(const char *name, cubinet_quantize_args *args) {
  const bool is_nvfp4 = take_word(&name, "quantize/nvfp4/"),
             is_int8 = !is_nvfp4 && take_word(&name, "quantize/int8/");
  int m = 0, k = 0;
  const bool is_known = (is_nvfp4 || is_int8 || take_word(&name, "quantize/e4m3/")) &&
                        take_number(&name, 1, 1 << 20, &m, "x") &&
                        take_number(&name, 1, 1 << 20, &k, "");
  *args = (cubinet_quantize_args){.size = sizeof *args,
                                  .dtype = take_word(&name, "/fp16") ? CUBINET_FP16 : CUBINET_BF16,
                                  .out_dtype = is_nvfp4  ? CUBINET_NVFP4
                                               : is_int8 ? CUBINET_INT8
                                                         : CUBINET_E4M3,
                                  .m = m,
                                  .k = k,
                                  .x_stride = k,
                                  .out_stride = k,
                                  .scales = {NULL,
                                             is_nvfp4  ? 0
                                             : is_int8 ? 1
                                                       : (k + 127) / 128,
                                             !is_nvfp4 && !is_int8}};
  return is_known && *name == '\0';
}

static bool is_case(const char *name) {
  return parse_case(name, &(cubinet_quantize_args){0});
}

/* The floor is a copy of as many bytes. */
static void bench(const char *kernel_name, Random *random, Result *result) {
  cubinet_quantize_args args;
  parse_case(result->name, &args);
  args.kernel_name = kernel_name;
  const bool is_nvfp4 = args.out_dtype == CUBINET_NVFP4;
  cubinet_plan plan = {.size = sizeof plan};
  if (cubinet_quantize_match(&args, &gpu.device, &plan) != CUBINET_OK) {
    fail(&result->verdict, "%s", cubinet_last_error());
    return;
  }
  result->kernel = main_kernel(&plan).name;
  result->bytes = (double)args.m * args.k *
                  (2 + (is_nvfp4                         ? 9.0 / 16
                        : args.out_dtype == CUBINET_INT8 ? 1
                                                         : 132.0 / 128));
  const int count = copies_for((size_t)result->bytes);
  QuantizeCase *copies = allocate((size_t)count, sizeof *copies);
  for (int i = 0; i < count; ++i)
    create_quantize_case(&copies[i], &args, is_nvfp4 ? 1e-3 : 0, random);
  result->us = time_calls(queue_quantize, &(Copies){copies, &result->verdict}, count);
  result->floor_us = time_copy((size_t)result->bytes / 2);
  verify_quantize_case(&copies[0], args.m / 50 + 1, &result->verdict);
  for (int i = 0; i < count; ++i)
    destroy_quantize_case(&copies[i]);
  free(copies);
}

const Checks quantize_checks = {(const Role[]){{"quantize", check_quantize}, {NULL}},
                                (const char *const[]){"quantize/e4m3/8192x7168",
                                                      "quantize/nvfp4/8192x7168",
                                                      "quantize/int8/8192x7168", NULL},
                                is_case, bench};
