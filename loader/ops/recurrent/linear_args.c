#include <math.h>

#include "ops/recurrent/linear.h"
#include "ops/shared/rows.h"

enum { MOST_HEADS = 65535, LARGEST_HEAD_DIM_V = 1 << 14 };

static cubinet_status resolve_shape(Args *args) {
  TRY(check_16_bits(args->dtype));
  TRY(check_range("rule", args->rule, 0, CUBINET_RULE_MAMBA2));
  args->key_heads = args->key_heads != 0 ? args->key_heads : args->heads;
  args->head_dim_v = args->head_dim_v != 0 ? args->head_dim_v : args->head_dim;
  TRY(check_range("heads", args->heads, 1, MOST_HEADS));
  TRY(check_range("key_heads", args->key_heads, 1, args->heads));
  if (args->heads % args->key_heads != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "key_heads is %d, which does not divide the %d heads",
                args->key_heads, args->heads);
  TRY(check_range("head_dim", args->head_dim, 1, LARGEST_HEAD_DIM));
  TRY(check_range("head_dim_v", args->head_dim_v, 1, LARGEST_HEAD_DIM_V));
  if (args->head_dim % 8 != 0 || args->head_dim_v % 8 != 0)
    return FAIL(CUBINET_UNSUPPORTED, "head_dim is %d and head_dim_v %d; accepted: multiples of 8",
                args->head_dim, args->head_dim_v);
  return CUBINET_OK;
}

static cubinet_status check_number(const char *name, float value, float least, float most) {
  if (value >= least && value <= most)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "%s is %g; it must be from %g to %g", name, (double)value,
              (double)least, (double)most);
}

static cubinet_status resolve_mamba(Args *args) {
  static const char reason[] = "the rule is Mamba-2";
  TRY(CHECK_UNSET(args, b, reason));
  TRY(CHECK_UNSET(args, beta_scale, reason));
  TRY(CHECK_UNSET(args, gate_floor, reason));
  TRY(check_unset("CUBINET_LINEAR_ATTENTION_B_IS_BETA",
                  args->flags & CUBINET_LINEAR_ATTENTION_B_IS_BETA, reason));
  args->flags |= CUBINET_LINEAR_ATTENTION_NO_NORM;
  args->scale = args->scale != 0 ? args->scale : 1;
  args->delta_max = args->delta_max != 0 ? args->delta_max : INFINITY;
  TRY(check_number("delta_max", args->delta_max, 0, INFINITY));
  return check_number("delta_min", args->delta_min, 0, args->delta_max);
}

static cubinet_status resolve_delta_rule(Args *args) {
  static const char reason[] = "only Mamba-2 has it";
  TRY(CHECK_UNSET(args, d, reason));
  TRY(CHECK_UNSET(args, delta_min, reason));
  TRY(CHECK_UNSET(args, delta_max, reason));
  if (args->a_log == NULL) {
    static const char is_given[] = "a_log is null, so `a` is the logarithm of the decay";
    TRY(CHECK_UNSET(args, dt_bias, is_given));
    TRY(CHECK_UNSET(args, gate_floor, is_given));
    TRY(check_unset("CUBINET_LINEAR_ATTENTION_RATES", args->flags & CUBINET_LINEAR_ATTENTION_RATES,
                    is_given));
  }
  args->scale = args->scale != 0 ? args->scale : 1 / __builtin_sqrtf((float)args->head_dim);
  args->beta_scale = args->beta_scale != 0 ? args->beta_scale : 1;
  TRY(check_number("beta_scale", args->beta_scale, 0, 2));
  return check_number("gate_floor", args->gate_floor, -1e30F, 0);
}

