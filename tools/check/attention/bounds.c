/* Requests that go beyond what the host declared. Each must be served whole or get NaN, and leave
 * the others as they were. */
#include "check/attention/entry.h"

/* On the device alone, since the reference follows the host's copy. */
static void set_item(const Buffer *array, int64_t index, int value) {
  int *item = (int *)array->host + index;
  const int sound = *item;
  *item = value;
  upload(array);
  *item = sound;
}

static void tighten_bound(AttentionCase *test) {
  test->args.max_kv_len = 3;
  test->args.page_table_stride = test->laid.page_table_stride;
  test->args.kv_capacity =
      test->args.page_size == 0 && test->args.kv_offsets == NULL ? test->laid.max_kv_len : 0;
}

/* Request 1 is the longest, and fills its last page. */
static void outgrow_table(AttentionCase *test) {
  const int spare_page = test->spec.addressing == BY_OFFSET ? test->spec.page_size : 0;
  set_item(&test->lengths, 1, test->spec.lengths[1] + spare_page + 1);
  test->spoilt = 1;
}

static void leave_table(AttentionCase *test) {
  set_item(&test->places, 1, (int)test->laid.page_table_size);
  test->spoilt = 1;
}

static void lose_page(AttentionCase *test, int request, int entry) {
  set_item(&test->tables, request * test->laid.page_table_stride + entry,
           entry == 0 ? -1 : test->laid.page_count);
  test->spoilt = request;
}

static void lose_first_page(AttentionCase *test) {
  lose_page(test, 2, 0);
}

static void lose_last_page(AttentionCase *test) {
  lose_page(test, 1, test->spec.lengths[1] / test->spec.page_size - 1);
}

static void exceed_queries(AttentionCase *test) {
  test->args.max_q_len = test->spec.queries[1] - 1;
  test->spoilt = 1;
}

/* Its low half alone would be a sound length. */
static void overflow_length(AttentionCase *test) {
  set_item(&test->wide_lengths, 3, 1);
  test->spoilt = 1;
}

static void leave_spans(AttentionCase *test) {
  set_item(&test->span_offsets, 0, -1);
  test->spoilt = 0;
}

static void clear_padding(AttentionCase *test) {
  test->args.flags |= CUBINET_ATTENTION_CLEAR_PADDING;
}

void check_bounds(const Entry *entry) {
  const int step = entry->tile_tokens, lengths[] = {step + 3, 10 * step, 5, 2 * step};
  const int queries[] = {1, 3, 2, 0}, spans[COUNT(lengths) * 2 * REQUEST_SPANS] = {0};
  const struct {
    const char *name;
    Change *change;
    AttentionSpec spec;
  } cases[] = {
      {"longer than the bound", tighten_bound, {.page_size = 16}},
      {"invariant beyond the bound", tighten_bound, {.page_size = 16, .invariant = true}},
      {"packed beyond the bound", tighten_bound, {.addressing = BY_OFFSET_ALONE}},
      {"contiguous beyond the bound", tighten_bound, {.sm_budget = 1}},
      {"longer than its row", outgrow_table, {.page_size = 16}},
      {"longer than its entries",
       outgrow_table,
       {.page_size = 16, .addressing = BY_OFFSET, .sinks = true}},
      {"longer than the cache", outgrow_table, {.sm_budget = 1, .queries = queries}},
      {"a row outside the table", leave_table, {.page_size = 16, .addressing = BY_ROW}},
      {"a first page outside the pool", lose_first_page, {.page_size = 16, .sm_budget = 1}},
      {"a last page outside the pool", lose_last_page, {.page_size = 16, .sm_budget = 1}},
      {"a split with a lost page", lose_last_page, {.page_size = 4, .queries = queries}},
      {"more queries than the bound", exceed_queries, {.page_size = 16, .queries = queries}},
      {"a length beyond 32 bits", overflow_length, {.page_size = 16, .wide = true}},
      {"spans outside their table", leave_spans, {.causal = true, .spans = spans}},
      {"cleared padding", clear_padding, {.page_size = 16, .queries = queries, .padded = true}},
  };
  for (int i = 0; i < COUNT(cases); ++i) {
    AttentionSpec spec = cases[i].spec;
    spec.batch = COUNT(lengths);
    spec.lengths = lengths;
    spec.kv_heads = 1;
    spec.q_per_kv = 3;
    run_changed_case(entry, cases[i].name, spec, cases[i].change, 0);
  }
}
