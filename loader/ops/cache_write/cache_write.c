/* The cache write: check (cache_write_args.c), choose, fill the kernel's parameters, launch. */
#include "cache_write/params.h"
#include "device.h"
#include "environment.h"
#include "match.h"
#include "ops/cache_write/args.h"
#include "ops/shared/layer_params.h"
#include "plan.h"

/* How a token's heads are spread over passes and blocks; see cache_write/write.cu. */
typedef struct Passes {
  int lane_shift;
  int first[WRITE_SECTIONS + 1];
  int per_block;
} Passes;

static int heads_in(const cubinet_cache_write_args *args, int section) {
  return section == WRITE_Q                      ? args->q_heads
         : section == WRITE_V && is_latent(args) ? 0
                                                 : args->kv_heads;
}

static int fewest_channels(const KernelRow *row, const void *work) {
  (void)work;
  return row->properties[WRITE_LANE_CHANNELS].max;
}

static Passes count_passes(const CacheWrite *write, const KernelRow *row, int sm_count) {
  const cubinet_attention_args *layer = &write->layer;
  const int lane_channels = row->properties[WRITE_LANE_CHANNELS].max;
  const int channels = layer->head_dim > layer->head_dim_v ? layer->head_dim : layer->head_dim_v;
  const int loads = lane_channels / (write->args.flags & CUBINET_CACHE_WRITE_INT32_INPUT ? 4 : 8);
  Passes passes = {lane_shift_for((channels - 1) / lane_channels + 1),
                   {0},
                   WRITE_LOADS(lane_channels / 8) / loads};
  const int heads_per_pass = row->threads >> passes.lane_shift;
  for (int i = 0; i < WRITE_SECTIONS; ++i) {
    const int heads = heads_in(&write->args, i);
    passes.first[i + 1] = passes.first[i] + (heads + heads_per_pass - 1) / heads_per_pass;
  }
  /* Few tokens are spread over more blocks, as long as those all run at once. */
  const int all = passes.first[WRITE_SECTIONS];
  const int64_t enough = layer->q_count * all / ((int64_t)sm_count * row->blocks_per_sm) + 1;
  if (enough < passes.per_block && all <= UINT16_MAX)
    passes.per_block = (int)enough;
  return passes;
}

