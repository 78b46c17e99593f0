/* The cases that every gather kernel must pass, and its benchmark. */
#include "check/formats.h"
#include "check/rows/case.h"

enum { TABLE, IDS };

static cubinet_status launch(const RowCase *test) {
  return cubinet_gather(&test->gather, gpu.stream);
}

static void gather_row(const RowCase *test, size_t row, double *values) {
  const cubinet_gather_args *args = &test->gather;
  const void *ids = test->inputs[IDS].host;
  const int64_t id = args->flags & CUBINET_GATHER_INT64_IDS ? ((const int64_t *)ids)[row]
                                                            : ((const int32_t *)ids)[row];
  const bool is_inside = id >= args->first_id && id - args->first_id < args->table_rows;
  const double scale =
      args->scale != 0 ? decode_value(args->dtype, encode_value(args->dtype, args->scale)) : 1;
  if (is_inside)
    read_values(&test->inputs[TABLE], args->dtype,
                (size_t)((id - args->first_id) * args->table_stride), (size_t)args->n, values);
  for (int i = 0; i < args->n; ++i)
    values[i] = is_inside ? values[i] * scale : 0;
}

static void verify(const RowCase *test, Verdict *verdict) {
  const cubinet_gather_args *args = &test->gather;
  verify_rows(test, &test->out,
              (Expected){args->dtype, args->m, args->n, args->out_stride, gather_row, true},
              verdict);
}

/* With `strays`, the first ids are at and beyond the table's ends. */
static void create(RowCase *test, cubinet_gather_args shape, bool strays, Random *random) {
  *test = (RowCase){.gather = shape, .launch = launch, .verify = verify};
  cubinet_gather_args *args = &test->gather;
  const bool is_wide = (args->flags & CUBINET_GATHER_INT64_IDS) != 0;
  const int64_t first = args->first_id, end = first + args->table_rows;
  const int64_t edges[] = {first,
                           end - 1,
                           first - 1,
                           end,
                           -1,
                           INT32_MIN,
                           is_wide ? first + (INT64_C(1) << 32) : INT32_MAX};
  test->inputs[TABLE] = create_matrix(args->dtype, args->table_rows, args->n,
                                      (int)args->table_stride - args->n, 1, random);
  test->inputs[IDS] = create_input((size_t)args->m * (is_wide ? 8 : 4));
  for (int i = 0; i < args->m; ++i) {
    const int64_t id =
        strays && i < COUNT(edges) ? edges[i] : first + random_below(random, args->table_rows);
    if (is_wide)
      ((int64_t *)test->inputs[IDS].host)[i] = id;
    else
      ((int32_t *)test->inputs[IDS].host)[i] = (int32_t)id;
  }
  upload(&test->inputs[IDS]);
  test->out = create_output(2 * (size_t)(args->m * args->out_stride));
  args->table = device_pointer(&test->inputs[TABLE], 0);
  args->ids = device_pointer(&test->inputs[IDS], 0);
  args->out = device_pointer(&test->out, 0);
}

static void check_gather(int index, Random *random, Verdict *verdict) {
  static const int widths[] = {8, 576, 2048, 2056};
  const cubinet_kernel kernel = kernel_at(index);
  for (int i = 0; i < 4 * COUNT(widths); ++i) {
    const int n = widths[i / 4];
    RowCase test;
    create(&test,
           (cubinet_gather_args){.size = sizeof test.gather,
                                 .flags = i % 2 ? CUBINET_GATHER_INT64_IDS : 0,
                                 .dtype = find_property(&kernel, "dtype")->max,
                                 .m = 7 + random_below(random, 40),
                                 .n = n,
                                 .table_rows = 1 + random_below(random, 50),
                                 .table_stride = n + 8 * random_below(random, 2),
                                 .out_stride = n + 8 * random_below(random, 2),
                                 .first_id = one_in(random, 2) ? 0 : 1000,
                                 .scale = i % 4 < 2 ? 0 : sqrtf((float)n),
                                 .kernel_name = kernel.name},
           true, random);
    run_row_case(&test, verdict);
    destroy_row_case(&test);
  }
}

/* The table has four rows for each token, so that few are read twice. */
static cubinet_status create_timed(RowCase *test, RowShape shape, Random *random,
                                   cubinet_plan *plan) {
  create(test,
         (cubinet_gather_args){.size = sizeof test->gather,
                               .dtype = CUBINET_BF16,
                               .m = shape.m,
                               .n = shape.n,
                               .table_rows = 4 * shape.m,
                               .table_stride = shape.n,
                               .out_stride = shape.n,
                               .kernel_name = shape.kernel_name},
         false, random);
  test->unread_bytes = test->inputs[TABLE].bytes - test->out.bytes;
  return cubinet_gather_match(&test->gather, &gpu.device, plan);
}

static const Role roles[] = {{"gather", check_gather}, {NULL}};
static const char *const usual_cases[] = {"gather/128x4096", "gather/8192x4096", NULL};
static const RowBench family = {"gather", (const char *const[]){NULL}, create_timed};

DEFINE_ROW_CHECKS(gather);
