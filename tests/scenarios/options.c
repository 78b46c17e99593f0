/* Masks, scores, batch invariance and the validation call. */
#include <string.h>

#include "scenarios/scenario.h"

/* Eight keys, of which the last two are queries. */
static AttentionSpec as_pair(AttentionSpec spec) {
  static const int length = 8;
  spec.lengths = &length;
  spec.q_len = 2;
  spec.causal = true;
  return spec;
}

static void expect_pair(AttentionCase *test, double first, double second) {
  expect_right(test);
  expect_row(test, 0, 0, first);
  expect_row(test, 1, 0, second);
  destroy_attention_case(test);
}

/* The keys left of the window are NaN, in an e4m3 cache too. */
static void window_with(AttentionSpec spec) {
  spec = as_pair(spec);
  spec.window = 4;
  for (int i = spec.kernel_name != NULL; i < 2; ++i, spec.kv_dtype = CUBINET_E4M3) {
    AttentionCase test = make_case(spec);
    expect_right(&test);
    make_ramp(&test, 0, 1);
    expect_pair(&test, 4.5, 5.5);
  }
}

static void sink_with(AttentionSpec spec) {
  spec = as_pair(spec);
  spec.sinks = true;
  AttentionCase test = make_case(spec);
  expect_right(&test);
  make_ramp(&test, 1, 0);
  *(float *)test.sinks.host = 0;
  upload(&test.sinks);
  expect_pair(&test, 7.0 / 8, 8.0 / 9);
}

/* The sink leaves 256 keys of value 96 a share of 2^-112, which bf16 can still hold. */
SCENARIO("option/dominant-sink", dominant_sink, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.dtype = CUBINET_BF16;
  spec.kv_dtype = CUBINET_INT8;
  spec.lengths = (int[]){256};
  spec.sinks = true;
  AttentionCase test = make_case(spec);
  make_ramp(&test, 96, 0);
  *(float *)test.sinks.host = (float)(120 * M_LN2);
  upload(&test.sinks);
  expect_right(&test);
  expect_row(&test, 0, 0, 96 * 0x1p-112);
  destroy_attention_case(&test);
}

static void soft_cap_with(AttentionSpec spec) {
  spec.lengths = (int[]){2};
  spec.soft_cap = 1;
  AttentionCase test = make_case(spec);
  expect_right(&test);
  make_ramp(&test, 1, -1);
  set_values(&test.q, spec.dtype, 0, 128, 1);
  for (int token = 0; token < 2; ++token)
    set_values(&test.pool, spec.dtype, cache_row(&test, false, 0, token, 0), 128,
               token == 0 ? 100 / sqrt(128) : 0);
  upload(&test.q);
  upload(&test.pool);
  expect_right(&test);
  expect_row(&test, 0, 0, 0.731);
  destroy_attention_case(&test);
}

/* Scores that rise by 30 with every tile, and then a long tail 14 below the top. */
static void steep_scores_with(AttentionSpec spec) {
  spec.lengths = (int[]){4000};
  spec.sm_budget = 1;
  AttentionCase test = make_case(spec);
  set_values(&test.q, spec.dtype, 0, 128, 1);
  for (int token = 0; token < 4000; ++token) {
    const int tile = token / 16;
    const double score = token < 400 ? 30 * (tile - 25) : token == 400 ? 0 : -14;
    set_values(&test.pool, spec.dtype, cache_row(&test, false, 0, token, 0), 128,
               score / sqrt(128));
    set_values(&test.pool, spec.dtype, cache_row(&test, true, 0, token, 0), 128, token != 400);
  }
  upload(&test.q);
  upload(&test.pool);
  expect_right(&test);
  destroy_attention_case(&test);
}

/* Scores near 10^9, where fp32 has steps of 64. Key 100 has the largest by far. */
static void huge_scores_with(AttentionSpec spec) {
  spec.lengths = (int[]){300};
  spec.lse = NO_LSE;
  AttentionCase test = make_case(spec);
  make_ramp(&test, 0, 1);
  set_values(&test.q, spec.dtype, 0, 128, 10000);
  for (int token = 0; token < 300; ++token)
    set_values(&test.pool, spec.dtype, cache_row(&test, false, 0, token, 0), 128,
               token == 100 ? 9000 : 8000 + token);
  upload(&test.q);
  upload(&test.pool);
  expect_right(&test);
  expect_row(&test, 0, 0, 100);
  destroy_attention_case(&test);
}

SCENARIO("option/window", window, OPEN_GPU) {
  on_each_kernel(window_with);
}

SCENARIO("option/sink", sink, OPEN_GPU) {
  on_each_kernel(sink_with);
}

SCENARIO("option/soft-cap", soft_cap, OPEN_GPU) {
  on_each_kernel(soft_cap_with);
}

SCENARIO("option/extreme-scores", extreme_scores, OPEN_GPU) {
  on_each_kernel(steep_scores_with);
  on_each_kernel(huge_scores_with);
}

/* Runs requests `first` to `first + count - 1` of the case under a bound, and returns the bits of
 * request `watched`. */