static cubinet_status resolve_tensors(Args *args) {
  const int64_t tokens = args->states.tokens;
  TRY(resolve_float_dtype("a_dtype", &args->a_dtype));
  TRY(resolve_float_dtype("b_dtype", &args->b_dtype));
  TRY(resolve_float_dtype("a_log_dtype", &args->a_log_dtype));
  TRY(resolve_float_dtype("dt_bias_dtype", &args->dt_bias_dtype));
  TRY(resolve_float_dtype("d_dtype", &args->d_dtype));
  TRY(RESOLVE_ROWS(args, q_, tokens, args->key_heads, args->head_dim, 8));
  TRY(RESOLVE_ROWS(args, k_, tokens, args->key_heads, args->head_dim, 8));
  TRY(RESOLVE_ROWS(args, v_, tokens, args->heads, args->head_dim_v, 8));
  TRY(RESOLVE_ROWS(args, out_, tokens, args->heads, args->head_dim_v, 8));
  TRY(RESOLVE_ROWS(args, b_, tokens, args->heads, 1, 1));
  if (args->rule == CUBINET_RULE_KDA)
    return RESOLVE_ROWS(args, a_, tokens, args->heads, args->head_dim,
                        aligned_elements(args->a_dtype));
  return RESOLVE_ROWS(args, a_, tokens, args->heads, 1, 1);
}

static cubinet_status resolve_state(Args *args) {
  const int64_t of_head = (int64_t)args->head_dim_v * args->head_dim;
  if ((args->state_head_stride | args->state_value_stride | args->state_key_stride) == 0) {
    args->state_head_stride = of_head;
    args->state_value_stride = args->head_dim;
    args->state_key_stride = 1;
  }
  TRY(check_stride("state_head_stride", (Axis){args->state_head_stride, args->heads, 1, 1}));
  TRY(check_stride("state_value_stride", (Axis){args->state_value_stride, args->head_dim_v, 1, 1}));
  TRY(check_stride("state_key_stride", (Axis){args->state_key_stride, args->head_dim, 1, 1}));
  TRY(resolve_states(&args->states, args->flags, of_head * args->heads));
  if (args->states.accepted == NULL)
    return CUBINET_OK;
  if (args->states.save_slots == NULL || args->states.slots != NULL)
    return FAIL(CUBINET_INVALID_ARGUMENT,
                "states.accepted starts from a save, so it needs save_slots and takes no slots");
  args->flags |= CUBINET_STATES_KEEP;
  return CUBINET_OK;
}

cubinet_status resolve_linear_attention(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->states.batch == 0 || args->states.tokens == 0;
  TRY(check_flags(args->flags,
                  STATES_FLAGS | CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT |
                      CUBINET_LINEAR_ATTENTION_NO_NORM | CUBINET_LINEAR_ATTENTION_B_IS_BETA |
                      CUBINET_LINEAR_ATTENTION_RATES | CUBINET_LINEAR_ATTENTION_PORTABLE));
  TRY(resolve_shape(args));
  TRY(check_number("scale", args->scale, -1e30F, 1e30F));
  TRY(args->rule == CUBINET_RULE_MAMBA2 ? resolve_mamba(args) : resolve_delta_rule(args));
  TRY(resolve_state(args));
  return resolve_tensors(args);
}

int64_t writes_over_an_input(const void *given) {
  const Args *args = given;
  return args->out == args->q || args->out == args->k || args->out == args->v;
}

static uintptr_t bytes_of(cubinet_dtype dtype) {
  return (uintptr_t)dtype_bits(dtype) / 8;
}

cubinet_status check_linear_attention_launch(const void *resolved) {
  const Args *args = resolved;
  const bool is_mamba = args->rule == CUBINET_RULE_MAMBA2, is_kda = args->rule == CUBINET_RULE_KDA;
  if (writes_over_an_input(args))
    return FAIL(CUBINET_INVALID_ARGUMENT, "out is one of q, k and v; it needs memory of its own");
  TRY(check_aligned("a", args->a, is_kda ? TENSOR_ALIGNMENT : bytes_of(args->a_dtype)));
  TRY(check_aligned("dt_bias", args->dt_bias,
                    is_kda ? TENSOR_ALIGNMENT : bytes_of(args->dt_bias_dtype)));
  TRY((is_mamba ? check_aligned : check_required)("b", args->b, bytes_of(args->b_dtype)));
  TRY((is_mamba ? check_required : check_aligned)("a_log", args->a_log,
                                                  bytes_of(args->a_log_dtype)));
  TRY(check_aligned("d", args->d, bytes_of(args->d_dtype)));
  return check_pools(&args->states);
}
