/* The flags of an attention layer, and the three operators that they describe. */
#include "cli/ops/heads.h"

const Flag head_dim_flag = {"head-dim", "N", &positives, "channels of Q and K", true, "head_dim"},
           head_dim_v_flag = {"head-dim-v", "N", &positives, "channels of V", true, "head_dim_v"},
           q_per_kv_flag = {"q-per-kv", "N", &positives, "the GQA group size", true, "q_per_kv"},
           q_len_flag = {"q-len", "N", &positives, "queries in each request", true, "q_len"},
           kv_heads_flag = {"kv-heads", "N", &positives, "KV heads", true},
           batch_flag = {"batch", "N", &positives, "requests", true},
           ragged_flag = {"ragged", .help = "a mixed batch, in which --q-len is the most"},
           context_flag = {"context", "N", &positives, "tokens in the longest request", true},
           selected_flag = {"selected", "N", &positives, "keys in each query's list", true};

static const Flag
    kv_dtype_flag = {"kv-dtype",    "TYPE",
                     &cache_dtypes, "of the KV cache: also int8, e4m3 or int4; --dtype by default",
                     true,          "kv_dtype"},
    page_size_flag = {"page-size", "N",
                      &counts,     "tokens in a page; 0 for a contiguous KV cache",
                      true,        "page_size"},
    kv_scales_flag = {"kv-scales", "MODE", &scale_modes,
                      "one for each tensor, head, channel or token"},
    out_dtype_flag = {"out-dtype", "TYPE", &output_dtypes, "also int8 or e4m3; --dtype by default"},
    tree_flag = {"tree", .help = "the queries have a tree mask"},
    latent_flag = {"latent", .help = "MLA: V is the start of K; usual with head dims 576 and 512"},
    own_v_flag = {"own-v", .help = "V is a tensor of its own, even then"};

#define LAYER_FLAGS                                                                                \
  &dtype_flag, &kv_dtype_flag, &head_dim_flag, &head_dim_v_flag, &page_size_flag, &q_per_kv_flag,  \
      &q_len_flag, &kv_heads_flag, &batch_flag, &context_flag, &kv_scales_flag, &ragged_flag,      \
      &invariant_flag, &latent_flag, &own_v_flag, &portable_flag

/* Those of DeepSeek's models. */
enum { LATENT_HEAD_DIM = 576, LATENT_HEAD_DIM_V = 512, LATENT_HEADS = 16 };

static bool is_latent(void) {
  if (has(&latent_flag) && has(&own_v_flag))
    misused("--latent and --own-v exclude each other");
  return has(&latent_flag) ||
         (!has(&own_v_flag) && value_or(&head_dim_flag, 0) == LATENT_HEAD_DIM &&
          value_or(&head_dim_v_flag, LATENT_HEAD_DIM_V) == LATENT_HEAD_DIM_V &&
          value_or(&kv_heads_flag, 1) == 1);
}

static cubinet_attention_args describe_attention(void) {
  static const int32_t unread; /* matching follows no pointer */
  const int kv_dtype = value_or(&kv_dtype_flag, 0), q_len = value_or(&q_len_flag, 1);
  if (kv_dtype == ANY_DTYPE)
    misused("--kv-dtype any is for list-kernels; a request has one type");
  const bool latent = is_latent();
  const int kv_heads = value_or(&kv_heads_flag, latent ? 1 : 8);
  const int64_t q_heads = (int64_t)kv_heads * value_or(&q_per_kv_flag, latent ? LATENT_HEADS : 4);
  if (q_heads > INT32_MAX)
    misused("--kv-heads times --q-per-kv must be below 2^31");
  const int dtype = value_or(&dtype_flag, kv_dtype == CUBINET_FP16 ? kv_dtype : CUBINET_BF16);
  const int head_dim = value_or(&head_dim_flag, latent ? LATENT_HEAD_DIM : 128);
  const int batch = value_or(&batch_flag, 8);
  const cubinet_cache cache = {.scale_mode = value_or(&kv_scales_flag, 0)};
  return (cubinet_attention_args){
      .size = sizeof(cubinet_attention_args),
      .flags = (latent ? CUBINET_ATTENTION_LATENT : 0U) |
               bit_of(&portable_flag, CUBINET_ATTENTION_PORTABLE) |
               bit_of(&invariant_flag, CUBINET_ATTENTION_BATCH_INVARIANT),
      .out_dtype = value_or(&out_dtype_flag, 0),
      .k = cache,
      .v = cache,
      .q_offsets = has(&ragged_flag) ? &unread : NULL,
      .q_count = (int64_t)batch * q_len,
      .tree_mask = has(&tree_flag) ? (const uint32_t *)&unread : NULL,
      .dtype = dtype,
      .kv_dtype = value_or(&kv_dtype_flag, dtype),
      .batch = batch,
      .q_heads = (int32_t)q_heads,
      .kv_heads = kv_heads,
      .head_dim = head_dim,
      .head_dim_v =
          value_or(&head_dim_v_flag, head_dim == LATENT_HEAD_DIM ? LATENT_HEAD_DIM_V : head_dim),
      .max_q_len = q_len,
      .max_kv_len = value_or(&context_flag, 4096),
      .page_size = value_or(&page_size_flag, 16),
      .kernel_name = text_of(&kernel_flag),
  };
}

static cubinet_attention_args read_layer(Request *request) {
  const cubinet_attention_args args = describe_attention();
  add_text(request, "%s queries, %s cache, %d/%d heads of %d, page size %d, %d x %d tokens",
           cubinet_dtype_name(args.dtype), cubinet_dtype_name(args.kv_dtype), args.q_heads,
           args.kv_heads, args.head_dim, args.page_size, args.batch, args.max_kv_len);
  if (args.flags & CUBINET_ATTENTION_LATENT)
    add_text(request, ", V being the first %d channels of K", args.head_dim_v);
  if (args.max_q_len > 1)
    add_text(request, ", %s%d new", args.q_offsets != NULL ? "up to " : "", args.max_q_len);
  return args;
}

static cubinet_status match_attention(Request *request) {
  static const int32_t unread;
  cubinet_attention_args args = read_layer(request);
  if (has(&selected_flag)) {
    args.selected = &unread;
    args.selected_count = value_or(&selected_flag, 0);
    add_text(request, ", lists of %d", args.selected_count);
  }
  /* With lists, that is how DeepSeek's models have an FP8 latent. */
  if (has(&selected_flag) && args.flags & CUBINET_ATTENTION_LATENT &&
      args.kv_dtype == CUBINET_E4M3 && !has(&kv_scales_flag))
    args.row_format = args.head_dim == LATENT_HEAD_DIM ? CUBINET_ROWS_MLA : CUBINET_ROWS_V4;
  return cubinet_attention_match(&args, &request->device, &request->plan);
}

static cubinet_status match_cache_write(Request *request) {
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

static cubinet_status match_merge(Request *request) {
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

static bool passes(const cubinet_kernel *kernel, const Flag *flag) {
  if (flag == &kv_dtype_flag && !has(flag) && find_property(kernel, flag->property) != NULL)
    return serves(kernel, flag, value_or(&dtype_flag, ANY_DTYPE));
  return passes_filter(kernel, flag);
}

const Matcher attention_matcher = {FLAGS(LAYER_FLAGS, &out_dtype_flag, &tree_flag, &selected_flag),
                                   match_attention, passes};
const Matcher cache_write_matcher = {FLAGS(LAYER_FLAGS), match_cache_write, passes};
const Matcher merge_matcher = {FLAGS(LAYER_FLAGS), match_merge};
