/* Linear attention for any mix of prefill and decode. Each head has a state
 * S[head_dim_v][head_dim], and for each token
 *
 *   S = S diag(exp g),   S += u k^T,   out = scale S q
 *
 * where u = beta (v - S k) under the delta rules, and u = delta v in Mamba-2, whose v, k and q are
 * called x, B and C. See docs/recurrent.md. */
#ifndef CUBINET_LINEAR_ATTENTION_H
#define CUBINET_LINEAR_ATTENTION_H

#include "cubinet/states.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
  CUBINET_RULE_GDN = 0,   /* the gated delta rule: one decay for each head */
  CUBINET_RULE_KDA = 1,   /* Kimi delta attention: one for each key channel */
  CUBINET_RULE_MAMBA2 = 2 /* g = -exp(a_log) delta, with delta = softplus(a + dt_bias) */
};

/* Beside CUBINET_STATES_... */
enum {
  CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT = 4, /* a request's bits depend on it alone */
  CUBINET_LINEAR_ATTENTION_NO_NORM = 8,    /* the delta rules take q and k without the L2 norm */
  CUBINET_LINEAR_ATTENTION_B_IS_BETA = 16, /* not its logit */
  CUBINET_LINEAR_ATTENTION_RATES = 32,     /* a_log holds -exp(a_log) */
  CUBINET_LINEAR_ATTENTION_PORTABLE = 64   /* only kernels that every target has */
};

/* The start and the strides of q, k, v, out and workspace are multiples of 16 bytes, and so are
 * those of KDA's `a` and dt_bias. A tensor whose strides are all 0 is packed. */
typedef struct cubinet_linear_attention_args {
  uint32_t size;
  uint32_t flags;
  cubinet_dtype dtype; /* of q, k, v and out: CUBINET_FP16 or CUBINET_BF16 */
  int32_t rule;        /* CUBINET_RULE_... */
  int32_t heads;
  int32_t key_heads;  /* head h reads q and k of h / (heads / key_heads); 0 for heads */
  int32_t head_dim;   /* of q and k: a multiple of 8, up to 256 */
  int32_t head_dim_v; /* a multiple of 8; 0 for head_dim */

  const void *q; /* [tokens][key_heads][head_dim] */
  int64_t q_token_stride;
  int64_t q_head_stride;
  const void *k;
  int64_t k_token_stride;
  int64_t k_head_stride;
  const void *v; /* [tokens][heads][head_dim_v] */
  int64_t v_token_stride;
  int64_t v_head_stride;
  void *out; /* like v, and apart from all inputs */
  int64_t out_token_stride;
  int64_t out_head_stride;

  /* With a_log, the delta rules have g = -exp(a_log) softplus(a + dt_bias), or with gate_floor
   * g = gate_floor sigmoid(exp(a_log) (a + dt_bias)). Without a_log, `a` is g, at most 0. */
  const void *a; /* [tokens][heads]; KDA: [tokens][heads][head_dim] */
  int64_t a_token_stride;
  int64_t a_head_stride;
  const void *b; /* [tokens][heads]: beta = beta_scale sigmoid(b). Null for Mamba-2 */
  int64_t b_token_stride;
  int64_t b_head_stride;
  const void *a_log;   /* [heads] */
  const void *dt_bias; /* [heads]; KDA: [heads][head_dim]. Or null */
  const void *d;       /* Mamba-2: [heads], and d v is added to out. Or null */

  /* CUBINET_FP32, _FP16 or _BF16; 0 for CUBINET_FP32. */
  cubinet_dtype a_dtype;
  cubinet_dtype b_dtype;
  cubinet_dtype a_log_dtype;
  cubinet_dtype dt_bias_dtype;
  cubinet_dtype d_dtype;

  float scale;      /* 0 for 1 / sqrt(head_dim), or in Mamba-2 for 1 */
  float beta_scale; /* 0 for 1 */
  float gate_floor; /* negative, or 0 */
  float delta_min;  /* Mamba-2 clamps delta */
  float delta_max;  /* 0 for no limit */

  /* With `accepted`, request i starts from its save accepted[i] - 1 and has no slot of its own. */
  cubinet_states states;
  int64_t state_head_stride; /* all three 0 for [heads][head_dim_v][head_dim] */
  int64_t state_value_stride;
  int64_t state_key_stride; /* 1 is fastest, if all else is aligned to 16 bytes */

  void *workspace;
  uint64_t workspace_bytes;
  const char *kernel_name;
} cubinet_linear_attention_args;

/* Says what the call would launch; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_linear_attention_match(
    const cubinet_linear_attention_args *args, const cubinet_device *device, cubinet_plan *plan);

/* Enough for this call, and for any with fewer tokens or requests and no longer ones. */
CUBINET_EXPORT cubinet_status cubinet_linear_attention_workspace(
    const cubinet_linear_attention_args *args, const cubinet_device *device, size_t *bytes);

/* Queues the call; see core.h. */
CUBINET_EXPORT cubinet_status cubinet_linear_attention(const cubinet_linear_attention_args *args,
                                                       void *stream);

#ifdef __cplusplus
}
#endif

#endif
