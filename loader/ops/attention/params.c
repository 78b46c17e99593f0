#include "ops/attention/params.h"

#include <math.h>

#include "dtype.h"
#include "ops/shared/layer_params.h"

static const float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

static int shift_of(const KernelRow *row, int property) {
  return __builtin_ctz((unsigned)row->properties[property].max);
}

static ShapingParams shaping_params(const cubinet_attention_args *args) {
  const bool clamps = args->out_min != 0 || args->out_max != 0;
  if (!shapes_output(args))
    return (ShapingParams){0};
  const float limit = args->out_dtype == CUBINET_INT8 ? 127 : INFINITY;
  return (ShapingParams){.scale = args->out_scale != 0 ? args->out_scale : 1,
                         .min = clamps ? args->out_min : -limit,
                         .max = clamps ? args->out_max : limit};
}

void bind_attention_memory(const cubinet_attention_args *args, const AttentionPlan *plan,
                           AttentionParams *params) {
  bind_cache_memory(args, params);
  params->q.data = (char *)args->q;
  params->out.data = args->out;
  params->lse.data = (char *)args->lse;
  params->sinks = args->sinks;
  params->shaping.shift = args->out_shift;
  params->shaping.smooth = args->out_smooth;
  if (plan->plan.workspace_bytes != 0) {
    params->partial_values = args->workspace;
    params->partial_stats = params->partial_values + plan->stats_offset / sizeof(float);
    params->append.schedule = (Schedule *)((char *)args->workspace + plan->schedule_offset);
  }
}

static void fill_decode(const cubinet_attention_args *args, const DecodePlan *decode,
                        AttentionParams *params) {
  params->cut = decode->cut;
  params->step_shift = shift_of(decode->row, ATTENTION_TILE_TOKENS);
  params->shares = divisor(decode->shares);
  params->group_rows = decode->group_rows;
  params->lap_shift = decode->lap_shift;
  params->rows_per_block = decode->rows_per_block;
  params->combined_rows = decode->combined_rows;
  params->slot_rows = params->group_rows * args->kv_heads;
  params->slots_per_request = decode->slots_per_request;
  params->queries.decode_limit = decode->most_queries;
}

void fill_attention_params(const cubinet_attention_args *args, const AttentionPlan *plan,
                           AttentionParams *params) {
  const float scale =
      args->softmax_scale != 0 ? args->softmax_scale : 1 / __builtin_sqrtf((float)args->head_dim);
  fill_layer_params(args, params);
  params->q = row_params(NULL, args->q_token_stride, args->q_head_stride, 2);
  params->out = row_params(NULL, args->out_token_stride, args->out_head_stride,
                           dtype_bits(args->out_dtype) / 8);
  params->lse = row_params(NULL, args->lse_token_stride, args->lse_head_stride, sizeof(float));
  params->alibi_slopes = args->alibi_slopes;
  params->score_scale = scale * kLog2E;
  params->soft_cap = args->soft_cap * kLog2E;
  params->lse_scale = args->flags & CUBINET_ATTENTION_LSE_BASE2 ? 1 : kLn2;
  params->out_dtype = args->out_dtype;
  params->shaping = shaping_params(args);
  params->has_options = plan->has_options;
  params->kv_room = plan->kv_room;
  if (plan->decode.row != NULL)
    fill_decode(args, &plan->decode, params);
  if (plan->append.row != NULL)
    params->append = (AppendParams){.kv_heads = args->kv_heads,
                                    .tile_shift = shift_of(plan->append.row, ATTENTION_TILE_ROWS),
                                    .step_shift = shift_of(plan->append.row, ATTENTION_TILE_TOKENS),
                                    .blocks = plan->append.blocks,
                                    .slots = plan->append.slots,
                                    .request_items = plan->append.request_items};
  bind_attention_memory(args, plan, params);
}