static cubinet_status plan_write(CacheWrite *write, const cubinet_device *device, Plan *plan,
                                 Passes *passes) {
  const cubinet_attention_args *layer = &write->layer;
  const int demands[] = {[WRITE_DTYPE] = layer->dtype,
                         [WRITE_HEAD_DIM] = layer->head_dim,
                         [WRITE_HEAD_DIM_V] = layer->head_dim_v,
                         [WRITE_LATENT] = is_latent(&write->args)};
  const KernelQuery query = {.op = "cache_write",
                             .role = "write",
                             .demands = demands,
                             .demand_count = sizeof demands / sizeof *demands,
                             .forced_name = write->args.kernel_name,
                             .cost = fewest_channels};
  const KernelRow *row = NULL;
  TRY(match_kernel(&query, device, &row));
  *passes = count_passes(write, row, device->sm_count);
  *plan = (Plan){0};
  if (layer->batch > 0)
    add_launch(plan, row, (int)layer->q_count,
               (passes->first[WRITE_SECTIONS] - 1) / passes->per_block + 1, 1);
  return resolve_write_strides(write);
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

static RopeParams rope_params(const cubinet_cache_write_args *args) {
  RopeParams rope = {.positions = (const long long *)args->positions,
                     .cosines = args->rope_cos,
                     .sines = args->rope_sin,
                     .table_stride = args->rope_table_stride,
                     .table_rows = args->rope_table_rows,
                     .channels = args->rope_dim,
                     .first_channel = is_latent(args) ? args->head_dim - args->rope_dim : 0,
                     .neox = (args->flags & CUBINET_CACHE_WRITE_NEOX) != 0};
  if (args->rope_theta != 0) {
    rope.log2_step = -2 * binary_logarithm(args->rope_theta) / args->rope_dim;
    rope.first_turns = 1 / (6.283185307179586 * args->rope_scale);
  }
  return rope;
}

static SectionParams section_params(const cubinet_projection *input, bool int32_input) {
  return (SectionParams){
      .input =
          row_params(input->data, input->token_stride, input->head_stride, int32_input ? 4 : 2),
      .input_scales = input->scales,
      .bias = input->bias,
      .is_affine = input->scales != NULL || input->bias != NULL,
      .norm_weights = input->norm_weights,
  };
}

static void fill_write_params(const CacheWrite *write, const Passes *passes, WriteParams *params) {
  const cubinet_cache_write_args *args = &write->args;
  const bool int32_input = (args->flags & CUBINET_CACHE_WRITE_INT32_INPUT) != 0;
  *params = (WriteParams){
      .sections = {section_params(&args->new_q, int32_input),
                   section_params(&args->new_k, int32_input),
                   section_params(&args->new_v, int32_input)},
      .passes_per_block = passes->per_block,
      .lane_shift = passes->lane_shift,
      .int32_input = int32_input,
      .norm_after_rope = (args->flags & CUBINET_CACHE_WRITE_NORM_AFTER_ROPE) != 0,
      .norm_epsilon = args->norm_epsilon,
      .norm_channels = is_latent(args) ? write->layer.head_dim_v : INT32_MAX,
      .joined_channels = joins_inputs(args) ? write->layer.head_dim_v : 0,
      .has_options = int32_input || passes->lane_shift != PLAIN_LANE_SHIFT,
      .slots = (const long long *)args->slots,
      .rope = rope_params(args),
  };
  if (joins_inputs(args))
    params->sections[WRITE_K].norm_weights = args->new_v.norm_weights;
  AttentionParams *layer = &params->layer;
  fill_layer_params(&write->layer, layer);
  bind_cache_memory(&write->layer, layer);
  if (args->q_offsets != NULL) /* each token has a block, so a request may have any number */
    layer->queries.max_len = layer->queries.count;
  for (int i = 0; i < WRITE_SECTIONS; ++i) {
    SectionParams *section = &params->sections[i];
    params->has_options |= section->is_affine || section->norm_weights != NULL;
    section->first_pass = passes->first[i];
    section->end_pass = passes->first[i + 1];
    section->head_dim = i == WRITE_V ? layer->head_dim_v : layer->head_dim;
    section->heads = heads_in(args, i);
    section->dtype = i == WRITE_Q ? args->dtype : write->layer.kv_dtype;
    if (i == WRITE_Q) {
      const RowParams q = row_params(args->q, args->q_token_stride, args->q_head_stride, 2);
      section->target = (CacheParams){q.data, NULL, 0, q.token_stride, q.head_stride};
    } else {
      section->target = i == WRITE_K ? layer->k : layer->v;
      section->scales = i == WRITE_K ? layer->k_scales : layer->v_scales;
      section->fine = i == WRITE_K ? layer->k_fine : layer->v_fine;
    }
  }
}

static cubinet_status launch(CacheWrite *write, const ContextScope *scope) {
  Plan plan;
  Passes passes;
  WriteParams params;
  TRY(plan_write(write, context_device(scope->state), &plan, &passes));
  fill_write_params(write, &passes, &params);
  if (environment()->log) {
    Phrase request = {0};
    phrase_add(&request, "cache_write, %d tokens to a cache of %s, %d/%d heads of %d",
               params.layer.queries.count, cubinet_dtype_name(write->layer.kv_dtype),
               write->args.q_heads, write->args.kv_heads, write->args.head_dim);
    log_plan(&plan, &request, &(Phrase){"the fewest channels for each lane"});
  }
  return run_plan(&plan, scope, &params, sizeof params);
}

cubinet_status cubinet_cache_write(const cubinet_cache_write_args *args, void *stream) {
  CacheWrite write;
  TRY(read_cache_write(args, &write));
  if (write.layer.batch == 0)
    return CUBINET_OK;
  TRY(check_write_memory(&write));
  ContextScope scope;
  TRY(enter_context(stream, write.args.new_k.data, &scope));
  return leave_context(&scope, launch(&write, &scope));
}

cubinet_status cubinet_cache_write_match(const cubinet_cache_write_args *args,
                                         const cubinet_device *their_device, cubinet_plan *result) {
  CacheWrite write;
  cubinet_device device;
  Plan plan;
  Passes passes;
  TRY(read_cache_write(args, &write));
  TRY(read_device(their_device, &device));
  TRY(plan_write(&write, &device, &plan, &passes));
  return report_plan(&plan, result);
}
