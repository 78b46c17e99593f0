#include "check/cache_write/case.h"

#include <string.h>

static const float kTheta = 500000, kRopeScale = 1.5F;

int heads_in(const WriteCase *test, int section) {
  if (section == 2 && test->spec.layer.latent)
    return 0;
  return section > 0 ? test->layer.laid.kv_heads : test->spec.no_q ? 0 : test->layer.laid.q_heads;
}

int channels_in(const WriteCase *test, int section) {
  return section < 2 ? test->layer.spec.head_dim : test->layer.spec.head_dim_v;
}

int input_channels(const WriteCase *test, int section) {
  if (section == 0 || !test->spec.layer.latent)
    return channels_in(test, section);
  const int joined = test->spec.joined ? channels_in(test, 2) : 0;
  return section == 1 ? channels_in(test, 1) - joined : joined;
}

int norm_channels(const WriteCase *test) {
  return channels_in(test, test->spec.layer.latent ? 2 : 1);
}

static size_t width_of(const WriteCase *test, int section) {
  return (size_t)heads_in(test, section > 0) * (size_t)input_channels(test, section);
}

/* K and V of the last token are zero. */
static void make_input(WriteCase *test, Random *random) {
  const WriteSpec *spec = &test->spec;
  const size_t tokens = (size_t)test->args.q_count, size = spec->int32 ? 4 : 2;
  const size_t all = width_of(test, 0) + width_of(test, 1) + width_of(test, 2);
  test->input = (spec->layer.timed ? create_repeating : create_input)(tokens * all * size);
  Palette palette;
  mix_palette(&palette, spec->layer.dtype, 1, random);
  for (size_t i = 0; i < test->input.period / 4 && spec->int32; ++i)
    ((int *)test->input.host)[i] = random_below(random, 1 << 26) - (1 << 25);
  if (!spec->int32)
    paint(&test->input, &palette, 0, test->input.period / 2, random);
  const size_t last = (size_t)first_query_of(&test->layer, spec->layer.batch) - 1;
  for (size_t i = 0, before = 0; i < SECTIONS; before += width_of(test, (int)i++)) {
    test->starts[i] = spec->fused ? before : before * tokens;
    test->token_strides[i] = spec->fused ? all : width_of(test, (int)i);
    if (i > 0 && !spec->layer.timed)
      memset(test->input.host + size * (test->starts[i] + last * test->token_strides[i]), 0,
             size * width_of(test, (int)i));
  }
  upload(&test->input);
}

static cubinet_projection make_projection(WriteCase *test, int section, Random *random) {
  const WriteSpec *spec = &test->spec;
  const size_t width = width_of(test, section);
  if (width == 0)
    return (cubinet_projection){0};
  if (spec->int32)
    test->scales[section] = create_floats(width, 0x1p-25, 0x1p-24, random);
  if (spec->bias)
    test->bias[section] = create_floats(width, -1, 1, random);
  if (spec->norm && section != (spec->joined ? 1 : 2))
    test->norm[section] = create_floats((size_t)norm_channels(test), 0.5, 1.5, random);
  return (cubinet_projection){
      device_pointer(&test->input, test->starts[section] * (spec->int32 ? 4 : 2)),
      spec->fused ? (int64_t)test->token_strides[section] : 0,
      spec->fused ? input_channels(test, section) : 0,
      device_pointer(&test->scales[section], 0),
      device_pointer(&test->bias[section], 0),
      device_pointer(&test->norm[section], 0)};
}

/* Slots and positions. Rows that no request owns keep -1 for both. */
static void make_places(WriteCase *test) {
  const AttentionSpec *layer = &test->spec.layer;
  test->slots = create_input(sizeof(int64_t) * (size_t)test->args.q_count);
  test->positions = create_input(test->slots.bytes);
  const int64_t skipped[] = {-1, (int64_t)test->args.page_count * layer->page_size, INT64_MAX};
  for (int request = 0; request < layer->batch; ++request)
    for (int query = 0; query < queries_of(layer, request); ++query) {
      const int row = first_query_of(&test->layer, request) + query;
      const int key = layer->lengths[request] - queries_of(layer, request) + query;
      ((int64_t *)test->positions.host)[row] = test->spec.first_position + key;
      ((int64_t *)test->slots.host)[row] = key < 0 || (test->spec.by_slot && row % 5 == 4)
                                               ? skipped[row % 3]
                                               : cache_slot(&test->layer, false, request, key);
    }
  upload(&test->slots);
  upload(&test->positions);
  /* The device keeps the slots beyond the count, which the reference does not see. */
  if (test->spec.by_slot && test->spec.few_slots && test->args.q_count > 3) {
    test->args.slot_count = (int)test->args.q_count - 3;
    memset((int64_t *)test->slots.host + test->args.slot_count, POISON, sizeof(int64_t[3]));
  }
  if (test->spec.by_slot || test->spec.first_position != 0)
    test->args.positions = device_pointer(&test->positions, 0);
}

