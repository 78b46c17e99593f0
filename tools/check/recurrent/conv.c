/* The cases that the causal convolution must pass, and its benchmark. */
#include <stdlib.h>

#include "check/busy.h"
#include "check/case_names.h"
#include "check/formats.h"
#include "check/nonlinearity.h"
#include "check/operator.h"
#include "check/recurrent/batch.h"
#include "check/timing.h"

typedef struct ConvCase {
  cubinet_causal_conv_args args;
  Batch batch;
  Buffer x, out, weights, bias;
} ConvCase;

/* With drafts, the reference's state is just the window. */
static double advance(const void *context, int token, int head, double *state, double *output) {
  const ConvCase *test = context;
  const cubinet_causal_conv_args *args = &test->args;
  const size_t channels = (size_t)args->channels, taps = (size_t)args->width;
  const size_t rows = args->states.accepted != NULL ? taps - 1 : (size_t)args->state_len;
  (void)head;
  for (size_t c = 0; c < channels; ++c) {
    const double x = number_at(&test->x, args->dtype, (size_t)(token * args->x_stride) + c, 0);
    double sum = number_at(&test->bias, args->weight_dtype, c, 0);
    for (size_t tap = 0; tap < taps; ++tap)
      sum += number_at(&test->weights, args->weight_dtype, c * taps + tap, 0) *
             (tap == taps - 1 ? x : state[(rows + 1 + tap - taps) * channels + c]);
    output[c] = args->activation == CUBINET_ACTIVATION_SILU ? sum * logistic(sum) : sum;
    for (size_t row = 0; row < rows; ++row)
      state[row * channels + c] = row + 1 < rows ? state[(row + 1) * channels + c] : x;
  }
  return 0;
}

static Buffer create_weights(cubinet_dtype dtype, int count, Random *random) {
  return dtype == CUBINET_FP32 ? create_floats((size_t)count, -1, 1, random)
                               : create_matrix(dtype, 1, count, 0, 0.5, random);
}

static void create(ConvCase *test, cubinet_causal_conv_args shape, BatchShape batch,
                   Random *random) {
  *test = (ConvCase){shape};
  cubinet_causal_conv_args *args = &test->args;
  batch.heads = 1;
  batch.rows = args->state_len;
  batch.columns = args->channels;
  batch.drafts_in_slot = true;
  create_batch(&test->batch, batch, random);
  args->size = sizeof *args;
  args->flags = test->batch.flags;
  args->states = test->batch.args;
  args->state_row_stride = test->batch.row_stride;
  args->state_channel_stride = test->batch.column_stride;
  test->x = create_matrix(args->dtype, args->states.tokens, args->channels,
                          (int)args->x_stride - args->channels, 1, random);
  test->out = create_output(2 * (size_t)(args->states.tokens * args->out_stride));
  test->weights = create_weights(args->weight_dtype, args->channels * args->width, random);
  if (!one_in(random, 3))
    test->bias = create_weights(args->weight_dtype, args->channels, random);
  args->x = device_pointer(&test->x, 0);
  args->out = device_pointer(&test->out, 0);
  args->weights = device_pointer(&test->weights, 0);
  args->bias = device_pointer(&test->bias, 0);
}

static void destroy(ConvCase *test) {
  destroy_batch(&test->batch);
  destroy_buffer(&test->x);
  destroy_buffer(&test->out);
  destroy_buffer(&test->weights);
  destroy_buffer(&test->bias);
}

