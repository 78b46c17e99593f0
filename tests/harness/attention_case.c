#include "harness/attention_case.h"

#include <string.h>

#include "reference/formats.h"

enum { GAP = 8 };

ReferenceMask request_mask(const AttentionSpec *spec, int request) {
  return (ReferenceMask){
      .position = spec->positions != NULL ? spec->positions[request] : spec->lengths[request] - 1,
      .causal = spec->causal,
      .first_key = spec->first_keys != NULL ? spec->first_keys[request] : 0,
      .window = spec->window,
      .chunk = spec->chunk,
  };
}

static void describe_shape(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  *args = (cubinet_attention_args){
      .size = sizeof *args,
      .flags = (spec->lse == BASE2_LSE ? CUBINET_ATTENTION_LSE_BASE2 : 0U) |
               (spec->causal ? CUBINET_ATTENTION_CAUSAL : 0U) |
               (spec->invariant ? CUBINET_ATTENTION_BATCH_INVARIANT : 0U),
      .dtype = spec->dtype,
      .kv_dtype = spec->kv_dtype,
      .batch = spec->batch,
      .q_heads = spec->kv_heads * spec->q_per_kv,
      .kv_heads = spec->kv_heads,
      .head_dim = spec->head_dim,
      .head_dim_v = spec->head_dim_v,
      .max_kv_len = spec->max_kv_len > 0 ? spec->max_kv_len : 1,
      .page_size = spec->page_size,
      .kernel_name = spec->kernel_name,
      .sm_budget = spec->sm_budget,
      .window = spec->window,
      .chunk = spec->chunk,
      .soft_cap = spec->soft_cap,
  };
  for (int request = 0; request < spec->batch; ++request)
    if (spec->lengths[request] > args->max_kv_len)
      args->max_kv_len = spec->lengths[request];
  const bool raw_codes = spec->scales == NO_SCALES && format_bytes(spec->kv_dtype) == 1;
  if (spec->query_exponent != 0 || raw_codes)
    args->softmax_scale = (float)(ldexp(1, -spec->query_exponent) / sqrt(spec->head_dim) /
                                  (raw_codes ? code_spread(spec) : 1));
}

/* Null if `items` is. */
static const int *per_request(const AttentionCase *test, Buffer *buffer, const int *items) {
  if (items != NULL) {
    *buffer = create_input(sizeof(int) * (size_t)test->spec.batch);
    memcpy(buffer->host, items, buffer->bytes);
    upload(buffer);
  }
  return device_pointer(buffer, 0);
}

/* Slopes from 1/2 down to 1/1024, or sinks that take anything from no weight to nearly all. */
static const float *per_head(const AttentionCase *test, Buffer *buffer, bool slopes,
                             Random *random) {
  *buffer = create_input(sizeof(float) * (size_t)test->laid.q_heads);
  for (int head = 0; head < test->laid.q_heads; ++head)
    ((float *)buffer->host)[head] =
        (float)(slopes ? exp2(-1 - 9 * random_fraction(random)) : 8 * random_fraction(random) - 4);
  upload(buffer);
  return device_pointer(buffer, 0);
}

static void make_options(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const bool no_lengths = spec->addressing == BY_OFFSET_ALONE && spec->page_size == 0;
  args->kv_lens = per_request(test, &test->lengths, no_lengths ? NULL : spec->lengths);
  args->first_keys = per_request(test, &test->first_keys, spec->first_keys);
  args->first_positions = per_request(test, &test->positions, spec->positions);
  if (spec->alibi)
    args->alibi_slopes = per_head(test, &test->slopes, true, random);
  if (spec->sinks)
    args->sinks = per_head(test, &test->sinks, false, random);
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
}

/* Padded outputs are also transposed, with heads outermost. */
static void make_outputs(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int64_t row = spec->head_dim_v + (spec->padded ? 2 * GAP : 0);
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
  if (args->head_dim_v == args->head_dim)
    args->head_dim_v = 0;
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
  if (spec->head_dim_v == 0)
    test->spec.head_dim_v = spec->head_dim;
  describe_shape(test);
  if (cubinet_attention_match(&test->laid, &gpu.device, &test->plan) != CUBINET_OK)
    return fail(verdict, "%s", cubinet_last_error());
  make_attention_cache(test, random);
  make_options(test, random);
  make_queries(test, random);
  make_outputs(test);
  leave_defaults_zero(test);
  return true;
}

void destroy_attention_case(AttentionCase *test) {
  Buffer *const buffers[] = {&test->q,      &test->out,        &test->lse,       &test->pool,
                             &test->tables, &test->lengths,    &test->scales,    &test->workspace,
                             &test->places, &test->first_keys, &test->positions, &test->slopes,
                             &test->sinks};
  for (size_t i = 0; i < sizeof buffers / sizeof(Buffer *); ++i)
    destroy_buffer(buffers[i]);
}

bool launch_attention_case(const AttentionCase *test, Verdict *verdict) {
  return cubinet_attention(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}
