/* The cases that every norm must pass, and its benchmark. */
#include <stdlib.h>

#include "check/formats.h"
#include "check/nonlinearity.h"
#include "check/rows/case.h"

enum { X, RESIDUAL, GATE, WEIGHTS, BIAS, INPUTS };

static cubinet_status launch(const RowCase *test) {
  return cubinet_norm(&test->norm, gpu.stream);
}

static double item_of(const RowCase *test, int input, size_t index) {
  double value = 0;
  if (input >= WEIGHTS && test->norm.weight_dtype == CUBINET_FP32)
    return float_at(&test->inputs[input], index, 0);
  if (test->inputs[input].host != NULL)
    read_values(&test->inputs[input], test->norm.dtype, index, 1, &value);
  return value;
}

static void sum_row(const RowCase *test, size_t row, double *values) {
  const cubinet_norm_args *args = &test->norm;
  for (size_t i = 0; i < (size_t)args->n; ++i) {
    const double sum = item_of(test, X, row * (size_t)args->x_stride + i) +
                       item_of(test, RESIDUAL, row * (size_t)args->residual_stride + i);
    values[i] = decode_value(args->dtype, encode_value(args->dtype, (float)sum));
  }
}

static double gate_at(const RowCase *test, size_t row, size_t column, bool is_first) {
  const cubinet_norm_args *args = &test->norm;
  if (args->gate == NULL || is_first != ((args->flags & CUBINET_NORM_GATE_FIRST) != 0))
    return 1;
  const double z = item_of(test, GATE, row * (size_t)args->gate_stride + column);
  return logistic(z) * (args->flags & CUBINET_NORM_SIGMOID_GATE ? 1 : z);
}

static double rounded_first(const cubinet_norm_args *args, double value) {
  return args->flags & CUBINET_NORM_ROUND_FIRST
             ? decode_value(args->dtype, encode_value(args->dtype, value))
             : value;
}

static void norm_row(const RowCase *test, size_t row, double *values) {
  const cubinet_norm_args *args = &test->norm;
  const size_t size = (size_t)args->group_size;
  sum_row(test, row, values);
  for (size_t first = 0; first < (size_t)args->n; first += size) {
    double *group = values + first, mean = 0, variance = 0;
    for (size_t i = 0; i < size; ++i) {
      group[i] *= gate_at(test, row, first + i, true);
      mean += args->flags & CUBINET_NORM_CENTER ? group[i] / (double)size : 0;
    }
    for (size_t i = 0; i < size; ++i)
      variance += (group[i] - mean) * (group[i] - mean) / (double)size;
    for (size_t i = 0; i < size; ++i) {
      const size_t own = args->flags & CUBINET_NORM_SHARED_WEIGHTS ? i : first + i;
      const double weight = item_of(test, WEIGHTS, own) +
                            (args->weights == NULL || args->flags & CUBINET_NORM_OFFSET);
      const double normed = rounded_first(args, (group[i] - mean) / sqrt(variance + args->epsilon));
      const double result = normed * weight + item_of(test, BIAS, own);
      const double gate = gate_at(test, row, first + i, false);
      group[i] = gate == 1 ? result : rounded_first(args, result) * gate;
    }
  }
}

static Expected expected_of(const cubinet_norm_args *args) {
  return (Expected){args->dtype, args->m, args->n, args->out_stride, norm_row};
}

static void verify(const RowCase *test, Verdict *verdict) {
  const cubinet_norm_args *args = &test->norm;
  verify_rows(test, &test->out, expected_of(args), verdict);
  if (args->sum != NULL)
    verify_rows(test, &test->second_out,
                (Expected){args->dtype, args->m, args->n, args->sum_stride, sum_row, true},
                verdict);
}

/* A matrix exists if `shape` has a stride for it. So many of the weights and the bias do. */
static void create(RowCase *test, cubinet_norm_args shape, int tables, Random *random) {
  *test = (RowCase){.norm = shape, .launch = launch, .verify = verify};
  cubinet_norm_args *args = &test->norm;
  const int64_t strides[] = {args->x_stride, args->residual_stride, args->gate_stride};
  const int width = args->flags & CUBINET_NORM_SHARED_WEIGHTS ? args->group_size : args->n;
  for (int i = X; i < WEIGHTS; ++i)
    if (strides[i] != 0)
      test->inputs[i] =
          create_matrix(args->dtype, args->m, args->n, (int)strides[i] - args->n, 1.5, random);
  for (int i = WEIGHTS; i < WEIGHTS + tables; ++i)
    test->inputs[i] = args->weight_dtype == CUBINET_FP32
                          ? create_floats((size_t)width, -1, 2, random)
                          : create_matrix(args->dtype, 1, width, 0, 1, random);
  test->out = create_output(2 * (size_t)(args->m * args->out_stride));
  if (args->sum_stride != 0)
    test->second_out = create_output(2 * (size_t)(args->m * args->sum_stride));
  const void **pointers[] = {&args->x, &args->residual, &args->gate, &args->weights, &args->bias};
  for (int i = 0; i < INPUTS; ++i)
    *pointers[i] = device_pointer(&test->inputs[i], 0);
  args->out = device_pointer(&test->out, 0);
  args->sum = device_pointer(&test->second_out, 0);
}