static void queue(const void *args, Verdict *verdict) {
  if (cubinet_causal_conv(args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

/* A state holds inputs, so it is exact. */
static void run(ConvCase *test, Verdict *verdict) {
  cubinet_causal_conv_args *args = &test->args;
  check_when_busy(&(Call){"causal_conv",
                          queue,
                          args,
                          &args->flags,
                          {&test->out, &test->batch.pool, &test->batch.save_pool}},
                  verdict);
  queue(args, verdict);
  verify_batch(&test->batch,
               &(Recurrence){test, &test->out, args->dtype, args->out_stride, 0, args->channels,
                             row_tolerance(args->dtype), 0, advance},
               verdict);
}

static void check_conv(int index, Random *random, Verdict *verdict) {
  static const int mixed[] = {1, 0, 2, 33, 3, 100, 32, 1, 64, 31, 9}, drafts[] = {4, 1, 0, 3, 2, 4};
  const cubinet_kernel kernel = kernel_at(index);
  const cubinet_dtype dtype = find_property(&kernel, "dtype")->max;
  for (int turn = 0; turn < 12 * ERRAND_COUNT; ++turn) {
    const Errand errand = (Errand)(turn % ERRAND_COUNT);
    const bool is_short = errand >= DRAFTS, is_ragged = !one_in(random, 4);
    const int width = 2 + turn / ERRAND_COUNT % 3, channels = turn % 7 == 0 ? 520 : 72;
    const int longest = is_short ? 4 : !is_ragged ? 1 + 33 * (turn % 3) : turn % 4 == 0 ? 20 : 100;
    const cubinet_causal_conv_args shape = {
        .dtype = dtype,
        .channels = channels,
        .width = width,
        .activation = one_in(random, 3) ? CUBINET_ACTIVATION_NONE : CUBINET_ACTIVATION_SILU,
        .x_stride = channels + 8 * random_below(random, 2),
        .out_stride = channels + 8 * random_below(random, 2),
        .weight_dtype = one_in(random, 2) ? CUBINET_FP32 : dtype,
        .state_len = width - 1 + (errand == DRAFTS ? longest - 1 : random_below(random, 2)),
        .kernel_name = kernel.name};
    ConvCase test;
    create(&test, shape,
           (BatchShape){errand, is_short ? COUNT(drafts) : COUNT(mixed),
                        !is_ragged ? NULL
                        : is_short ? drafts
                                   : mixed,
                        longest, one_in(random, 3) ? CUBINET_FP32 : dtype,
                        .is_transposed = one_in(random, 2)},
           random);
    run(&test, verdict);
    destroy(&test);
  }
}

typedef struct TimedShape {
  int batch, length, channels;
} TimedShape;

static bool parse_case(const char *name, TimedShape *shape) {
  return take_word(&name, "causal_conv/") && take_number(&name, 1, 1 << 12, &shape->batch, "x") &&
         take_number(&name, 1, 1 << 17, &shape->length, "x") &&
         take_number(&name, 1, 1 << 16, &shape->channels, "") && *name == '\0';
}

static bool is_case(const char *name) {
  return parse_case(name, &(TimedShape){0});
}

static void queue_copy(void *context, int copy) {
  const Copies *copies = context;
  queue(&((ConvCase *)copies->cases)[copy].args, copies->verdict);
}

static void bench(const char *kernel_name, Random *random, Result *result) {
  TimedShape timed = {0};
  parse_case(result->name, &timed);
  const cubinet_causal_conv_args shape = {.dtype = CUBINET_BF16,
                                          .channels = timed.channels,
                                          .width = 4,
                                          .activation = CUBINET_ACTIVATION_SILU,
                                          .x_stride = timed.channels,
                                          .out_stride = timed.channels,
                                          .weight_dtype = CUBINET_BF16,
                                          .state_len = 3,
                                          .kernel_name = kernel_name};
  const size_t bytes =
      4 * (size_t)timed.batch * (size_t)(timed.length + 3) * (size_t)timed.channels;
  const int count = copies_for(bytes);
  ConvCase *copies = allocate((size_t)count, sizeof *copies);
  for (int i = 0; i < count; ++i)
    create(&copies[i], shape,
           (BatchShape){PLAIN, timed.batch, NULL, timed.length, CUBINET_BF16, .is_timed = true},
           random);
  cubinet_plan plan = {.size = sizeof plan};
  run(copies, &result->verdict);
  if (cubinet_causal_conv_match(&copies->args, &gpu.device, &plan) == CUBINET_OK) {
    result->kernel = main_kernel(&plan).name;
    result->bytes = (double)bytes;
    result->us = time_calls(queue_copy, &(Copies){copies, &result->verdict}, count);
    result->floor_us = time_copy(bytes / 2);
  }
  for (int i = 0; i < count; ++i)
    destroy(&copies[i]);
  free(copies);
}

const Checks causal_conv_checks = {(const Role[]){{"causal_conv", check_conv}, {NULL}},
                                   (const char *const[]){"causal_conv/1x1x8192",
                                                         "causal_conv/256x1x8192",
                                                         "causal_conv/1x8192x8192", NULL},
                                   is_case, bench};
