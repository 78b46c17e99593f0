#include "check/recurrent/linear_case.h"

#include <string.h>

#include "check/busy.h"
#include "check/formats.h"
#include "check/nonlinearity.h"
#include "check/operator.h"

typedef cubinet_linear_attention_args Args;

enum { LARGEST_HEAD_DIM = 256, KEYLESS_TOKEN = 5 };

/* The reference */

static double softplus_of(double x) {
  return x > 30 ? x : log1p(exp(x));
}

static double rate_of(const LinearCase *test, int head) {
  const double given = number_at(&test->a_log, test->args.a_log_dtype, (size_t)head, 0);
  return test->args.flags & CUBINET_LINEAR_ATTENTION_RATES ? -given : exp(given);
}

static double logit_of(const LinearCase *test, int token, int head, int channel) {
  const Args *args = &test->args;
  const int bias = args->rule == CUBINET_RULE_KDA ? head * args->head_dim + channel : head;
  return number_at(&test->a, args->a_dtype,
                   (size_t)(token * args->a_token_stride + head * args->a_head_stride + channel),
                   0) +
         number_at(&test->dt_bias, args->dt_bias_dtype, (size_t)bias, 0);
}

static double strength_of(const LinearCase *test, int token, int head) {
  const Args *args = &test->args;
  if (args->rule == CUBINET_RULE_MAMBA2)
    return fmin(fmax(softplus_of(logit_of(test, token, head, 0)), args->delta_min),
                args->delta_max != 0 ? args->delta_max : INFINITY);
  const double b =
      number_at(&test->b, args->b_dtype,
                (size_t)(token * args->b_token_stride + head * args->b_head_stride), 0);
  return (args->flags & CUBINET_LINEAR_ATTENTION_B_IS_BETA ? b : logistic(b)) *
         (args->beta_scale != 0 ? args->beta_scale : 1);
}

static double decay_of(const LinearCase *test, int token, int head, int channel) {
  const Args *args = &test->args;
  const double logit = logit_of(test, token, head, channel), rate = rate_of(test, head);
  return exp(args->rule == CUBINET_RULE_MAMBA2 ? -rate * strength_of(test, token, head)
             : args->a_log == NULL             ? logit
             : args->gate_floor != 0           ? args->gate_floor * logistic(rate * logit)
                                               : -rate * softplus_of(logit));
}

/* Returns its length. */
static double read_vector(const Args *args, const Buffer *buffer, int64_t first, double *vector) {
  double squares = 0;
  read_values(buffer, args->dtype, (size_t)first, (size_t)args->head_dim, vector);
  for (int c = 0; c < args->head_dim; ++c)
    squares += vector[c] * vector[c];
  const bool is_raw =
      args->rule == CUBINET_RULE_MAMBA2 || args->flags & CUBINET_LINEAR_ATTENTION_NO_NORM;
  const double factor = is_raw ? 1 : 1 / sqrt(squares + 1e-6);
  for (int c = 0; c < args->head_dim; ++c)
    vector[c] *= factor;
  return sqrt(squares) * factor;
}

/* S q cancels for some q, so an output is judged against the size that it has on average. */
static double advance(const void *context, int token, int head, double *state, double *output) {
  const LinearCase *test = context;
  const Args *args = &test->args;
  const int key_head = head / (args->heads / args->key_heads), width = args->head_dim;
  const bool is_mamba = args->rule == CUBINET_RULE_MAMBA2;
  const double scale = args->scale != 0 ? args->scale : is_mamba ? 1 : 1 / sqrt(width);
  const double strength = strength_of(test, token, head);
  double query[LARGEST_HEAD_DIM], key[LARGEST_HEAD_DIM], decays[LARGEST_HEAD_DIM], squares = 0;
  const double length = read_vector(
      args, &test->q, token * args->q_token_stride + key_head * args->q_head_stride, query);
  read_vector(args, &test->k, token * args->k_token_stride + key_head * args->k_head_stride, key);
  for (int c = 0; c < width; ++c)
    decays[c] = c == 0 || args->rule == CUBINET_RULE_KDA ? decay_of(test, token, head, c) : *decays;
  read_values(&test->v, args->dtype,
              (size_t)(token * args->v_token_stride + head * args->v_head_stride),
              (size_t)args->head_dim_v, output);
  for (int row = 0; row < args->head_dim_v; ++row, state += width) {
    double known = 0, sum = 0;
    for (int c = 0; c < width; ++c)
      known += (state[c] *= decays[c]) * key[c];
    const double update = strength * (output[row] - (is_mamba ? 0 : known));
    for (int c = 0; c < width; ++c) {
      sum += (state[c] += update * key[c]) * query[c];
      squares += state[c] * state[c];
    }
    output[row] = scale * sum + number_at(&test->d, args->d_dtype, (size_t)head, 0) * output[row];
  }
  return fabs(scale) * length * sqrt(squares / width);
}

