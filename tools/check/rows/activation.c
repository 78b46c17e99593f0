/* The cases that every activation kernel must pass, and its benchmark. */
#include "check/nonlinearity.h"
#include "check/rows/case.h"

enum { X, UP };

static cubinet_status launch(const RowCase *test) {
  return cubinet_activation(&test->activation, gpu.stream);
}

static void activate_row(const RowCase *test, size_t row, double *values) {
  const cubinet_activation_args *args = &test->activation;
  const Curve curve = {args->activation, args->gate_limit, args->up_limit};
  const size_t step = args->flags & CUBINET_ACTIVATION_INTERLEAVED ? 2 : 1;
  for (size_t i = 0; i < (size_t)args->n; ++i) {
    double pair[2] = {0};
    read_values(&test->inputs[X], args->dtype, row * (size_t)args->x_stride + step * i, step, pair);
    if (args->up != NULL)
      read_values(&test->inputs[UP], args->dtype, row * (size_t)args->up_stride + i, 1, &pair[1]);
    values[i] =
        step == 2 || args->up != NULL ? gated(curve, pair[0], pair[1]) : activated(curve, pair[0]);
  }
}

static Expected expected_of(const cubinet_activation_args *args) {
  return (Expected){args->dtype, args->m, args->n, args->out_stride, activate_row};
}

static void verify(const RowCase *test, Verdict *verdict) {
  verify_rows(test, &test->out, expected_of(&test->activation), verdict);
}

/* `up` exists if `shape` has a stride for it. */
static void create(RowCase *test, cubinet_activation_args shape, Random *random) {
  *test = (RowCase){.activation = shape, .launch = launch, .verify = verify};
  cubinet_activation_args *args = &test->activation;
  const int width = args->flags & CUBINET_ACTIVATION_INTERLEAVED ? 2 * args->n : args->n;
  test->inputs[X] =
      create_matrix(args->dtype, args->m, width, (int)args->x_stride - width, 1.5, random);
  if (args->up_stride != 0)
    test->inputs[UP] =
        create_matrix(args->dtype, args->m, args->n, (int)args->up_stride - args->n, 1.5, random);
  test->out = create_output(2 * (size_t)(args->m * args->out_stride));
  args->x = device_pointer(&test->inputs[X], 0);
  args->up = device_pointer(&test->inputs[UP], 0);
  args->out = device_pointer(&test->out, 0);
}

static void redirect(RowCase *test, const cubinet_quantize_args *rows) {
  TAKE_OUTPUT(test->activation, rows);
}

/* Every function is tried alone, with `up`, and interleaved. */
static void check_activation(int index, Random *random, Verdict *verdict) {
  static const struct { int m, n; } shapes[] = {{40, 8}, {3, 128}, {9, 136}, {130, 80}, {2, 2064}};
  const cubinet_kernel kernel = kernel_at(index);
  for (int i = 0; i < 54; ++i) {
    const int form = i % 3, n = shapes[i % COUNT(shapes)].n;
    const Curve curve = draw_curve(i / 3, form != 0, random);
    const cubinet_activation_args args = {
        .size = sizeof args,
        .flags = form == 2 ? CUBINET_ACTIVATION_INTERLEAVED : 0,
        .dtype = find_property(&kernel, "dtype")->max,
        .m = shapes[i % COUNT(shapes)].m,
        .n = n,
        .x_stride = (form == 2 ? 2 * n : n) + 8 * random_below(random, 2),
        .up_stride = form == 1 ? n + 16 * random_below(random, 2) : 0,
        .out_stride = n + 8 * random_below(random, 2),
        .activation = curve.kind,
        .gate_limit = curve.gate_limit,
        .up_limit = curve.up_limit,
        .kernel_name = kernel.name};
    RowCase test;
    create(&test, args, random);
    run_row_case(&test, verdict);
    check_fused_quantisation(&test, expected_of(&args), redirect, random, verdict);
    destroy_row_case(&test);
  }
}

static cubinet_status create_timed(RowCase *test, RowShape shape, Random *random,
                                   cubinet_plan *plan) {
  create(test,
         (cubinet_activation_args){.size = sizeof test->activation,
                                   .dtype = CUBINET_BF16,
                                   .m = shape.m,
                                   .n = shape.n,
                                   .x_stride = shape.n,
                                   .up_stride = shape.n,
                                   .out_stride = shape.n,
                                   .activation = shape.option != 0 ? CUBINET_ACTIVATION_GELU_TANH
                                                                   : CUBINET_ACTIVATION_SILU,
                                   .kernel_name = shape.kernel_name},
         random);
  return cubinet_activation_match(&test->activation, &gpu.device, plan);
}

static const Role roles[] = {{"activation", check_activation}, {NULL}};
static const char *const usual_cases[] = {"activation/1x14336", "activation/128x14336",
                                          "activation/8192x14336", NULL};
static const RowBench family = {"activation", (const char *const[]){"/gelu", NULL}, create_timed};

DEFINE_ROW_CHECKS(activation);
