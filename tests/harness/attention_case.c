#include "harness/attention_case.h"

#include <stdlib.h>
#include <string.h>

#include "reference/formats.h"

enum { GAP = 8 };

static int pages_of(const AttentionSpec *spec, int length) {
  return (length + spec->page_size - 1) / spec->page_size;
}

static double code_spread(const AttentionSpec *spec) {
  if (spec->kv_dtype == CUBINET_E4M3)
    return spec->small_codes ? 0.01 : 100;
  return spec->kv_dtype == CUBINET_INT8 ? 40 : 1;
}

static void describe_shape(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  *args = (cubinet_attention_args){
      .size = sizeof *args,
      .flags = spec->lse == BASE2_LSE ? CUBINET_ATTENTION_LSE_BASE2 : 0,
      .dtype = spec->dtype,
      .kv_dtype = spec->kv_dtype,
      .batch = spec->batch,
      .q_heads = spec->kv_heads * spec->q_per_kv,
      .kv_heads = spec->kv_heads,
      .head_dim = spec->head_dim,
      .max_kv_len = spec->max_kv_len > 0 ? spec->max_kv_len : 1,
      .page_size = spec->page_size,
      .page_count = spec->page_size > 0 && !spec->timed ? SPARE_PAGES : 0,
      .kernel_name = spec->kernel_name,
      .sm_budget = spec->sm_budget,
  };
  for (int request = 0; request < spec->batch; ++request) {
    const int length = spec->lengths[request];
    if (length > args->max_kv_len)
      args->max_kv_len = length;
    if (spec->page_size > 0)
      args->page_count += pages_of(spec, length) * (spec->layout == ONE_POOL ? 2 : 1);
  }
  const bool raw_codes = spec->scales == NO_SCALES && format_bytes(spec->kv_dtype) == 1;
  if (spec->query_exponent != 0 || raw_codes)
    args->softmax_scale = (float)(ldexp(1, -spec->query_exponent) / sqrt(spec->head_dim) /
                                  (raw_codes ? code_spread(spec) : 1));
}

/* Returns the elements in the pool. */
static size_t lay_out_cache(AttentionCase *test) {
  cubinet_attention_args *args = &test->laid;
  const int64_t pages = args->page_size > 0 ? args->page_count : args->batch;
  const int64_t tokens = args->page_size > 0 ? args->page_size : args->max_kv_len;
  const int64_t row = args->head_dim, page = tokens * args->kv_heads * row;
  const int64_t layouts[LAYOUT_COUNT][4] = {
      [TOKEN_MAJOR] = {page, args->kv_heads * row, row, pages * page},
      [HEAD_MAJOR] = {2 * page, row, tokens * row, page},
      [JOINT_ROWS] = {2 * page, 2 * row, 2 * tokens * row, row},
      [ONE_POOL] = {page, row, tokens * row, 0},
  };
  const int64_t *layout = layouts[test->spec.layout];
  args->k = args->v = (cubinet_cache){
      .page_stride = layout[0], .token_stride = layout[1], .head_stride = layout[2]};
  test->v_offset = (size_t)layout[3];
  return (size_t)(pages * page * (test->spec.layout == ONE_POOL ? 1 : 2));
}

/* Entries past a request's last page name a page of NaN, or none at all. */
static void make_tables(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  int *ids = allocate((size_t)args->page_count, sizeof *ids);
  for (int i = 0; i < args->page_count; ++i) {
    const int other = random_below(random, i + 1);
    ids[i] = ids[other];
    ids[other] = i;
  }
  if (spec->page_order != NULL)
    memcpy(ids, spec->page_order, (size_t)args->page_count * sizeof *ids);

  const int stride = pages_of(spec, args->max_kv_len) + (spec->padded ? 3 : 0);
  const int rows = spec->batch * (spec->layout == ONE_POOL ? 2 : 1);
  const int unused[] = {ids[args->page_count - 1], -1, INT32_MAX};
  test->tables = create_input(sizeof(int) * (size_t)rows * (size_t)stride);
  int *entry = (int *)test->tables.host;
  for (int row = 0, taken = 0; row < rows; ++row)
    for (int i = 0, pages = pages_of(spec, spec->lengths[row % spec->batch]); i < stride; ++i)
      *entry++ = i < pages ? ids[taken++] : unused[(row + i) % 3];
  upload(&test->tables);
  free(ids);

  args->page_table_stride = stride;
  args->k.page_table = device_pointer(&test->tables, 0);
  if (spec->layout == ONE_POOL)
    args->v.page_table = device_pointer(&test->tables, test->tables.bytes / 2);
}

size_t cache_row(const AttentionCase *test, bool values, int request, int token, int kv_head) {
  const cubinet_attention_args *args = &test->laid;
  int page = request;
  if (args->page_size > 0) {
    const int row = request + (values && test->spec.layout == ONE_POOL ? args->batch : 0);
    page =
        ((const int *)test->tables.host)[row * args->page_table_stride + token / args->page_size];
    token %= args->page_size;
  }
  return (values ? test->v_offset : 0) +
         (size_t)(page * args->k.page_stride + token * args->k.token_stride +
                  kv_head * args->k.head_stride);
}

