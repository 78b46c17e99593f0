/* The cache write. */
#include "ops/cache_write/cache_write.h"

#include "cache_write/params.h"
#include "match.h"
#include "operator.h"

typedef cubinet_cache_write_args Args;
_Static_assert(sizeof(WriteParams) <= PLAN_STORAGE_BYTES, "a plan has room");

/* With slots, the page tables must be the same if both are set. */
static int64_t relate_operands(const void *given) {
  const Args *args = given;
  return 4 * relate_caches(&args->k, &args->v, args->page_table_stride, is_latent(args)) +
         (args->k.page_table == args->v.page_table ? 2 : 0) + (args->q == args->new_q.data);
}

static float lane_channels(const KernelRow *row, const void *work) {
  (void)work;
  return (float)PROPERTIES(Write, row)->lane_channels.max;
}

/* Spreads a token's heads over passes and blocks; see cache_write/write.cu. Returns the blocks. */
static int plan_passes(const KernelRow *row, int sm_count, WriteParams *params) {
  const AttentionParams *layer = &params->layer;
  const int per_lane = PROPERTIES(Write, row)->lane_channels.max;
  const int channels = layer->head_dim > layer->head_dim_v ? layer->head_dim : layer->head_dim_v;
  params->lane_shift = lane_shift_for((channels - 1) / per_lane + 1);
  params->passes_per_block = WRITE_LOADS(per_lane / 8) / (per_lane / (params->int32_input ? 4 : 8));
  int all = 0;
  for (SectionParams *section = params->sections; section < params->sections + WRITE_SECTIONS;
       ++section) {
    section->first_pass = all;
    section->end_pass = all += divide_up(section->heads, row->threads >> params->lane_shift);
  }
  /* Few tokens are spread over more blocks, as long as those all run at once. */
  const int64_t enough =
      (int64_t)layer->queries.count * all / ((int64_t)sm_count * row->blocks_per_sm) + 1;
  if (enough < params->passes_per_block && all <= UINT16_MAX)
    params->passes_per_block = (int)enough;
  return divide_up(all, params->passes_per_block);
}

/* The library links no libm. ln x = 2 atanh((x - 1) / (x + 1)), whose series ends soon below 2. */
static double binary_logarithm(double value) {
  int exponent = 0;
  for (; value >= 2; ++exponent)
    value /= 2;
  for (; value < 1; --exponent)
    value *= 2;
  const double z = (value - 1) / (value + 1);
  double series = 0;
  for (int power = 33; power > 0; power -= 2)
    series = series * (z * z) + 1.0 / power;
  return exponent + 2 * z * series / 0.6931471805599453;
}

static RopeParams rope_params(const Args *args) {
  RopeParams rope = {.table_stride = args->rope_table_stride,
                     .table_rows = args->rope_table_rows,
                     .table_dtype = args->rope_dtype,
                     .channels = args->rope_dim,
                     .first_channel = is_latent(args) ? args->head_dim - args->rope_dim : 0,
                     .neox = (args->flags & CUBINET_CACHE_WRITE_NEOX) != 0};
  if (args->rope_theta != 0) {
    rope.log2_step = -2 * binary_logarithm(args->rope_theta) / args->rope_dim;
    rope.first_turns = 1 / (6.283185307179586 * args->rope_scale);
  }
  return rope;
}

static const cubinet_projection *input_of(const Args *args, int section) {
  return section == WRITE_Q ? &args->new_q : section == WRITE_K ? &args->new_k : &args->new_v;
}

static void fill_sections(const Args *args, cubinet_dtype kv_dtype, WriteParams *params) {
  for (int i = 0; i < WRITE_SECTIONS; ++i) {
    const cubinet_projection *input = input_of(args, i);
    params->sections[i] = (SectionParams){
        .input = row_strides(input->token_stride, input->head_stride, params->int32_input ? 4 : 2),
        .dtype = i == WRITE_Q ? args->dtype : kv_dtype,
        .heads = i == WRITE_Q                      ? args->q_heads
                 : i == WRITE_V && is_latent(args) ? 0
                                                   : args->kv_heads,
        .head_dim = i == WRITE_V ? args->head_dim_v : args->head_dim,
        .is_affine = input->scales != NULL || input->bias != NULL};
    params->has_options |= params->sections[i].is_affine || input->norm_weights != NULL;
  }
  params->sections[WRITE_Q].target = (CacheParams){.token_stride = 2 * args->q_token_stride,
                                                   .head_stride = 2 * args->q_head_stride};
}

