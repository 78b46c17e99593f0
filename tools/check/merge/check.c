/* The cases that every merge entry must pass, and their reference. */
#include <stdlib.h>

#include "check/busy.h"
#include "check/formats.h"
#include "check/operator.h"

enum { TOKENS = 7, HEADS = 5, ROWS = TOKENS * HEADS, LARGEST_HEAD_DIM = 576, GAP = 8 };

/* The result is one more part, or else part 0. Odd parts have heads outermost, and gaps. */
typedef struct MergeCase {
  cubinet_merge_args args;
  cubinet_partial parts[CUBINET_MERGE_MAX_PARTS + 1];
  Buffer out[CUBINET_MERGE_MAX_PARTS + 1], lse[CUBINET_MERGE_MAX_PARTS + 1];
} MergeCase;

static size_t out_index(const cubinet_partial *part, int row) {
  return (size_t)(row / HEADS * part->out_token_stride + row % HEADS * part->out_head_stride);
}

static float *lse_of(const MergeCase *test, int part, int row) {
  const cubinet_partial *own = &test->parts[part];
  return (float *)test->lse[part].host + row / HEADS * own->lse_token_stride +
         row % HEADS * own->lse_head_stride;
}

/* Row 0 is empty in every part, and others in some. An empty row's values are NaN. */
static void make_part(MergeCase *test, int index, Random *random) {
  const bool odd = index % 2 != 0;
  const int64_t width = test->args.head_dim + (odd ? GAP : 0), token = odd ? 1 : HEADS,
                head = odd ? TOKENS : 1;
  test->out[index] = create_output(2 * (size_t)(ROWS * width));
  test->lse[index] = create_output(sizeof(float) * ROWS);
  test->parts[index] =
      (cubinet_partial){device_pointer(&test->out[index], 0), token * width, head * width,
                        device_pointer(&test->lse[index], 0), token,         head};
  Palette palette;
  mix_palette(&palette, test->args.dtype, 1, random);
  for (int row = 0; row < ROWS && index < test->args.part_count; ++row) {
    const bool empty = row == 0 || one_in(random, 5);
    const int level = 300 * (row % 3 - 1);
    *lse_of(test, index, row) = !empty ? (float)(level + 3 * random_normal(random))
                                : odd  ? INFINITY
                                       : -INFINITY;
    if (!empty)
      paint(&test->out[index], &palette, out_index(&test->parts[index], row),
            (size_t)test->args.head_dim, random);
  }
  upload(&test->out[index]);
  upload(&test->lse[index]);
}

/* Returns the lse. */
static double reference_merge(const MergeCase *test, int row, double *out) {
  const double unit = test->args.flags & CUBINET_MERGE_LSE_BASE2 ? M_LN2 : 1;
  double sum = 0, values[LARGEST_HEAD_DIM];
  for (int part = 0; part < test->args.part_count; ++part) {
    if (isinf(*lse_of(test, part, row)))
      continue;
    const double weight = exp(unit * *lse_of(test, part, row));
    read_values(&test->out[part], test->args.dtype, out_index(&test->parts[part], row),
                (size_t)test->args.head_dim, values);
    for (int d = 0; d < test->args.head_dim; ++d)
      out[d] = (out[d] * sum + values[d] * weight) / (sum + weight);
    sum += weight;
  }
  return log(sum) / unit;
}

static void queue_merge(const void *args, Verdict *verdict) {
  if (cubinet_merge(args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static void run_and_verify(MergeCase *test, int result, Verdict *verdict) {
  const size_t width = (size_t)test->args.head_dim;
  double *expected = allocate(ROWS * width, sizeof *expected), sums[ROWS], actual[LARGEST_HEAD_DIM];
  for (int row = 0; row < ROWS; ++row)
    sums[row] = reference_merge(test, row, expected + (size_t)row * width);
  check_when_busy(&(Call){"merge",
                          queue_merge,
                          &test->args,
                          &test->args.flags,
                          {&test->out[result], &test->lse[result]}},
                  verdict);
  queue_merge(&test->args, verdict);
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->out[result]) || !download(&test->lse[result]))
    fail(verdict, "guard bytes were overwritten");
  for (int row = 0; row < ROWS; ++row) {
    read_values(&test->out[result], test->args.dtype, out_index(&test->parts[result], row), width,
                actual);
    double difference = 0, norm = 0;
    for (size_t d = 0; d < width; ++d) {
      const double right = expected[(size_t)row * width + d];
      difference += (actual[d] - right) * (actual[d] - right);
      norm += right * right;
    }
    const double error = difference == 0 ? 0 : sqrt(difference / norm),
                 lse = *lse_of(test, result, row);
    verdict->error = fmax(verdict->error, error);
    if (!(error <= row_tolerance(test->args.dtype)) ||
        !(lse == sums[row] || fabs(lse - sums[row]) <= 1e-3))
      fail(verdict, "%d parts of %zu channels, row %d: error %.2g, and lse %g for %g",
           test->args.part_count, width, row, error, lse, sums[row]);
  }
  free(expected);
}

static void check_merge(int index, Random *random, Verdict *verdict) {
  static const int head_dims[] = {8, 64, 80, 128, 256, 264, LARGEST_HEAD_DIM};
  static const int counts[] = {1, 2, 3, CUBINET_MERGE_MAX_PARTS};
  const cubinet_kernel kernel = kernel_at(index);
  for (int i = 0; i < COUNT(head_dims) * COUNT(counts); ++i) {
    const int count = counts[i % COUNT(counts)], result = one_in(random, 2) ? 0 : count;
    MergeCase test = {{.size = sizeof test.args,
                       .flags = one_in(random, 2) ? CUBINET_MERGE_LSE_BASE2 : 0,
                       .dtype = find_property(&kernel, "dtype")->max,
                       .q_count = TOKENS,
                       .q_heads = HEADS,
                       .head_dim = head_dims[i / COUNT(counts)],
                       .part_count = count,
                       .kernel_name = kernel.name}};
    for (int part = 0; part <= count; ++part)
      make_part(&test, part, random);
    test.args.parts = test.parts;
    test.args.result = test.parts[result];
    run_and_verify(&test, result, verdict);
    for (int part = 0; part <= count; ++part) {
      destroy_buffer(&test.out[part]);
      destroy_buffer(&test.lse[part]);
    }
  }
}

const Checks merge_checks = {(const Role[]){{"merge", check_merge}, {NULL}}};