static void run_part(const AttentionCase *test, int first, int count, int bound, bool as_graph,
                     int watched, unsigned char *bits) {
  cubinet_attention_args args = test->laid;
  args.batch = count;
  args.q_count = 0;
  args.max_kv_len = bound;
  args.kv_lens += first;
  args.k.page_table += first * args.page_table_stride;
  args.q = device_pointer(&test->q, 2 * (size_t)(first * args.q_token_stride));
  args.out = device_pointer(&test->out, 2 * (size_t)(first * args.out_token_stride));
  args.lse += first * args.lse_token_stride;
  fill_device(&test->out, POISON);
  fill_device(&test->lse, POISON);
  if (as_graph)
    begin_capture();
  EXPECT(cubinet_attention(&args, gpu.stream) == CUBINET_OK);
  if (as_graph) {
    DriverGraphExec graph = end_capture();
    GPU_CALL(cuGraphLaunch, graph, gpu.stream);
    GPU_CALL(cuGraphExecDestroy, graph);
  }
  await_attention_case(test);
  EXPECT(download(&test->out) && download(&test->lse));
  const size_t row = test->out.bytes / (size_t)test->spec.batch,
               sums = test->lse.bytes / (size_t)test->spec.batch;
  memcpy(bits, test->out.host + (size_t)watched * row, row);
  memcpy(bits + row, test->lse.host + (size_t)watched * sums, sums);
}

SCENARIO("option/batch-invariance", batch_invariance, OPEN_GPU) {
  enum { BATCH = 32, HEADS = 4, BITS = HEADS * (128 * 2 + 4) };
  static const int watched_lengths[] = {4097, 100, 20000};
  int lengths[BATCH];
  for (int i = 0; i < BATCH; ++i)
    lengths[i] = i < COUNT(watched_lengths) ? 0 : random_below(&draws, 1200);
  for (int i = 0; i < COUNT(watched_lengths); ++i)
    lengths[5 + 9 * i] = watched_lengths[i];
  AttentionSpec spec = base_spec();
  spec.batch = BATCH;
  spec.q_per_kv = HEADS;
  spec.lengths = lengths;
  spec.max_kv_len = 131072;
  spec.invariant = true;
  spec.peaked = false;
  AttentionCase test = make_case(spec);
  expect_right(&test);

  for (int i = 0; i < COUNT(watched_lengths); ++i) {
    const int watched = 5 + 9 * i;
    unsigned char among[BITS], other[BITS];
    run_part(&test, 0, BATCH, 131072, false, watched, among);
    for (int way = 0; way < 5; ++way) {
      const int count = way < 4 ? 1 : 3;
      test.laid.sm_budget = way < 4 ? 0 : 1;
      run_part(&test, watched + 1 - count, count, way % 2 ? lengths[watched] : 131072, way / 2 == 1,
               watched, other);
      EXPECT(memcmp(among, other, BITS) == 0);
    }
    test.laid.sm_budget = 0;
  }
  destroy_attention_case(&test);
}

/* Plants a bad item. The validation call must name it, and a launch must survive it. */
static void expect_named(AttentionCase *test, const Buffer *array, int64_t index, int value,
                         const char *request, const char *field) {
  int *item = (int *)array->host + index;
  const int good = *item;
  EXPECT(cubinet_attention_validate(&test->args, gpu.stream) == CUBINET_OK);
  *item = value;
  upload(array);
  EXPECT(cubinet_attention_validate(&test->args, gpu.stream) == CUBINET_INVALID_ARGUMENT);
  EXPECT(error_names(request) && error_names(field));
  EXPECT(launch_attention_case(test, verdict));
  await_attention_case(test);
  EXPECT(download(&test->out) && download(&test->workspace));
  *item = good;
  upload(array);
}

SCENARIO("option/validation", validation, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.batch = 3;
  spec.lengths = (int[]){17, 400, 33};
  spec.first_keys = (int[]){0, 40, 0};
  spec.layout = ONE_POOL;
  AttentionCase test = make_case(spec);
  const int64_t stride = test.laid.page_table_stride;
  expect_named(&test, &test.lengths, 2, 401, "request 2", "kv_lens");
  expect_named(&test, &test.lengths, 0, -1, "request 0", "kv_lens");
  expect_named(&test, &test.first_keys, 2, -1, "request 2", "first_keys");
  expect_named(&test, &test.tables, stride + 24, test.args.page_count, "request 1", "k.page_table");
  expect_named(&test, &test.tables, 5 * stride + 2, -1, "request 2", "v.page_table");
  destroy_attention_case(&test);

  spec.layout = TOKEN_MAJOR;
  spec.queries = (int[]){1, 40, 2};
  test = make_case(spec);
  expect_named(&test, &test.q_offsets, 0, -1, "request 0", "q_offsets");
  expect_named(&test, &test.q_offsets, 2, 0, "request 1", "q_offsets");
  expect_named(&test, &test.q_offsets, 2, 43, "request 1", "q_offsets");
  expect_named(&test, &test.q_offsets, 3, INT32_MAX, "request 2", "q_offsets");
  destroy_attention_case(&test);

  spec.queries = NULL;
  for (int i = 0; i < 4; ++i) {
    static const char *const fields[] = {"page_table_rows", "page_table_offsets", "page_table_rows",
                                         "kv_offsets"};
    spec.page_size = i < 2 ? 16 : 0;
    spec.addressing = i % 2 ? BY_OFFSET_ALONE : BY_ROW;
    test = make_case(spec);
    expect_named(&test, &test.places, 2 + i % 2, INT32_MAX, "request 2", fields[i]);
    expect_named(&test, &test.places, 0, -7, "request 0", fields[i]);
    if (i == 1)
      expect_named(&test, &test.lengths, 0, 33, "request 0", fields[i]);
    destroy_attention_case(&test);
  }
}