/* The inputs */

typedef struct Draw {
  const LinearShape *shape;
  Random *random;
} Draw;

/* Gets the item's place among a token's. */
typedef double Drawer(const Draw *draw, size_t place);

static Buffer create_numbers(const Draw *draw, cubinet_dtype dtype, int rows, int64_t width,
                             Drawer *drawer) {
  const size_t bytes = dtype == CUBINET_FP32 ? 4 : 2;
  const Buffer buffer = create_repeating(bytes * (size_t)(rows * width));
  for (size_t i = 0; i < buffer.period / bytes; ++i)
    set_number(&buffer, dtype, i, drawer(draw, i % (size_t)width));
  upload(&buffer);
  return buffer;
}

static double draw_normal(const Draw *draw, size_t place) {
  (void)place;
  return random_normal(draw->random);
}

static double draw_rate(const Draw *draw, size_t place) {
  static const double rates[] = {[NO_DECAY] = 1e-12, [SLIGHT_DECAY] = 3e-4, [TOTAL_DECAY] = 300};
  const Decay decay = draw->shape->decay;
  return decay == MIXED_DECAY ? 4 * pow(10, -(double)(place * 3 % 8) / 2) : rates[decay];
}

static double draw_a_log(const Draw *draw, size_t place) {
  const double rate = draw_rate(draw, place);
  return draw->shape->args.flags & CUBINET_LINEAR_ATTENTION_RATES ? -rate : log(rate);
}

static double draw_log_decay(const Draw *draw, size_t place) {
  return -2 * random_fraction(draw->random) * draw_rate(draw, place);
}

static double draw_b(const Draw *draw, size_t place) {
  const bool is_beta = draw->shape->args.flags & CUBINET_LINEAR_ATTENTION_B_IS_BETA;
  if (draw->shape->repeats_keys)
    return is_beta ? 1 : 20;
  return is_beta ? random_fraction(draw->random) : 2 * draw_normal(draw, place);
}

/* After the token without a key, a state is only what its decay has left. No fp32 exponent fixes a
 * remainder such as exp(-30) to five digits, so there a total decay is made to leave nothing. */
static void wipe_at_keyless_token(const LinearCase *test) {
  const size_t width = (size_t)test->args.a_token_stride,
               count = test->a.period / (test->args.a_dtype == CUBINET_FP32 ? 4 : 2);
  for (size_t i = KEYLESS_TOKEN * width; i < (KEYLESS_TOKEN + 1) * width && i < count; ++i)
    set_number(&test->a, test->args.a_dtype, i, 8);
  upload(&test->a);
}

static void create_gates(LinearCase *test, const Draw *draw) {
  Args *args = &test->args;
  const bool is_mamba = args->rule == CUBINET_RULE_MAMBA2;
  const bool has_logits = is_mamba || draw->shape->has_logits;
  const int width = args->rule == CUBINET_RULE_KDA ? args->head_dim : 1;
  const int gap = draw->shape->batch.is_timed ? 0 : random_below(draw->random, 2);
  args->a_head_stride = width + (width > 1 ? 8 * gap : gap);
  args->a_token_stride = args->heads * args->a_head_stride;
  test->a = create_numbers(draw, args->a_dtype, args->states.tokens, args->a_token_stride,
                           has_logits ? draw_normal : draw_log_decay);
  if (has_logits && draw->shape->decay == TOTAL_DECAY && !draw->shape->repeats_keys)
    wipe_at_keyless_token(test);
  if (has_logits)
    test->a_log = create_numbers(draw, args->a_log_dtype, 1, args->heads, draw_a_log);
  if (has_logits && (gap == 0 || one_in(draw->random, 2)))
    test->dt_bias = create_numbers(draw, args->dt_bias_dtype, args->heads, width, draw_normal);
  if (is_mamba && gap == 0)
    test->d = create_numbers(draw, args->d_dtype, 1, args->heads, draw_normal);
  if (is_mamba)
    return;
  args->b_head_stride = 1;
  args->b_token_stride = args->heads + gap;
  test->b = create_numbers(draw, args->b_dtype, args->states.tokens, args->b_token_stride, draw_b);
}

static Buffer create_heads(const LinearCase *test, const Draw *draw, int heads, int width,
                           double spread, int64_t *token_stride, int64_t *head_stride) {
  const int rows = test->args.states.tokens * heads;
  const bool is_packed = draw->shape->batch.is_timed || draw->shape->repeats_keys;
  const int gap = is_packed ? 0 : 8 * random_below(draw->random, 2);
  *head_stride = width + gap;
  *token_stride = heads * *head_stride;
  return create_matrix(test->args.dtype, rows, width, gap, spread, draw->random);
}

