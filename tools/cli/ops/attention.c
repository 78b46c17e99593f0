/* The requests of an attention layer. */
#include "requests.h"

/* Those of DeepSeek's models. */
enum { LATENT_HEAD_DIM = 576, LATENT_HEAD_DIM_V = 512, LATENT_HEADS = 16 };

static bool is_latent(const Options *options) {
  if (has(options, FLAG_LATENT) && has(options, FLAG_OWN_V))
    misused("--latent and --own-v exclude each other");
  return has(options, FLAG_LATENT) ||
         (!has(options, FLAG_OWN_V) && value_or(options, FLAG_HEAD_DIM, 0) == LATENT_HEAD_DIM &&
          value_or(options, FLAG_HEAD_DIM_V, LATENT_HEAD_DIM_V) == LATENT_HEAD_DIM_V &&
          value_or(options, FLAG_KV_HEADS, 1) == 1);
}

static cubinet_attention_args describe_attention(const Options *options) {
  static const int32_t unread; /* matching follows no pointer */
  const int kv_dtype = options->values[FLAG_KV_DTYPE], q_len = value_or(options, FLAG_Q_LEN, 1);
  if (kv_dtype == ANY_DTYPE)
    misused("--kv-dtype any is for list-kernels; a request has one type");
  const bool latent = is_latent(options);
  const int kv_heads = value_or(options, FLAG_KV_HEADS, latent ? 1 : 8);
  const int64_t q_heads =
      (int64_t)kv_heads * value_or(options, FLAG_Q_PER_KV, latent ? LATENT_HEADS : 4);
  if (q_heads > INT32_MAX)
    misused("--kv-heads times --q-per-kv must be below 2^31");
  const int dtype =
      value_or(options, FLAG_DTYPE, kv_dtype == CUBINET_FP16 ? kv_dtype : CUBINET_BF16);
  const int head_dim = value_or(options, FLAG_HEAD_DIM, latent ? LATENT_HEAD_DIM : 128);
  const int batch = value_or(options, FLAG_BATCH, 8);
  const cubinet_cache cache = {.scale_mode = value_or(options, FLAG_KV_SCALES, 0)};
  return (cubinet_attention_args){
      .size = sizeof(cubinet_attention_args),
      .flags = (latent ? CUBINET_ATTENTION_LATENT : 0U) |
               (has(options, FLAG_PORTABLE) ? CUBINET_ATTENTION_PORTABLE : 0U) |
               (has(options, FLAG_INVARIANT) ? CUBINET_ATTENTION_BATCH_INVARIANT : 0U),
      .out_dtype = value_or(options, FLAG_OUT_DTYPE, 0),
      .k = cache,
      .v = cache,
      .q_offsets = has(options, FLAG_RAGGED) ? &unread : NULL,
      .q_count = (int64_t)batch * q_len,
      .tree_mask = has(options, FLAG_TREE) ? (const uint32_t *)&unread : NULL,
      .dtype = dtype,
      .kv_dtype = value_or(options, FLAG_KV_DTYPE, dtype),
      .batch = batch,
      .q_heads = (int32_t)q_heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .head_dim_v = value_or(options, FLAG_HEAD_DIM_V,
                             head_dim == LATENT_HEAD_DIM ? LATENT_HEAD_DIM_V : head_dim),
      .max_q_len = q_len,
      .max_kv_len = value_or(options, FLAG_CONTEXT, 4096),
      .page_size = value_or(options, FLAG_PAGE_SIZE, 16),
      .kernel_name = options->texts[FLAG_KERNEL],
  };
}

static cubinet_attention_args read_layer(Request *request) {
  forbid_flags(request, FLAG_WEIGHT, FLAG_K);
  const cubinet_attention_args args = describe_attention(request->options);
  add_text(request, "%s queries, %s cache, %d/%d heads of %d, page size %d, %d x %d tokens",
           cubinet_dtype_name(args.dtype), cubinet_dtype_name(args.kv_dtype), args.q_heads,
           args.kv_heads, args.head_dim, args.page_size, args.batch, args.max_kv_len);
  if (args.flags & CUBINET_ATTENTION_LATENT)
    add_text(request, ", V being the first %d channels of K", args.head_dim_v);
  if (args.max_q_len > 1)
    add_text(request, ", %s%d new", args.q_offsets != NULL ? "up to " : "", args.max_q_len);
  return args;
}

cubinet_status match_attention(Request *request) {
  const cubinet_attention_args args = read_layer(request);
  return cubinet_attention_match(&args, &request->device, &request->plan);
}

cubinet_status match_cache_write(Request *request) {
  forbid_flags(request, FLAG_OUT_DTYPE, FLAG_TREE);
  const cubinet_attention_args layer = read_layer(request);
  const cubinet_cache_write_args args = {
      .size = sizeof args,
      .flags = layer.flags & CUBINET_ATTENTION_LATENT ? CUBINET_CACHE_WRITE_LATENT : 0U,
      .dtype = layer.dtype,
      .kv_dtype = layer.kv_dtype,
      .q_heads = layer.q_heads,
      .kv_heads = layer.kv_heads,
      .head_dim = layer.head_dim,
      .head_dim_v = layer.head_dim_v,
      .page_size = layer.page_size,
      .q_count = layer.q_count,
      .k = layer.k,
      .v = layer.v,
      .q_offsets = layer.q_offsets,
      .batch = layer.batch,
      .max_q_len = layer.max_q_len,
      .max_kv_len = layer.max_kv_len,
      .kernel_name = layer.kernel_name};
  return cubinet_cache_write_match(&args, &request->device, &request->plan);
}

cubinet_status match_merge(Request *request) {
  forbid_flags(request, FLAG_OUT_DTYPE, FLAG_TREE);
  const cubinet_attention_args layer = read_layer(request);
  const cubinet_merge_args args = {.size = sizeof args,
                                   .dtype = layer.dtype,
                                   .q_count = layer.q_count,
                                   .q_heads = layer.q_heads,
                                   .head_dim = layer.head_dim_v,
                                   .part_count = 2,
                                   .kernel_name = layer.kernel_name};
  return cubinet_merge_match(&args, &request->device, &request->plan);
}