static void make_cache(AttentionCase *test, size_t elements, Random *random) {
  const AttentionSpec *spec = &test->spec;
  const size_t size = format_bytes(spec->kv_dtype);
  Palette palette;
  mix_palette(&palette, spec->kv_dtype, code_spread(spec), random);
  test->pool = spec->timed ? create_repeating(elements * size) : create_input(elements * size);
  if (spec->timed)
    paint(&test->pool, &palette, 0, test->pool.period / size, random);
  for (int request = 0; request < spec->batch && !spec->timed; ++request)
    for (int token = 0; token < spec->lengths[request]; ++token)
      for (int i = 0; i < 2 * spec->kv_heads; ++i)
        paint(&test->pool, &palette, cache_row(test, i % 2, request, token, i / 2),
              (size_t)spec->head_dim, random);
  upload(&test->pool);
  test->laid.k.data = device_pointer(&test->pool, 0);
  test->laid.v.data = device_pointer(&test->pool, test->v_offset * size);
}

/* K's scales, then V's. */
static void make_scales(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  const size_t count = spec->scales == PER_HEAD ? (size_t)spec->kv_heads : 1;
  test->scales = create_input(2 * count * sizeof(float));
  for (size_t i = 0; i < 2 * count; ++i)
    ((float *)test->scales.host)[i] = (float)((0.5 + random_fraction(random)) / code_spread(spec));
  upload(&test->scales);
  test->laid.k.scales = device_pointer(&test->scales, 0);
  test->laid.v.scales = device_pointer(&test->scales, count * sizeof(float));
  test->laid.k.scale_mode = test->laid.v.scale_mode =
      spec->scales == PER_HEAD ? CUBINET_SCALE_PER_HEAD : CUBINET_SCALE_PER_TENSOR;
}

static void make_queries(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  args->q_head_stride = spec->head_dim + (spec->padded ? GAP : 0);
  args->q_token_stride = args->q_head_stride * (args->q_heads + (spec->padded ? 2 : 0));
  test->q = create_input(2 * (size_t)(spec->batch * args->q_token_stride));
  Palette palette;
  mix_palette(&palette, spec->dtype, ldexp(spec->peaked ? 6 : 1, spec->query_exponent), random);
  for (int request = 0; request < spec->batch; ++request)
    for (int head = 0; head < args->q_heads; ++head)
      paint(&test->q, &palette,
            (size_t)(request * args->q_token_stride + head * args->q_head_stride),
            (size_t)spec->head_dim, random);
  upload(&test->q);
  args->q = device_pointer(&test->q, 0);

  test->lengths = create_input(sizeof(int) * (size_t)spec->batch);
  memcpy(test->lengths.host, spec->lengths, test->lengths.bytes);
  upload(&test->lengths);
  args->kv_lens = device_pointer(&test->lengths, 0);
}

/* Padded outputs are also transposed, with heads outermost. */
static void make_outputs(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int64_t row = spec->head_dim + (spec->padded ? 2 * GAP : 0);
  args->lse_token_stride = spec->padded ? 1 : args->q_heads;
  args->lse_head_stride = spec->padded ? spec->batch + 1 : 1;
  args->out_token_stride = args->lse_token_stride * row;
  args->out_head_stride = args->lse_head_stride * row;
  const size_t rows = (size_t)args->q_heads * (size_t)(spec->batch + spec->padded);
  test->out = create_output(2 * rows * (size_t)row);
  if (spec->lse != NO_LSE)
    test->lse = create_output(sizeof(float) * rows);
  if (spec->workspace == NULL)
    test->workspace = create_output(test->plan.workspace_bytes);
  args->out = device_pointer(&test->out, 0);
  args->lse = device_pointer(&test->lse, 0);
  args->workspace = device_pointer(spec->workspace != NULL ? spec->workspace : &test->workspace, 0);
  args->workspace_bytes = test->plan.workspace_bytes;
}

static void leave_defaults_zero(AttentionCase *test) {
  cubinet_attention_args *args = &test->args;
  *args = test->laid;
  if (!test->spec.padded)
    args->q_token_stride = args->q_head_stride = args->out_token_stride = args->out_head_stride =
        args->lse_token_stride = args->lse_head_stride = args->page_table_stride = 0;
  if (test->spec.layout == TOKEN_MAJOR)
    args->k.page_stride = args->k.token_stride = args->k.head_stride = args->v.page_stride =
        args->v.token_stride = args->v.head_stride = 0;
}

bool create_attention_case(AttentionCase *test, const AttentionSpec *spec, Random *random,
                           Verdict *verdict) {
  *test = (AttentionCase){.spec = *spec, .plan.size = sizeof test->plan};
  describe_shape(test);
  if (cubinet_attention_match(&test->laid, &gpu.device, &test->plan) != CUBINET_OK)
    return fail(verdict, "%s", cubinet_last_error());
  const size_t elements = lay_out_cache(test);
  if (spec->page_size > 0)
    make_tables(test, random);
  make_cache(test, elements, random);
  if (format_bytes(spec->kv_dtype) == 1 && spec->scales != NO_SCALES)
    make_scales(test, random);
  make_queries(test, random);
  make_outputs(test);
  leave_defaults_zero(test);
  return true;
}

void destroy_attention_case(AttentionCase *test) {
  Buffer *const buffers[] = {&test->q,      &test->out,     &test->lse,    &test->pool,
                             &test->tables, &test->lengths, &test->scales, &test->workspace};
  for (size_t i = 0; i < sizeof buffers / sizeof(Buffer *); ++i)
    destroy_buffer(buffers[i]);
}

bool launch_attention_case(const AttentionCase *test, Verdict *verdict) {
  return cubinet_attention(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}
