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

static const int *spans_of(const AttentionSpec *spec, int request) {
  return spec->spans + (ptrdiff_t)request * 2 * REQUEST_SPANS;
}

static int span_count_of(int request) {
  return REQUEST_SPANS - request % 2;
}

static ReferenceMask mask_without_tree(const AttentionSpec *spec, int request, long query) {
  const int first_new_key = spec->lengths[request] - queries_of(spec, request);
  const int first_key = spec->first_keys != NULL ? spec->first_keys[request] : 0;
  return (ReferenceMask){
      .position = query + (spec->positions != NULL ? spec->positions[request] : first_new_key),
      .causal = spec->causal,
      .first_key = first_key,
      .window = spec->window,
      .chunk = spec->chunk,
      .first_new_key = first_new_key,
      .query = query,
      .chunk_origin = spec->chunks_from_first_key ? first_key : 0,
      .lookahead = spec->lookahead,
      .spans = spec->spans != NULL ? spans_of(spec, request) : NULL,
      .span_count = span_count_of(request),
      .span_window = spec->span_window,
      .span_lookahead = spec->span_lookahead,
  };
}

ReferenceMask query_mask(const AttentionCase *test, int request, int query, int kv_head) {
  ReferenceMask mask = mask_without_tree(&test->spec, request, query);
  if (test->spec.selected != 0)
    restrict_to_list(test, first_query_of(test, request) + query, kv_head, &mask);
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
               (spec->overlaps ? CUBINET_DEPENDENT_LAUNCH : 0U) |
               (spec->portable ? CUBINET_ATTENTION_PORTABLE : 0U) |
               (spec->chunks_from_first_key ? CUBINET_ATTENTION_CHUNKS_FROM_FIRST_KEY : 0U) |
               (spec->chunk_invariant ? CUBINET_ATTENTION_CHUNK_INVARIANT : 0U) |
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
      .lookahead = spec->lookahead,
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

/* From 1/2 down to 1/1024. */
static void make_slopes(AttentionCase *test, Random *random) {
  cubinet_attention_args *args = &test->laid;
  if (test->spec.two_sided) {
    args->flags |= CUBINET_ATTENTION_SYMMETRIC_ALIBI;
    args->alibi_stride = args->q_heads;
  }
  const int count = (args->batch - 1) * args->alibi_stride + args->q_heads;
  test->slopes = create_input(sizeof(float) * (size_t)count);
  for (int i = 0; i < count; ++i)
    ((float *)test->slopes.host)[i] = (float)exp2(-1 - 9 * random_fraction(random));
  upload(&test->slopes);
  args->alibi_slopes = device_pointer(&test->slopes, 0);
}

/* They take anything from no weight to nearly all. */
static void make_sinks(AttentionCase *test, Random *random) {
  cubinet_attention_args *args = &test->laid;
  args->sink_dtype = test->spec.sink_dtype;
  test->sinks = create_input((args->sink_dtype != 0 ? 2 : sizeof(float)) * (size_t)args->q_heads);
  for (int head = 0; head < args->q_heads; ++head) {
    const double sink = 8 * random_fraction(random) - 4;
    if (args->sink_dtype != 0)
      set_values(&test->sinks, args->sink_dtype, (size_t)head, 1, sink);
    else
      ((float *)test->sinks.host)[head] = (float)sink;
  }
  upload(&test->sinks);
  args->sinks = device_pointer(&test->sinks, 0);
}

/* Spans are laid end to end, after one that no request has. */
static void make_spans(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  test->span_offsets = create_input(sizeof(int) * ((size_t)spec->batch + 1));
  test->spans = create_input(sizeof(int[2]) * ((size_t)spec->batch * REQUEST_SPANS + 1));
  int *offsets = (int *)test->span_offsets.host, (*spans)[2] = (int(*)[2])test->spans.host;
  offsets[0] = 1;
  spans[0][1] = INT32_MAX;
  for (int i = 0; i < spec->batch; ++i) {
    offsets[i + 1] = offsets[i] + span_count_of(i);
    memcpy(spans + offsets[i], spans_of(spec, i), sizeof *spans * (size_t)span_count_of(i));
  }
  upload(&test->span_offsets);
  upload(&test->spans);
  args->span_offsets = device_pointer(&test->span_offsets, 0);
  args->spans = device_pointer(&test->spans, 0);
  args->span_count = offsets[spec->batch];
  args->span_window = spec->span_window;
  args->span_lookahead = spec->span_lookahead;
}

/* The same items in 64 bits. */
static const int32_t *widened(const AttentionCase *test, Buffer *wide, const Buffer *narrow) {
  *wide = create_input(sizeof(int64_t) * (size_t)test->spec.batch);
  for (int i = 0; i < test->spec.batch; ++i)
    ((int64_t *)wide->host)[i] = ((const int *)narrow->host)[i];
  upload(wide);
  return device_pointer(wide, 0);
}

static void widen_indices(AttentionCase *test) {
  cubinet_attention_args *args = &test->laid;
  if (args->kv_lens != NULL) {
    args->kv_lens = widened(test, &test->wide_lengths, &test->lengths);
    args->flags |= CUBINET_ATTENTION_INT64_KV_LENS;
  }
  if (args->page_table_rows != NULL) {
    args->page_table_rows = widened(test, &test->wide_rows, &test->places);
    args->flags |= CUBINET_ATTENTION_INT64_ROWS;
  }
}

/* Those of queries and outputs interleave. In a padded case, the outputs' divide. */
static void make_head_scales(AttentionCase *test, Random *random) {
  cubinet_attention_args *args = &test->laid;
  test->head_scales = create_floats(2 * (size_t)(args->batch * args->kv_heads), 0.6, 1.4, random);
  args->q_scales = args->out_scales =
      (cubinet_head_scales){device_pointer(&test->head_scales, 0), 2 * (int64_t)args->kv_heads, 2};
  ++args->out_scales.data;
  args->flags |= test->spec.padded ? CUBINET_ATTENTION_OUT_SCALES_DIVIDE : 0U;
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
  if (spec->wide)
    widen_indices(test);
  if (spec->spans != NULL)
    make_spans(test);
  if (spec->alibi)
    make_slopes(test, random);
  if (spec->sinks)
    make_sinks(test, random);
  if (spec->head_scales)
    make_head_scales(test, random);
  if (spec->tree)
    make_tree(test, random);
  if (spec->selected != 0)
    make_lists(test, random);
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

/* Moves the last channels of the queries to a tensor of their own, on the device only. */
static void split_queries(AttentionCase *test) {
  cubinet_attention_args *args = &test->laid;
  const size_t kept = 2 * (size_t)args->head_dim_v, moved = 2 * (size_t)args->head_dim - kept;
  const size_t rows = (size_t)(args->q_count * args->q_heads);
  test->q_rope = create_input(rows * moved);
  for (int pass = 0; pass < 2; ++pass) {
    for (int64_t row = 0; row < (int64_t)rows; ++row) {
      unsigned char *tail = test->q.host + kept +
                            2 * (row / args->q_heads * args->q_token_stride +
                                 row % args->q_heads * args->q_head_stride);
      unsigned char *own = test->q_rope.host + (size_t)row * moved;
      memcpy(pass == 0 ? own : tail, pass == 0 ? tail : own, moved);
      if (pass == 0)
        memset(tail, POISON, moved);
    }
    upload(pass == 0 ? &test->q : &test->q_rope);
  }
  args->q_rope = device_pointer(&test->q_rope, 0);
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
  if (args->q_rope != NULL) {
    args->q_token_stride = test->laid.q_token_stride;
    args->q_head_stride = test->laid.q_head_stride;
  }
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
  if (format_bits(spec->kv_dtype) == 8 && spec->scales >= PER_CHANNEL) /* a kernel may need them */
    test->laid.k.scale_mode = test->laid.v.scale_mode =
        spec->scales == PER_TOKEN ? CUBINET_SCALE_PER_TOKEN : CUBINET_SCALE_PER_CHANNEL;
  if (spec->selected == 0 && !match(test, verdict))
    return false;
  make_attention_cache(test, random);
  make_options(test, random);
  if (!match(test, verdict)) /* the scales may change the plan */
    return false;
  make_queries(test, random);
  if (spec->split_queries && spec->latent && spec->head_dim == 576 && spec->head_dim_v == 512)
    split_queries(test);
  make_outputs(test);
  leave_defaults_zero(test);
  return true;
}

void destroy_attention_case(AttentionCase *test) {
  Buffer *const buffers[] = {
      &test->q,           &test->out,          &test->lse,       &test->pool,
      &test->tables,      &test->lengths,      &test->scales,    &test->workspace,
      &test->places,      &test->first_keys,   &test->positions, &test->slopes,
      &test->sinks,       &test->q_offsets,    &test->tree,      &test->zero_points,
      &test->shift,       &test->smooth,       &test->spans,     &test->span_offsets,
      &test->head_scales, &test->wide_lengths, &test->wide_rows, &test->q_rope,
      &test->lists,       &test->list_lens,    &test->listed};
  for (size_t i = 0; i < sizeof buffers / sizeof(Buffer *); ++i)
    destroy_buffer(buffers[i]);
}

bool launch_attention_case(const AttentionCase *test, Verdict *verdict) {
  return cubinet_attention(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}