/* One token has a key of zeros, as padding does. */
static void shape_keys(const LinearCase *test, const LinearShape *shape) {
  const Args *args = &test->args;
  const size_t row = 2 * (size_t)args->k_token_stride, period = test->k.period;
  const size_t bytes = 2 * (size_t)((args->key_heads - 1) * args->k_head_stride + args->head_dim);
  for (size_t at = row; at + bytes <= period && shape->repeats_keys; at += row)
    memcpy(test->k.host + at, test->k.host, bytes);
  if (KEYLESS_TOKEN * row + bytes <= period && !shape->repeats_keys)
    memset(test->k.host + KEYLESS_TOKEN * row, 0, bytes);
  upload(&test->k);
}

#define BUFFERS(X) X(q) X(k) X(v) X(out) X(a) X(b) X(a_log) X(dt_bias) X(d)

bool create_linear_case(LinearCase *test, const LinearShape *shape, Random *random,
                        Verdict *verdict) {
  *test = (LinearCase){shape->args, .plan.size = sizeof test->plan};
  Args *args = &test->args;
  const Draw draw = {shape, random};
  BatchShape batch = shape->batch;
  batch.heads = args->heads;
  batch.rows = args->head_dim_v;
  batch.columns = args->head_dim;
  create_batch(&test->batch, batch, random);
  args->size = sizeof *args;
  args->flags |= test->batch.flags;
  args->states = test->batch.args;
  args->state_head_stride = test->batch.head_stride;
  args->state_value_stride = test->batch.row_stride;
  args->state_key_stride = test->batch.column_stride;
  const double spread =
      args->flags & CUBINET_LINEAR_ATTENTION_NO_NORM ? 0.8 / sqrt(args->head_dim) : 0.7;
  test->q = create_heads(test, &draw, args->key_heads, args->head_dim, spread,
                         &args->q_token_stride, &args->q_head_stride);
  test->k = create_heads(test, &draw, args->key_heads, args->head_dim, spread,
                         &args->k_token_stride, &args->k_head_stride);
  test->v = create_heads(test, &draw, args->heads, args->head_dim_v, 1, &args->v_token_stride,
                         &args->v_head_stride);
  args->out_head_stride = args->v_head_stride;
  args->out_token_stride = args->v_token_stride + (batch.is_timed ? 0 : 8);
  test->out = create_output(2 * (size_t)(args->states.tokens * args->out_token_stride));
  shape_keys(test, shape);
  create_gates(test, &draw);
#define POINT(name) args->name = device_pointer(&test->name, 0);
  BUFFERS(POINT)
  size_t bound = 0;
  if (cubinet_linear_attention_match(args, &gpu.device, &test->plan) != CUBINET_OK ||
      cubinet_linear_attention_workspace(args, &gpu.device, &bound) != CUBINET_OK)
    return fail(verdict, "%s", cubinet_last_error());
  args->workspace_bytes = test->plan.workspace_bytes;
  test->workspace = create_scratch(args->workspace_bytes);
  POINT(workspace)
  return bound >= args->workspace_bytes || fail(verdict, "the workspace query gives too little");
}

void destroy_linear_case(LinearCase *test) {
#define DESTROY(name) destroy_buffer(&test->name);
  BUFFERS(DESTROY)
  DESTROY(workspace)
  destroy_batch(&test->batch);
}

void queue_linear_case(const void *test, Verdict *verdict) {
  if (cubinet_linear_attention(&((const LinearCase *)test)->args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

/* Chunks multiply in the inputs' type, and a tree goes on from its saves in the states' type. Token
 * by token, only the results are rounded. */
void run_linear_case(LinearCase *test, Verdict *verdict) {
  Args *args = &test->args;
  const cubinet_dtype stored = args->states.dtype;
  const bool has_chunks = strcmp(main_kernel(&test->plan).role, "step") != 0;
  const double of_state = stored == CUBINET_FP32 ? 1e-5 : row_tolerance(stored);
  const double of_tree = args->states.parents != NULL ? of_state : 0;
  const double of_chunks = has_chunks ? 2 * row_tolerance(args->dtype) : 0;
  check_when_busy(&(Call){"linear_attention",
                          queue_linear_case,
                          test,
                          &args->flags,
                          {&test->out, &test->batch.pool, &test->batch.save_pool}},
                  verdict);
  queue_linear_case(test, verdict);
  verify_batch(&test->batch,
               &(Recurrence){test, &test->out, args->dtype, args->out_token_stride,
                             args->out_head_stride, args->head_dim_v,
                             fmax(fmax(row_tolerance(args->dtype), of_tree), of_chunks),
                             fmax(of_state, of_chunks), advance},
               verdict);
  if (!guards_are_intact(&test->workspace))
    fail(verdict, "guard bytes of the workspace were overwritten");
}