/* A table has each position's cosines and then its sines, for angles that no theta would give. */
static void make_rope(WriteCase *test) {
  cubinet_cache_write_args *args = &test->args;
  args->rope_dim = test->spec.rope_dim;
  if (!test->spec.tables) {
    args->rope_theta = kTheta;
    args->rope_scale = kRopeScale;
    return;
  }
  const int pairs = args->rope_dim / 2;
  args->rope_table_rows = test->spec.first_position + test->layer.laid.max_kv_len;
  args->rope_table_stride = args->rope_dim;
  args->rope_dtype = test->spec.narrow_tables ? args->dtype : 0;
  const size_t item_bytes = args->rope_dtype != 0 ? 2 : sizeof(float);
  test->angles = create_input(item_bytes * (size_t)args->rope_table_rows * (size_t)args->rope_dim);
  for (int position = 0; position < args->rope_table_rows; ++position)
    for (int i = 0; i < args->rope_dim; ++i) {
      const size_t at = (size_t)(position * args->rope_table_stride + i);
      const double value = (i < pairs ? cos : sin)(position * 0.37 + i % pairs);
      if (args->rope_dtype != 0)
        set_values(&test->angles, args->rope_dtype, at, 1, value);
      else
        ((float *)test->angles.host)[at] = (float)value;
    }
  upload(&test->angles);
  args->rope_cos = device_pointer(&test->angles, 0);
  args->rope_sin = device_pointer(&test->angles, item_bytes * (size_t)pairs);
}

static void clear_scales(const Buffer *scales) {
  for (size_t i = 0; i < scales->bytes / sizeof(float); i += 2)
    ((float *)scales->host)[i] = 0;
  upload(scales);
}

static void describe_targets(WriteCase *test) {
  const WriteSpec *spec = &test->spec;
  const cubinet_attention_args *layer = &test->layer.args;
  cubinet_cache_write_args *args = &test->args;
  *args = (cubinet_cache_write_args){
      .size = sizeof *args,
      .flags = (spec->int32 ? CUBINET_CACHE_WRITE_INT32_INPUT : 0U) |
               (spec->neox && spec->rope_dim > 0 ? CUBINET_CACHE_WRITE_NEOX : 0U) |
               (spec->layer.latent ? CUBINET_CACHE_WRITE_LATENT : 0U) |
               (spec->norm_after_rope ? CUBINET_CACHE_WRITE_NORM_AFTER_ROPE : 0U),
      .dtype = layer->dtype,
      .kv_dtype = layer->kv_dtype,
      .q_heads = heads_in(test, 0),
      .kv_heads = layer->kv_heads,
      .head_dim = layer->head_dim,
      .head_dim_v = layer->head_dim_v,
      .page_size = layer->page_size,
      .page_count = layer->page_count,
      .q_count = test->layer.laid.q_count,
      .q = spec->no_q ? NULL : (void *)layer->q,
      .q_token_stride = layer->q_token_stride,
      .q_head_stride = layer->q_head_stride,
      .k = layer->k,
      .v = layer->v,
      .norm_epsilon = 1e-3F,
      .kernel_name = spec->kernel_name};
  make_places(test);
  if (spec->by_slot) {
    args->slots = device_pointer(&test->slots, 0);
    return;
  }
  args->flags |=
      (layer->flags & CUBINET_ATTENTION_INT64_KV_LENS ? CUBINET_CACHE_WRITE_INT64_KV_LENS : 0U) |
      (layer->flags & CUBINET_ATTENTION_INT64_ROWS ? CUBINET_CACHE_WRITE_INT64_ROWS : 0U);
  args->kv_lens = layer->kv_lens;
  args->q_offsets = layer->q_offsets;
  args->page_table_rows = layer->page_table_rows;
  args->page_table_offsets = layer->page_table_offsets;
  args->kv_offsets = layer->kv_offsets;
  args->page_table_stride = layer->page_table_stride;
  args->page_table_size = layer->page_table_size;
  args->batch = layer->batch;
  args->max_q_len = layer->max_q_len;
  args->max_kv_len = layer->max_kv_len;
}

bool create_write_case(WriteCase *test, const WriteSpec *spec, Random *random, Verdict *verdict) {
  *test = (WriteCase){.spec = *spec, .plan.size = sizeof test->plan};
  test->spec.layer.kernel_name = NULL;
  if (!create_attention_case(&test->layer, &test->spec.layer, random, verdict))
    return false;
  if (spec->zero_scales)
    clear_scales(&test->layer.scales);
  describe_targets(test);
  make_input(test, random);
  test->args.new_q = make_projection(test, 0, random);
  test->args.new_k = make_projection(test, 1, random);
  test->args.new_v = make_projection(test, 2, random);
  if (spec->rope_dim > 0)
    make_rope(test);
  return cubinet_cache_write_match(&test->args, &gpu.device, &test->plan) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}

void destroy_write_case(WriteCase *test) {
  destroy_attention_case(&test->layer);
  destroy_buffer(&test->input);
  destroy_buffer(&test->slots);
  destroy_buffer(&test->positions);
  destroy_buffer(&test->angles);
  for (int i = 0; i < SECTIONS; ++i) {
    destroy_buffer(&test->scales[i]);
    destroy_buffer(&test->bias[i]);
    destroy_buffer(&test->norm[i]);
  }
}

bool launch_write_case(const WriteCase *test, Verdict *verdict) {
  return cubinet_cache_write(&test->args, gpu.stream) == CUBINET_OK ||
         fail(verdict, "%s", cubinet_last_error());
}
