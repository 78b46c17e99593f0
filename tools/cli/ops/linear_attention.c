#include "cli/ops/heads.h"

static const Flag rule_flag = {
    "rule", "RULE", &rules, "of linear attention: gdn, kda or mamba2", true, "channel_decay"};

/* Those of Qwen3-Next, Kimi Linear and Nemotron. */
static const struct Usual {
  const char *name;
  int key_heads, group, head_dim_v;
} usual[] = {[CUBINET_RULE_GDN] = {"GDN", 16, 2, 128},
             [CUBINET_RULE_KDA] = {"KDA", 32, 1, 128},
             [CUBINET_RULE_MAMBA2] = {"Mamba-2", 8, 8, 64}};

static int32_t product(int a, int b, const char *names) {
  if ((int64_t)a * b > INT32_MAX)
    misused("%s must be below 2^31", names);
  return a * b;
}

static cubinet_status match(Request *request) {
  static const int32_t unread;
  const int rule = value_or(&rule_flag, CUBINET_RULE_GDN);
  const int key_heads = value_or(&kv_heads_flag, usual[rule].key_heads);
  const int batch = value_or(&batch_flag, 8), q_len = value_or(&q_len_flag, 1);
  const cubinet_linear_attention_args args = {
      .size = sizeof args,
      .flags = bit_of(&invariant_flag, CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT) |
               bit_of(&portable_flag, CUBINET_LINEAR_ATTENTION_PORTABLE),
      .dtype = value_or(&dtype_flag, CUBINET_BF16),
      .rule = rule,
      .heads = product(key_heads, value_or(&q_per_kv_flag, usual[rule].group),
                       "--kv-heads times --q-per-kv"),
      .key_heads = key_heads,
      .head_dim = value_or(&head_dim_flag, 128),
      .head_dim_v = value_or(&head_dim_v_flag, usual[rule].head_dim_v),
      .states = {.batch = batch,
                 .tokens = product(batch, q_len, "--batch times --q-len"),
                 .max_q_len = q_len,
                 .q_offsets = has(&ragged_flag) ? &unread : NULL},
      .kernel_name = text_of(&kernel_flag)};
  add_text(request, "%s in %s, %d/%d heads of %d x %d, %d x %d tokens", usual[rule].name,
           cubinet_dtype_name(args.dtype), args.heads, key_heads, args.head_dim_v, args.head_dim,
           batch, q_len);
  return cubinet_linear_attention_match(&args, &request->device, &request->plan);
}

/* A kernel that has no property for one of the operator's own flags serves all its values. */
static bool passes(const cubinet_kernel *kernel, const Flag *flag) {
  const bool is_own = flag == &rule_flag || flag == &head_dim_flag || flag == &head_dim_v_flag ||
                      flag == &q_per_kv_flag || flag == &q_len_flag;
  if (!has(flag) || (is_own && find_property(kernel, flag->property) == NULL))
    return true;
  return flag == &rule_flag ? serves(kernel, flag, value_or(flag, 0) == CUBINET_RULE_KDA)
                            : passes_filter(kernel, flag);
}

const Matcher linear_attention_matcher = {
    FLAGS(&dtype_flag, &rule_flag, &head_dim_flag, &head_dim_v_flag, &q_per_kv_flag, &q_len_flag,
          &kv_heads_flag, &batch_flag, &ragged_flag, &invariant_flag, &portable_flag),
    match, passes};
