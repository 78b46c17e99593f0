#include "ops/shared/layer.h"

/* Packed tokens are pages of one token that need no table. */
static CacheParams cache_params(const cubinet_cache *cache, int64_t bits, bool packed) {
  return (CacheParams){
      .page_stride = (packed ? cache->token_stride : cache->page_stride) * bits / 8,
      .token_stride = cache->token_stride * bits / 8,
      .head_stride = cache->head_stride * bits / 8,
  };
}

static FineScaleParams fine_params(const cubinet_cache *cache, bool packed) {
  const int64_t bytes = sizeof(float);
  return (FineScaleParams){
      .page_stride = (packed ? cache->scale_token_stride : cache->scale_page_stride) * bytes,
      .token_stride = cache->scale_token_stride * bytes,
      .head_stride = cache->scale_head_stride * bytes,
  };
}

static SpanParams span_params(const cubinet_attention_args *args) {
  return (SpanParams){
      .count = args->span_count,
      .behind = args->span_window != 0 ? args->span_window - 1 : ATTENTION_MAX_INDEX,
      .ahead = args->span_lookahead != 0 ? args->span_lookahead : ATTENTION_MAX_INDEX - 1,
  };
}

static RangeParams range_params(const cubinet_attention_args *args) {
  return (RangeParams){
      .table_size = args->page_size != 0 ? (int)args->page_table_size : args->page_count,
      .lengths_from_offsets = args->kv_lens == NULL,
      .causal = (args->flags & CUBINET_ATTENTION_CAUSAL) || args->window != 0 || args->chunk != 0 ||
                args->lookahead != 0,
      /* Positions stay within 2^30, so a longer window hides nothing more. */
      .window = args->window <= ATTENTION_MAX_INDEX ? args->window : 0,
      .chunk = divisor(args->chunk),
      .chunks_from_first_key = (args->flags & CUBINET_ATTENTION_CHUNKS_FROM_FIRST_KEY) != 0,
      .lookahead = args->lookahead,
      .wide_lengths = (args->flags & CUBINET_ATTENTION_INT64_KV_LENS) != 0,
      .wide_rows = (args->flags & CUBINET_ATTENTION_INT64_ROWS) != 0,
      .spans = span_params(args),
  };
}

void fill_layer_params(const cubinet_attention_args *args, AttentionParams *params) {
  const bool packed = args->kv_offsets != NULL, paged = args->page_size != 0;
  *params = (AttentionParams){
      .batch = args->batch,
      .kv_room = kv_room(args),
      .has_options = ANY_OPTIONS,
      .page_table_stride = paged ? args->page_table_stride : 1,
      .page_size = divisor(packed ? 1 : args->page_size),
      .page_count =
          (unsigned)(paged || packed || args->page_table_rows ? args->page_count : args->batch),
      .k = cache_params(&args->k, dtype_bits(args->kv_dtype), packed),
      .v = cache_params(&args->v, dtype_bits(args->kv_dtype), packed),
      .head_dim = args->head_dim,
      .head_dim_v = args->head_dim_v,
      .k_scales.head_stride = args->k.scale_mode == CUBINET_SCALE_PER_HEAD,
      .v_scales.head_stride = args->v.scale_mode == CUBINET_SCALE_PER_HEAD,
      .ranges = range_params(args),
      .queries = {.tree_stride = args->tree_mask_stride,
                  .count = (int)args->q_count,
                  .max_len = args->max_q_len,
                  .q_per_kv = divisor(args->q_heads / args->kv_heads),
                  .heads = args->q_heads,
                  .clears_padding = (args->flags & CUBINET_ATTENTION_CLEAR_PADDING) != 0},
      .k_fine = fine_params(&args->k, packed),
      .v_fine = fine_params(&args->v, packed),
  };
}

static void bind_cache(const cubinet_cache *cache, CacheParams *params, ScaleParams *scales,
                       FineScaleParams *fine) {
  params->data = cache->data;
  if (cache->scale_mode == CUBINET_SCALE_PER_TOKEN)
    fine->of_tokens = (const char *)cache->scales;
  else if (cache->scale_mode == CUBINET_SCALE_PER_CHANNEL)
    fine->of_channels = cache->scales;
  else
    scales->data = cache->scales;
  fine->zero_points = cache->zero_points;
}

void bind_layer(const cubinet_attention_args *args, AttentionParams *params) {
  const cubinet_cache *v = args->flags & CUBINET_ATTENTION_LATENT ? &args->k : &args->v;
  bind_cache(&args->k, &params->k, &params->k_scales, &params->k_fine);
  bind_cache(v, &params->v, &params->v_scales, &params->v_fine);
  params->k.page_table = args->k.page_table;
  params->v.page_table = v->page_table != NULL ? v->page_table : args->k.page_table;
  params->kv_lens =
      args->kv_lens != NULL ? args->kv_lens : args->kv_offsets; /* then it is ignored */
  params->ranges.table_rows = args->page_table_rows;
  params->ranges.table_offsets =
      args->kv_offsets != NULL ? args->kv_offsets : args->page_table_offsets;
  params->ranges.positions = args->first_positions;
  params->ranges.first_keys = args->first_keys;
  params->ranges.spans.offsets = args->span_offsets;
  params->ranges.spans.ends = args->spans;
  params->queries.offsets = args->q_offsets;
  params->queries.tree_mask = args->tree_mask;
}