static cubinet_status plan_write(void *resolved, Plan *plan) {
  Args *args = resolved;
  cubinet_attention_args layer;
  args->v.page_table =
      args->v.page_table != NULL ? args->k.page_table : NULL; /* resolve has seen their distance */
  TRY(resolve_layer_of(args, &layer));
  const WriteRequest request = {.dtype = args->dtype,
                                .head_dim = args->head_dim,
                                .head_dim_v = args->head_dim_v,
                                .latent = is_latent(args)};
  const KernelRow *row = NULL;
  TRY(match_kernel(
      &(KernelQuery){"cache_write", "write", &request, args->kernel_name, .cost = lane_channels},
      plan->device, &row));
  TRY(resolve_write_strides(args, &layer));

  WriteParams *params = store(plan, sizeof *params);
  params->int32_input = (args->flags & CUBINET_CACHE_WRITE_INT32_INPUT) != 0;
  params->norm_after_rope = (args->flags & CUBINET_CACHE_WRITE_NORM_AFTER_ROPE) != 0;
  params->norm_epsilon = args->norm_epsilon;
  params->norm_channels = is_latent(args) ? args->head_dim_v : INT32_MAX;
  params->joined_channels = joins_inputs(args) ? args->head_dim_v : 0;
  params->slot_count = args->slot_count != 0 ? args->slot_count : args->q_count;
  params->rope = rope_params(args);
  fill_layer_params(&layer, &params->layer);
  if (args->q_offsets != NULL) /* each token has a block, so a request may have any number */
    params->layer.queries.max_len = params->layer.queries.count;
  fill_sections(args, layer.kv_dtype, params);
  const int blocks = plan_passes(row, plan->device->sm_count, params);
  params->has_options |= params->int32_input || params->lane_shift != PLAIN_LANE_SHIFT;
  add_launch(plan, row, params, (int)layer.q_count, blocks, 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  WriteParams *params = (WriteParams *)plan->storage;
  const cubinet_attention_args layer = describe_layer(args);
  bind_layer(&layer, &params->layer);
  params->slots = (const long long *)args->slots;
  params->rope.positions = (const long long *)args->positions;
  params->rope.cosines = args->rope_cos;
  params->rope.sines = args->rope_sin;
  for (int i = 0; i < WRITE_SECTIONS; ++i) {
    SectionParams *section = &params->sections[i];
    section->input.data = (char *)input_of(args, i)->data;
    section->input_scales = input_of(args, i)->scales;
    section->bias = input_of(args, i)->bias;
    section->norm_weights =
        input_of(args, i == WRITE_K && joins_inputs(args) ? WRITE_V : i)->norm_weights;
    if (i == WRITE_Q) {
      section->target.data = args->q;
    } else {
      section->target = i == WRITE_K ? params->layer.k : params->layer.v;
      section->scales = i == WRITE_K ? params->layer.k_scales : params->layer.v_scales;
      section->fine = i == WRITE_K ? params->layer.k_fine : params->layer.v_fine;
    }
  }
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  const WriteParams *params = plan->launches->params;
  phrase_add(&said->request, "%d tokens to a cache of %s, %d/%d heads of %d",
             params->layer.queries.count, cubinet_dtype_name(params->sections[WRITE_K].dtype),
             args->q_heads, args->kv_heads, args->head_dim);
  phrase_add(&said->reason, "the fewest channels for each lane");
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the argument names a member. */
#define STEP_OPERANDS(input)                                                                       \
  OPTIONAL(input.scales, 16), OPTIONAL(input.bias, 16), OPTIONAL(input.norm_weights, 16)
/* NOLINTEND(bugprone-macro-parentheses) */

const Operator cache_write_operator = {
    .name = "cache_write",
    OPERATOR_ARGS(cubinet_cache_write_args, kernel_name),
    .operands = (const Operand[]){REQUIRED(new_k.data, 16),
                                  OPTIONAL(new_q.data, 16),
                                  OPTIONAL(new_v.data, 16),
                                  STEP_OPERANDS(new_q),
                                  STEP_OPERANDS(new_k),
                                  STEP_OPERANDS(new_v),
                                  OPTIONAL(q, 16),
                                  LAYER_OPERANDS,
                                  OPTIONAL(slots, 8),
                                  OPTIONAL(positions, 8),
                                  OPTIONAL(rope_cos, 2),
                                  OPTIONAL(rope_sin, 2),
                                  {0}},
    .resolve = resolve_write,
    .plan = plan_write,
    .bind = bind,
    .describe = describe,
    .check_launch = check_write_memory,
    .relate_operands = relate_operands,
};
