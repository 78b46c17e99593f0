/* From the arguments of an attention call to its kernels' parameters. */
#include <math.h>

#include "ops/attention/attention.h"

typedef cubinet_attention_args Args;

static const float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

static HeadScaleParams head_scale_params(const cubinet_head_scales *scales) {
  return (HeadScaleParams){NULL, (int)scales->request_stride, (int)scales->head_stride};
}

static ShapingParams shaping_params(const Args *args) {
  const bool clamps = args->out_min != 0 || args->out_max != 0;
  if (!clamps && args->out_dtype == args->dtype && args->out_scale == 0 && !args->out_shift &&
      !args->out_smooth && !args->out_scales.data)
    return (ShapingParams){0};
  const float limit = args->out_dtype == CUBINET_INT8 ? 127 : INFINITY;
  return (ShapingParams){.scale = args->out_scale != 0 ? args->out_scale : 1,
                         .min = clamps ? args->out_min : -limit,
                         .max = clamps ? args->out_max : limit,
                         .divides = (args->flags & CUBINET_ATTENTION_OUT_SCALES_DIVIDE) != 0,
                         .scales = head_scale_params(&args->out_scales)};
}

void fill_attention_params(const Args *args, AttentionParams *params) {
  const float scale =
      args->softmax_scale != 0 ? args->softmax_scale : 1 / __builtin_sqrtf((float)args->head_dim);
  fill_layer_params(args, params);
  params->q = row_strides(args->q_token_stride, args->q_head_stride, 2);
  params->q_tail = args->q_rope != NULL
                       ? row_strides(args->q_rope_token_stride, args->q_rope_head_stride, 2)
                       : params->q;
  params->out =
      row_strides(args->out_token_stride, args->out_head_stride, dtype_bits(args->out_dtype) / 8);
  params->lse = row_strides(args->lse_token_stride, args->lse_head_stride, sizeof(float));
  params->score_scale = scale * kLog2E;
  params->soft_cap = args->soft_cap * kLog2E;
  params->q_scales = head_scale_params(&args->q_scales);
  params->alibi_stride = args->alibi_stride;
  params->alibi_is_symmetric = (args->flags & CUBINET_ATTENTION_SYMMETRIC_ALIBI) != 0;
  params->sink_dtype = args->sink_dtype;
  params->lse_scale = args->flags & CUBINET_ATTENTION_LSE_BASE2 ? 1 : kLn2;
  params->out_dtype = args->out_dtype;
  params->shaping = shaping_params(args);
}

void bind_attention(const Args *args, Plan *plan) {
  AttentionCall *call = (AttentionCall *)plan->storage;
  AttentionParams *params = &call->params;
  bind_layer(args, params);
  params->q.data = (char *)args->q;
  params->q_tail.data = args->q_rope != NULL ? (char *)args->q_rope
                                             : params->q.data + sizeof(int16_t) * LATENT_HEAD_DIM_V;
  params->q_scales.data = args->q_scales.data;
  params->out.data = args->out;
  params->lse.data = (char *)args->lse;
  params->alibi_slopes = args->alibi_slopes;
  params->sinks = args->sinks;
  params->shaping.shift = args->out_shift;
  params->shaping.smooth = args->out_smooth;
  params->shaping.scales.data = args->out_scales.data;
  if (plan->workspace_bytes != 0) {
    params->partial_values = (float *)((char *)args->workspace + call->values_offset);
    params->partial_stats = (float *)((char *)args->workspace + call->stats_offset);
    params->append.schedule = (Schedule *)((char *)args->workspace + call->schedule_offset);
    params->sharing.prefixes = (SharedPrefix *)((char *)args->workspace + call->prefixes_offset);
  }
}
