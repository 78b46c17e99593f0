#include "check/attention/case.h"

#include <string.h>

#include "check/formats.h"

enum { GAP = 8 };

int queries_of(const AttentionSpec *spec, int request) {
  return spec->queries != NULL ? spec->queries[request] : spec->q_len > 0 ? spec->q_len : 1;
}

int first_query_of(const AttentionCase *test, int request) {
  return test->spec.queries != NULL ? ((const int *)test->q_offsets.host)[request]
                                    : request * queries_of(&test->spec, 0);
}

static ReferenceMask mask_without_tree(const AttentionSpec *spec, int request, long query) {
  const int first_new_key = spec->lengths[request] - queries_of(spec, request);
  return (ReferenceMask){
      .position = query + (spec->positions != NULL ? spec->positions[request] : first_new_key),
      .causal = spec->causal,
      .first_key = spec->first_keys != NULL ? spec->first_keys[request] : 0,
      .window = spec->window,
      .chunk = spec->chunk,
      .first_new_key = first_new_key,
      .query = query,
  };
}

ReferenceMask query_mask(const AttentionCase *test, int request, int query) {
  ReferenceMask mask = mask_without_tree(&test->spec, request, query);
  if (test->spec.tree)
    mask.tree = (const uint32_t *)test->tree.host +
                (first_query_of(test, request) + query) * test->laid.tree_mask_stride;
  return mask;
}

/* If any query sees it, the one nearest to it does. */
bool key_is_seen(const AttentionSpec *spec, int request, int key) {
  const long last = queries_of(spec, request) - 1;
  const long own = key - mask_without_tree(spec, request, 0).position;
  const ReferenceMask mask = mask_without_tree(spec, request,
                                               own < 0      ? 0
                                               : own < last ? own
                                                            : last);
  return last >= 0 && reference_sees(&mask, key);
}

/* Ragged queries have a row that no request owns at each end. */
static void describe_queries(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  args->max_q_len = spec->q_len > 0 ? spec->q_len : 1;
  args->q_count = (int64_t)spec->batch * args->max_q_len;
  if (spec->queries == NULL)
    return;
  test->q_offsets = create_input(sizeof(int) * ((size_t)spec->batch + 1));
  int *offsets = (int *)test->q_offsets.host;
  offsets[0] = 1;
  for (int i = 0; i < spec->batch; ++i) {
    offsets[i + 1] = offsets[i] + spec->queries[i];
    if (spec->queries[i] > args->max_q_len)
      args->max_q_len = spec->queries[i];
  }
  upload(&test->q_offsets);
  args->q_offsets = device_pointer(&test->q_offsets, 0);
  args->q_count = offsets[spec->batch] + 1;
}