static void redirect(RowCase *test, const cubinet_quantize_args *rows) {
  TAKE_OUTPUT(test->norm, rows);
}

/* Returns the number of tables. */
static int draw_options(cubinet_norm_args *args, Random *random) {
  const int tables = random_below(random, 3);
  int64_t *strides[] = {&args->x_stride, &args->out_stride, &args->residual_stride,
                        &args->gate_stride};
  for (int i = 0; i < COUNT(strides); ++i)
    *strides[i] = i < 2 || one_in(random, 2) ? args->n + 8 * random_below(random, 3) : 0;
  args->sum_stride = args->residual_stride != 0 && !one_in(random, 3) ? args->n + 8 : 0;
  args->weight_dtype = one_in(random, 3) ? CUBINET_FP32 : 0;
  args->epsilon = one_in(random, 2) ? 1e-6F : 0.3F;
  args->flags =
      random_bits(random) &
      (CUBINET_NORM_CENTER | CUBINET_NORM_ROUND_FIRST |
       (tables > 0 ? CUBINET_NORM_OFFSET | CUBINET_NORM_SHARED_WEIGHTS : 0U) |
       (args->gate_stride != 0 ? CUBINET_NORM_GATE_FIRST | CUBINET_NORM_SIGMOID_GATE : 0U));
  return tables;
}

static void check_norm(int index, Random *random, Verdict *verdict) {
  const cubinet_kernel kernel = kernel_at(index);
  const int widest = find_property(&kernel, "n")->max;
  const struct {
    int m, groups, size;
  } shapes[] = {{150, 1, 8}, {40, 1, 24},  {9, 1, 128},  {7, 1, 504},    {5, 1, 512},
                {3, 1, 520}, {4, 1, 2056}, {2, 1, 7168}, {11, 5, 48},    {3, 9, 128},
                {2, 3, 384}, {2, 2, 1152}, {33, 7, 16},  {1, 1, widest}, {2, 1, widest - 8}};
  for (int i = 0; i < 4 * COUNT(shapes); ++i) {
    cubinet_norm_args args = {.size = sizeof args,
                              .dtype = find_property(&kernel, "dtype")->max,
                              .m = shapes[i / 4].m,
                              .n = shapes[i / 4].groups * shapes[i / 4].size,
                              .group_size = shapes[i / 4].size,
                              .kernel_name = kernel.name};
    const int tables = draw_options(&args, random);
    RowCase test;
    create(&test, args, tables, random);
    run_row_case(&test, verdict);
    if (args.group_size == args.n || args.group_size % 128 == 0)
      check_fused_quantisation(&test, expected_of(&args), redirect, random, verdict);
    destroy_row_case(&test);
  }
}

static cubinet_status create_timed(RowCase *test, RowShape shape, Random *random,
                                   cubinet_plan *plan) {
  const int64_t n = shape.n, residual = shape.option != 0 ? n : 0;
  create(test,
         (cubinet_norm_args){.size = sizeof test->norm,
                             .dtype = CUBINET_BF16,
                             .m = shape.m,
                             .n = shape.n,
                             .group_size = shape.n,
                             .x_stride = n,
                             .out_stride = n,
                             .residual_stride = residual,
                             .sum_stride = residual,
                             .epsilon = 1e-6F,
                             .kernel_name = shape.kernel_name},
         1, random);
  return cubinet_norm_match(&test->norm, &gpu.device, plan);
}

static const Role roles[] = {{"norm", check_norm}, {NULL}};
static const char *const usual_cases[] = {"norm/1x4096/residual", "norm/128x4096/residual",
                                          "norm/8192x4096/residual", "norm/8192x7168", NULL};
static const RowBench family = {"norm", (const char *const[]){"/residual", NULL}, create_timed};

DEFINE_ROW_CHECKS(norm);
