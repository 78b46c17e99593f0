/* The causal convolution. */
#include "cubinet/causal_conv.h"

#include "match.h"
#include "ops/recurrent/states.h"
#include "ops/shared/matrix.h"

typedef cubinet_causal_conv_args Args;

enum { MOST_CHANNELS = 1 << 24, MOST_STATE_ROWS = 1 << 10 };

static cubinet_status resolve_state(Args *args) {
  args->state_len = args->state_len != 0 ? args->state_len : args->width - 1;
  TRY(check_range("state_len", args->state_len, args->width - 1, MOST_STATE_ROWS));
  if (args->state_row_stride == 0 && args->state_channel_stride == 0) {
    args->state_row_stride = args->channels;
    args->state_channel_stride = 1;
  }
  TRY(check_stride("state_row_stride", (Axis){args->state_row_stride, args->state_len, 1, 1}));
  TRY(check_stride("state_channel_stride",
                   (Axis){args->state_channel_stride, args->channels, 1, 1}));
  TRY(check_unset("states.save_slots",
                  args->states.save_slots != NULL && args->states.accepted != NULL,
                  "states.accepted keeps the drafts in the request's own state"));
  return resolve_states(&args->states, args->flags, (int64_t)args->state_len * args->channels);
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->states.batch == 0 || args->states.tokens == 0;
  TRY(check_flags(args->flags, STATES_FLAGS));
  TRY(check_16_bits(args->dtype));
  args->weight_dtype = args->weight_dtype != 0 ? args->weight_dtype : args->dtype;
  TRY(resolve_float_dtype("weight_dtype", &args->weight_dtype));
  TRY(check_range("channels", args->channels, 1, MOST_CHANNELS));
  if (args->channels % 8 != 0)
    return FAIL(CUBINET_UNSUPPORTED, "channels is %d; accepted: multiples of 8", args->channels);
  if (args->width < 2 || args->width > MOST_CONV_WIDTH)
    return FAIL(CUBINET_UNSUPPORTED, "width is %d; accepted: 2 to %d", args->width,
                MOST_CONV_WIDTH);
  if (args->activation != CUBINET_ACTIVATION_NONE && args->activation != CUBINET_ACTIVATION_SILU)
    return FAIL(CUBINET_UNSUPPORTED, "activation is %d; accepted: none and SiLU", args->activation);
  TRY(resolve_state(args));
  TRY(resolve_stride("x_stride", &args->x_stride, args->states.tokens, args->channels, 8));
  return resolve_stride("out_stride", &args->out_stride, args->states.tokens, args->channels, 8);
}

static int64_t is_in_place(const void *given) {
  const Args *args = given;
  return args->out == args->x;
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  const uintptr_t bytes = (uintptr_t)dtype_bits(args->weight_dtype) / 8;
  TRY(check_aligned("weights", args->weights, bytes));
  TRY(check_aligned("bias", args->bias, bytes));
  if (is_in_place(args))
    return FAIL(CUBINET_INVALID_ARGUMENT, "out is x, whose rows other threads still need");
  return check_pools(&args->states);
}

static cubinet_status plan_conv(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const cubinet_states *states = &args->states;
  const ConvRequest request = {.dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"causal_conv", "causal_conv", &request, args->kernel_name},
                   plan->device, &row));
  const StateLayout layout = {args->state_row_stride, args->state_channel_stride};
  ConvParams *params = store(plan, sizeof *params);
  *params = (ConvParams){
      .batch = batch_params(states, args->flags, layout, 0),
      .x_stride = 2 * args->x_stride,
      .out_stride = 2 * args->out_stride,
      .weight_dtype = args->weight_dtype,
      .channels = args->channels,
      .width = args->width,
      .state_len = args->state_len,
      .has_silu = args->activation == CUBINET_ACTIVATION_SILU,
      .has_vectors = args->width == MOST_CONV_WIDTH &&
                     ((uintptr_t)args->weights | (uintptr_t)args->bias) % TENSOR_ALIGNMENT == 0};
  int later_runs = 0;
  if (states->max_q_len > CONV_RUN && states->parents == NULL) {
    params->batch.lead = CONV_RUN;
    later_runs = (states->tokens - 1) / CONV_RUN;
  }
  add_launch(plan, row, params, states->batch + later_runs,
             divide_up(args->channels / 8, row->threads), 1);
  return CUBINET_OK;
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  ConvParams *params = (ConvParams *)plan->storage;
  bind_batch(&params->batch, &args->states);
  params->x = args->x;
  params->out = args->out;
  params->weights = args->weights;
  params->bias = args->bias;
  return CUBINET_OK;
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d tokens of %d requests, %d channels of %s", args->states.tokens,
             args->states.batch, args->channels, cubinet_dtype_name(args->dtype));
}

const Operator causal_conv_operator = {
    .name = "causal_conv",
    OPERATOR_ARGS(cubinet_causal_conv_args, kernel_name),
    .operands = (const Operand[]){REQUIRED(out, 16),
                                  REQUIRED(x, 16),
                                  REQUIRED(weights, 2),
                                  OPTIONAL(bias, 2),
                                  STATES_OPERANDS,
                                  {0}},
    .resolve = resolve,
    .plan = plan_conv,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .relate_operands = is_in_place,
};