static void describe_shape(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  *args = (cubinet_attention_args){
      .size = sizeof *args,
      .flags = (spec->lse == BASE2_LSE ? CUBINET_ATTENTION_LSE_BASE2 : 0U) |
               (spec->causal ? CUBINET_ATTENTION_CAUSAL : 0U) |
               (spec->latent ? CUBINET_ATTENTION_LATENT : 0U) |
               (spec->portable ? CUBINET_ATTENTION_PORTABLE : 0U) |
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
      .softmax_scale = spec->softmax_scale,
      .out_dtype = spec->out_dtype,
  };
  describe_queries(test);
  for (int request = 0; request < spec->batch; ++request)
    if (spec->lengths[request] > args->max_kv_len)
      args->max_kv_len = spec->lengths[request];
  const bool raw_codes = spec->scales == NO_SCALES && format_bits(spec->kv_dtype) < 16;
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

/* Three bits in four are set, whatever they mean, and those past the last query too. */
static void make_tree(AttentionCase *test, Random *random) {
  cubinet_attention_args *args = &test->laid;
  args->tree_mask_stride = (args->max_q_len + 31) / 32 + test->spec.padded;
  test->tree = create_input(sizeof(uint32_t) * (size_t)(args->q_count * args->tree_mask_stride));
  for (size_t i = 0; i < test->tree.bytes / sizeof(uint32_t); ++i) {
    const uint32_t half = random_bits(random);
    ((uint32_t *)test->tree.host)[i] = half | random_bits(random);
  }
  upload(&test->tree);
  args->tree_mask = device_pointer(&test->tree, 0);
}

/* An 8-bit output has a scale that saturates a few values. */
static void make_shaping(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  if (spec->out_dtype != 0)
    args->out_scale = spec->out_dtype == CUBINET_INT8 ? 30 : 150;
  if (!spec->shaped)
    return;
  const size_t count = (size_t)args->q_heads * (size_t)spec->head_dim_v;
  test->shift = create_floats(count, -0.5, 0.5, random);
  test->smooth = create_floats(count, 0.5, 1.5, random);
  args->out_shift = device_pointer(&test->shift, 0);
  args->out_smooth = device_pointer(&test->smooth, 0);
  args->out_max = spec->out_dtype != 0 ? 2 * args->out_scale : 2;
  args->out_min = -0.75F * args->out_max;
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
  if (spec->tree)
    make_tree(test, random);
  make_shaping(test, random);
}

static void make_queries(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  args->q_head_stride = spec->head_dim + (spec->padded ? GAP : 0);
  args->q_token_stride = args->q_head_stride * (args->q_heads + (spec->padded ? 2 : 0));
  const size_t bytes = 2 * (size_t)(args->q_count * args->q_token_stride);
  test->q = spec->timed ? create_repeating(bytes) : create_input(bytes);
  Palette palette;
  mix_palette(&palette, spec->dtype, ldexp(spec->peaked ? 6 : 1, spec->query_exponent), random);
  if (spec->timed)
    paint(&test->q, &palette, 0, test->q.period / 2, random);
  for (int row = first_query_of(test, 0); row < first_query_of(test, spec->batch) && !spec->timed;
       ++row)
    for (int head = 0; head < args->q_heads; ++head)
      paint(&test->q, &palette, (size_t)(row * args->q_token_stride + head * args->q_head_stride),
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
  args->lse_head_stride = spec->padded ? args->q_count + 1 : 1;
  args->out_token_stride = args->lse_token_stride * row;
  args->out_head_stride = args->lse_head_stride * row;
  const size_t rows = (size_t)args->q_heads * (size_t)(args->q_count + spec->padded);
  test->out = create_output((spec->out_dtype != 0 ? 1 : 2) * rows * (size_t)row);
  if (spec->lse != NO_LSE)
    test->lse = create_output(sizeof(float) * rows);
  if (spec->workspace == NULL)
    test->workspace = create_scratch(test->plan.workspace_bytes);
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
        args->lse_token_stride = args->lse_head_stride = args->page_table_stride =
            args->tree_mask_stride = 0;
  if (test->spec.queries == NULL)
    args->q_count = 0;
  if (!test->spec.padded)
    args->k.scale_page_stride = args->k.scale_token_stride = args->k.scale_head_stride =
        args->v.scale_page_stride = args->v.scale_token_stride = args->v.scale_head_stride = 0;
  if (test->spec.layout == TOKEN_MAJOR)
    args->k.page_stride = args->k.token_stride = args->k.head_stride = args->v.page_stride =
        args->v.token_stride = args->v.head_stride = 0;
  if (test->spec.latent && test->spec.padded)
    args->v = args->k;
}

static bool match(AttentionCase *test, Verdict *verdict) {
  return cubinet_attention_match(&test->laid, &gpu.device, &test->plan) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}

bool create_attention_case(AttentionCase *test, const AttentionSpec *spec, Random *random,
                           Verdict *verdict) {
  *test = (AttentionCase){.spec = *spec, .spoilt = -1, .plan.size = sizeof test->plan};
  if (spec->head_dim_v == 0)
    test->spec.head_dim_v = spec->head_dim;
  describe_shape(test);
  if (!match(test, verdict))
    return false;
  make_attention_cache(test, random);
  make_options(test, random);
  if (!match(test, verdict)) /* the scales may change the plan */
    return false;
  make_queries(test, random);
  make_outputs(test);
  leave_defaults_zero(test);
  return true;
}

void destroy_attention_case(AttentionCase *test) {
  Buffer *const buffers[] = {&test->q,      &test->out,        &test->lse,       &test->pool,
                             &test->tables, &test->lengths,    &test->scales,    &test->workspace,
                             &test->places, &test->first_keys, &test->positions, &test->slopes,
                             &test->sinks,  &test->q_offsets,  &test->tree,      &test->zero_points,
                             &test->shift,  &test->smooth};
  for (size_t i = 0; i < sizeof buffers / sizeof(Buffer *); ++i)
    destroy_buffer(buffers[i]);
}

bool launch_attention_case(const AttentionCase *test, Verdict *verdict) {
  return cubinet_attention(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}
