#include "ops/attention_params.h"

#include "dtype.h"

static const float kLog2E = 1.44269504F, kLn2 = 0.693147181F;

/* With s = ceil(log2(value)), multiplying by ceil(2^(31 + s) / value) and shifting divides every
 * number below 2^31 exactly. */
static Divisor divisor(int32_t count) {
  if (count == 0)
    return (Divisor){0};
  const unsigned value = (unsigned)count;
  const unsigned shift = 31 + (value == 1 ? 0 : 32 - (unsigned)__builtin_clz(value - 1));
  if ((value & (value - 1)) == 0)
    return (Divisor){value, 1U << 31, shift};
  return (Divisor){value, (unsigned)(((1ULL << shift) + value - 1) / value), shift};
}

/* Packed tokens are pages of one token that need no table. */
static CacheParams cache_params(const cubinet_cache *cache, int64_t element_bytes, bool packed) {
  return (CacheParams){
      .page_stride = (packed ? cache->token_stride : cache->page_stride) * element_bytes,
      .token_stride = cache->token_stride * element_bytes,
      .head_stride = cache->head_stride * element_bytes,
  };
}

static ScaleParams scale_params(const cubinet_cache *cache) {
  return (ScaleParams){NULL, cache->scale_mode == CUBINET_SCALE_PER_HEAD};
}

static RowParams row_params(int64_t token_stride, int64_t head_stride, int64_t element_bytes) {
  return (RowParams){NULL, token_stride * element_bytes, head_stride * element_bytes};
}

static RangeParams range_params(const cubinet_attention_args *args) {
  return (RangeParams){
      .table_rows = args->page_table_rows,
      .table_offsets = args->kv_offsets != NULL ? args->kv_offsets : args->page_table_offsets,
      .positions = args->first_positions,
      .first_keys = args->first_keys,
      .table_size = args->page_size != 0 ? (int)args->page_table_size : args->page_count,
      .lengths_from_offsets = args->kv_lens == NULL,
      .causal = (args->flags & CUBINET_ATTENTION_CAUSAL) || args->window != 0 || args->chunk != 0,
      /* Positions stay within 2^30, so a longer window hides nothing more. */
      .window = args->window <= ATTENTION_MAX_INDEX ? args->window : 0,
      .chunk = divisor(args->chunk),
  };
}

static bool has_options(const cubinet_attention_args *args, const AttentionPlan *plan) {
  const int padded_dim = plan->plan.launches[0].row->properties[ATTENTION_HEAD_DIM].max;
  return args->page_table_rows || args->page_table_offsets || args->kv_offsets ||
         args->first_positions || args->first_keys || args->window || args->chunk ||
         args->alibi_slopes || args->sinks || args->soft_cap != 0 || plan->cut == CUT_BY_LENGTH ||
         args->head_dim != padded_dim;
}

void bind_attention_memory(const cubinet_attention_args *args, const AttentionPlan *plan,
                           AttentionParams *params) {
  params->q.data = (char *)args->q;
  params->out.data = args->out;
  params->lse.data = (char *)args->lse;
  params->k.data = args->k.data;
  params->v.data = args->v.data;
  params->k_scales.data = args->k.scales;
  params->v_scales.data = args->v.scales;
  params->k.page_table = args->k.page_table;
  params->v.page_table = args->v.page_table != NULL ? args->v.page_table : args->k.page_table;
  params->sinks = args->sinks;
  if (plan->plan.workspace_bytes != 0) {
    params->partial_values = args->workspace;
    params->partial_stats = params->partial_values + plan->stats_offset / sizeof(float);
  }
}

void fill_attention_params(const cubinet_attention_args *args, const AttentionPlan *plan,
                           AttentionParams *params) {
  const float scale =
      args->softmax_scale != 0 ? args->softmax_scale : 1 / __builtin_sqrtf((float)args->head_dim);
  const int cache_bytes = dtype_bits(args->kv_dtype) / 8;
  const bool packed = args->kv_offsets != NULL, paged = args->page_size != 0;
  *params = (AttentionParams){
      .kv_lens = args->kv_lens != NULL ? args->kv_lens : args->kv_offsets, /* then it is ignored */
      .batch = args->batch,
      .max_kv_len = args->max_kv_len,
      .cut = plan->cut,
      .step_shift = __builtin_ctz((unsigned)plan->step_tokens),
      .has_options = has_options(args, plan),
      .shares = divisor((int32_t)plan->plan.launches[0].grid[2]),
      .page_table_stride = paged ? args->page_table_stride : 1,
      .page_size = divisor(packed ? 1 : args->page_size),
      .page_count =
          (unsigned)(paged || packed || args->page_table_rows ? args->page_count : args->batch),
      .k = cache_params(&args->k, cache_bytes, packed),
      .v = cache_params(&args->v, cache_bytes, packed),
      .head_dim = args->head_dim,
      .head_dim_v = args->head_dim_v,
      .q_per_kv = args->q_heads / args->kv_heads,
      .heads_per_block = plan->heads_per_block,
      .q = row_params(args->q_token_stride, args->q_head_stride, 2),
      .k_scales = scale_params(&args->k),
      .v_scales = scale_params(&args->v),
      .alibi_slopes = args->alibi_slopes,
      .score_scale = scale * kLog2E,
      .soft_cap = args->soft_cap * kLog2E,
      .q_heads = args->q_heads,
      .slots_per_request = plan->slots_per_request,
      .out = row_params(args->out_token_stride, args->out_head_stride, 2),
      .lse = row_params(args->lse_token_stride, args->lse_head_stride, sizeof(float)),
      .lse_scale = args->flags & CUBINET_ATTENTION_LSE_BASE2 ? 1 : kLn2,
      .out_dtype = args->out_dtype,
      .ranges = range_params(args),
  };
  bind_attention_memory(args, plan, params);
}
