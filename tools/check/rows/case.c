#include "check/rows/case.h"

#include "check/busy.h"
#include "check/case_names.h"
#include "check/formats.h"
#include "check/quantize/case.h"
#include "check/timing.h"

enum { MOST_VERIFIED_ROWS = 256, SHORTEST_ROW = 64 };

void destroy_row_case(RowCase *test) {
  destroy_buffer(&test->out);
  destroy_buffer(&test->second_out);
  destroy_buffer(&test->workspace);
  for (int i = 0; i < MOST_ROW_INPUTS; ++i)
    destroy_buffer(&test->inputs[i]);
}

static void queue_case(const void *context, Verdict *verdict) {
  const RowCase *test = context;
  if (test->launch(test) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static void finish_case(const RowCase *test, Verdict *verdict) {
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->out) || !download(&test->second_out) || !guards_are_intact(&test->workspace))
    fail(verdict, "guard bytes were overwritten");
  test->verify(test, verdict);
}

void run_row_case(RowCase *test, Verdict *verdict) {
  check_when_busy(
      &(Call){"the call", queue_case, test, &test->norm.flags, {&test->out, &test->second_out}},
      verdict);
  queue_case(test, verdict);
  finish_case(test, verdict);
}

void verify_rows(const RowCase *test, const Buffer *out, Expected expected, Verdict *verdict) {
  const size_t m = (size_t)expected.m, n = (size_t)expected.n, stride = (size_t)expected.stride;
  const double tolerance = expected.is_exact ? 0 : row_tolerance(expected.dtype);
  double *right = allocate(2 * n, sizeof *right), *actual = right + n, difference = 0, norm = 0;
  const size_t step = m / MOST_VERIFIED_ROWS + 1;
  for (size_t row = (m - 1) % step; row < m; row += step) {
    expected.row(test, row, right);
    read_values(out, expected.dtype, row * stride, n, actual);
    for (size_t i = 0; i < n; ++i) {
      if (expected.is_exact)
        right[i] = decode_value(expected.dtype, encode_value(expected.dtype, right[i]));
      difference += (actual[i] - right[i]) * (actual[i] - right[i]);
      norm += right[i] * right[i];
    }
    for (size_t byte = 2 * n; byte < 2 * stride; ++byte)
      if (out->host[2 * row * stride + byte] != POISON)
        fail(verdict, "the gap after row %zu of %zu x %zu was written", row, m, n);
    if (n < SHORTEST_ROW && row + step < m)
      continue;
    const double error = difference == 0 ? 0 : sqrt(difference / norm);
    verdict->error = fmax(verdict->error, error);
    if (!(error <= tolerance))
      fail(verdict, "row %zu of %zu x %zu has an error of %.2g, with flags 0x%x", row, m, n, error,
           test->norm.flags);
    difference = norm = 0;
  }
  free(right);
}

static bool are_equal(const Buffer *a, const Buffer *b) {
  return download(a) && download(b) && memcmp(a->host, b->host, a->bytes) == 0;
}

void check_fused_quantisation(const RowCase *test, Expected shape,
                              void (*redirect)(RowCase *test, const cubinet_quantize_args *rows),
                              Random *random, Verdict *verdict) {
  const bool is_nvfp4 = shape.n % 16 == 0 && one_in(random, 2);
  cubinet_quantize_args rows = {.size = sizeof rows,
                                .dtype = shape.dtype,
                                .out_dtype = is_nvfp4 ? CUBINET_NVFP4 : CUBINET_E4M3,
                                .m = shape.m,
                                .k = shape.n,
                                .x_stride = shape.stride,
                                .out_stride = shape.n + 16 * random_below(random, 2)};
  if (is_nvfp4)
    rows.scale_layout = random_below(random, 3);
  else
    rows.scales = (cubinet_block_scales){NULL, 1, shape.m};
  if (one_in(random, 2))
    rows.flags = is_nvfp4 ? CUBINET_QUANTIZE_GLOBAL_DIVIDES : CUBINET_QUANTIZE_POWERS_OF_TWO;
  QuantizeCase apart, together;
  create_quantize_case(&apart, &rows, is_nvfp4 ? 0.7 : 0, random);
  create_quantize_case(&together, &rows, is_nvfp4 ? 0.7 : 0, random);
  apart.args.x = device_pointer(&test->out, 0);
  launch_quantize_case(&apart, verdict);
  RowCase fused = *test;
  redirect(&fused, &together.args);
  queue_case(&fused, verdict);
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!are_equal(&apart.out, &together.out) || !are_equal(&apart.scales, &together.scales))
    fail(verdict, "%d x %d to %s differs from two calls, with flags 0x%x", shape.m, shape.n,
         cubinet_dtype_name(rows.out_dtype), fused.norm.flags);
  destroy_quantize_case(&apart);
  destroy_quantize_case(&together);
}

bool parse_row_case(const RowBench *family, const char *name, RowShape *shape) {
  if (!take_word(&name, family->name) || !take_word(&name, "/") ||
      !take_number(&name, 1, 1 << 20, &shape->m, "x") ||
      !take_number(&name, 1, 1 << 24, &shape->n, ""))
    return false;
  for (int i = 0; family->options[i] != NULL; ++i)
    if (strcmp(name, family->options[i]) == 0)
      shape->option = i + 1;
  return *name == '\0' || shape->option != 0;
}

static void queue_copy(void *context, int copy) {
  const Copies *copies = context;
  queue_case((RowCase *)copies->cases + copy, copies->verdict);
}

static size_t bytes_moved(const RowCase *test) {
  size_t bytes = test->out.bytes + test->second_out.bytes;
  for (int i = 0; i < MOST_ROW_INPUTS; ++i)
    bytes += test->inputs[i].bytes;
  return bytes - test->unread_bytes;
}

void time_row_case(CreateRowCase *create, RowShape shape, Random *random, Result *result) {
  cubinet_plan plan = {.size = sizeof plan};
  RowCase first;
  if (create(&first, shape, random, &plan) != CUBINET_OK) {
    fail(&result->verdict, "%s", cubinet_last_error());
    destroy_row_case(&first);
    return;
  }
  const size_t bytes = bytes_moved(&first);
  const int count = copies_for(bytes);
  RowCase *copies = allocate((size_t)count, sizeof *copies);
  copies[0] = first;
  for (int i = 1; i < count; ++i)
    create(&copies[i], shape, random, &plan);
  result->kernel = main_kernel(&plan).name;
  result->bytes = (double)bytes;
  result->us = time_calls(queue_copy, &(Copies){copies, &result->verdict}, count);
  result->floor_us = time_copy(bytes / 2);
  finish_case(&copies[0], &result->verdict);
  for (int i = 0; i < count; ++i)
    destroy_row_case(&copies[i]);
  free(copies);
}

void bench_row_case(const RowBench *family, const char *kernel_name, Random *random,
                    Result *result) {
  RowShape shape = {.kernel_name = kernel_name};
  parse_row_case(family, result->name, &shape);
  result->request = json_pack("{s:i, s:i, s:s}", "m", shape.m, "n", shape.n, "option",
                              shape.option > 0 ? family->options[shape.option - 1] + 1 : "");
  time_row_case(family->create, shape, random, result);
}
