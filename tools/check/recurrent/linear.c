/* The cases that the kernels of linear attention must pass, and its benchmark. */
#include <stdlib.h>

#include "check/case_names.h"
#include "check/operator.h"
#include "check/recurrent/linear_case.h"
#include "check/timing.h"

static const cubinet_dtype floats[] = {CUBINET_FP32, CUBINET_FP16, CUBINET_BF16};

/* One of the kernel's values, or of `usual` if it serves any. */
static int property_or(const cubinet_kernel *kernel, const char *name, int usual) {
  const cubinet_property *property = find_property(kernel, name);
  return property != NULL ? property->max : usual;
}

static void draw_options(LinearShape *shape, Random *random) {
  cubinet_linear_attention_args *args = &shape->args;
  args->a_dtype = shape->has_logits ? floats[random_below(random, 3)] : CUBINET_FP32;
  args->b_dtype = floats[random_below(random, 3)];
  args->a_log_dtype = one_in(random, 2) ? CUBINET_FP32 : CUBINET_BF16;
  args->dt_bias_dtype = floats[random_below(random, 3)];
  args->d_dtype = floats[random_below(random, 3)];
  args->scale = one_in(random, 3) ? 0.25F : 0;
  if (shape->has_logits && one_in(random, 3))
    args->flags |= CUBINET_LINEAR_ATTENTION_RATES;
  if (args->rule == CUBINET_RULE_MAMBA2) {
    args->delta_min = one_in(random, 2) ? 0.2F : 0;
    args->delta_max = one_in(random, 2) ? 1 : 0;
    return;
  }
  args->flags |= (one_in(random, 2) ? CUBINET_LINEAR_ATTENTION_B_IS_BETA : 0U) |
                 (one_in(random, 4) ? CUBINET_LINEAR_ATTENTION_NO_NORM : 0U);
  args->beta_scale = !shape->repeats_keys && one_in(random, 4) ? 2 : 0;
  args->gate_floor = shape->has_logits && one_in(random, 4) ? -5 : 0;
}

static LinearShape draw_shape(const cubinet_kernel *kernel, int turn, Random *random) {
  const int channel_decay = property_or(kernel, "channel_decay", turn % 3 == 1);
  const int widest = property_or(kernel, "head_dim", turn % 4 == 3 ? 256 : 128);
  const int rule = channel_decay   ? CUBINET_RULE_KDA
                   : turn % 3 == 2 ? CUBINET_RULE_MAMBA2
                                   : CUBINET_RULE_GDN;
  const int key_heads = 1 + random_below(random, 2);
  LinearShape shape = {
      .args = {.dtype = property_or(kernel, "dtype", floats[1 + turn % 2]),
               .rule = rule,
               .heads = key_heads * (key_heads == 1 ? 3 : 1),
               .key_heads = key_heads,
               .head_dim = widest - (one_in(random, 2) ? 0 : 8 * random_below(random, 9)),
               .head_dim_v = 64 + (one_in(random, 2) ? 0 : 8 * random_below(random, 10)),
               .kernel_name = kernel->name},
      .batch = {.is_transposed = one_in(random, 4)},
      .decay = (Decay)(turn % DECAY_COUNT),
      .has_logits = rule == CUBINET_RULE_MAMBA2 || one_in(random, 2),
      .repeats_keys = one_in(random, 3)};
  shape.batch.dtype = one_in(random, 2) ? CUBINET_FP32 : shape.args.dtype;
  draw_options(&shape, random);
  return shape;
}

static void run(const LinearShape *shape, Random *random, Verdict *verdict) {
  LinearCase test;
  if (create_linear_case(&test, shape, random, verdict))
    run_linear_case(&test, verdict);
  destroy_linear_case(&test);
}

/* The last request is longer than the bound, but for drafts. */
static void check_step(int index, Random *random, Verdict *verdict) {
  static const int lengths[] = {1, 0, 5, 2, 11};
  const cubinet_kernel kernel = kernel_at(index);
  for (int turn = 0; turn < 6 * ERRAND_COUNT; ++turn) {
    LinearShape shape = draw_shape(&kernel, turn, random);
    shape.batch.errand = (Errand)(turn % ERRAND_COUNT);
    shape.batch.batch = COUNT(lengths) - (shape.batch.errand >= DRAFTS);
    shape.batch.lengths = turn % 4 == 0 ? NULL : lengths;
    shape.batch.longest = turn % 8 == 0 ? 1 : 5;
    run(&shape, random, verdict);
  }
}

/* So few heads and so long a request make the library cut it into spans. */
static void run_spans(const cubinet_kernel *kernel, int turn, Random *random, Verdict *verdict) {
  const int lengths[] = {3, 150 + random_below(random, 200), 1500 + random_below(random, 50), 20};
  LinearShape shape = draw_shape(kernel, turn, random);
  shape.args.heads = shape.args.key_heads = 1;
  shape.batch.errand = turn % 2 == 0 ? PLAIN : BOUNDARIES;
  shape.batch.batch = COUNT(lengths);
  shape.batch.lengths = lengths;
  shape.batch.longest = lengths[2];
  LinearCase test;
  if (create_linear_case(&test, &shape, random, verdict)) {
    if (test.plan.launch_count != 5)
      fail(verdict, "the case for spans has %d launches", test.plan.launch_count);
    run_linear_case(&test, verdict);
  }
  destroy_linear_case(&test);
}

static void check_chunks(int index, Random *random, Verdict *verdict) {
  static const int lengths[] = {9, 1, 16, 0, 17, 8, 70};
  const cubinet_kernel kernel = kernel_at(index);
  for (int turn = 0; turn < 12; ++turn) {
    LinearShape shape = draw_shape(&kernel, turn, random);
    shape.batch.errand = turn % 2 == 0 ? BOUNDARIES : one_in(random, 4) ? STATELESS : PLAIN;
    shape.batch.lengths = turn % 5 == 0 ? NULL : lengths;
    shape.batch.batch = turn % 5 == 0 ? 2 : COUNT(lengths);
    shape.batch.longest = turn % 5 == 0 ? 32 + turn : 40;
    run(&shape, random, verdict);
  }
  if (find_property(&kernel, "rows") != NULL)
    run_spans(&kernel, random_below(random, 12), random, verdict);
}

/* Errors must not build up, under any rule or decay. A simulated GPU would take minutes. */
static void run_long(const cubinet_kernel *kernel, Random *random, Verdict *verdict) {
  for (int turn = 0; turn < 24 && !gpu.is_slow; ++turn) {
    LinearShape shape = draw_shape(kernel, turn, random);
    if (turn % 3 == 1 && shape.args.rule != CUBINET_RULE_KDA)
      continue;
    shape.args.dtype = CUBINET_BF16;
    shape.args.heads = shape.args.key_heads = 1;
    shape.args.head_dim = 128;
    shape.args.head_dim_v = 64;
    shape.args.beta_scale = 0;
    shape.repeats_keys = turn >= 12;
    shape.batch = (BatchShape){STATELESS, 1, NULL, 131072, CUBINET_FP32};
    run(&shape, random, verdict);
  }
}

static void check_link(int index, Random *random, Verdict *verdict) {
  const cubinet_kernel kernel = kernel_at(index);
  for (int turn = 0; turn < 6; ++turn)
    run_spans(&kernel, turn, random, verdict);
  run_long(&kernel, random, verdict);
}

/* With more heads than half the SMs, a block has both warpgroups at work. Its ring goes round. */
static void check_fused(int index, Random *random, Verdict *verdict) {
  const cubinet_kernel kernel = kernel_at(index);
  check_chunks(index, random, verdict);
  for (int turn = 0; turn < 4; ++turn) {
    LinearShape shape = draw_shape(&kernel, turn, random);
    shape.args.key_heads = 1;
    shape.args.heads = turn == 3 ? 1 : gpu.device.sm_count / 2 + 1;
    shape.args.head_dim_v = turn == 1 ? 72 : 128;
    shape.batch.errand = turn % 2 == 0 ? PLAIN : BOUNDARIES;
    shape.batch.batch = 1;
    shape.batch.longest = 250 + random_below(random, 50);
    run(&shape, random, verdict);
  }
  if (find_property(&kernel, "dtype")->max == CUBINET_BF16)
    run_long(&kernel, random, verdict);
}

/* The benchmark */

static bool take_rule(const char **name, cubinet_linear_attention_args *args) {
  static const struct {
    const char *name;
    int heads, key_heads, head_dim_v;
  } models[] = {[CUBINET_RULE_GDN] = {"gdn/", 32, 16, 128},
                [CUBINET_RULE_KDA] = {"kda/", 32, 32, 128},
                [CUBINET_RULE_MAMBA2] = {"mamba2/", 64, 8, 64}};
  for (args->rule = 0; args->rule < COUNT(models); ++args->rule)
    if (take_word(name, models[args->rule].name)) {
      args->heads = models[args->rule].heads;
      args->key_heads = models[args->rule].key_heads;
      args->head_dim_v = models[args->rule].head_dim_v;
      return true;
    }
  return false;
}

static bool parse_case(const char *name, LinearShape *shape) {
  *shape = (LinearShape){.args = {.dtype = CUBINET_BF16,
                                  .head_dim = 128,
                                  .a_dtype = CUBINET_BF16,
                                  .b_dtype = CUBINET_BF16,
                                  .a_log_dtype = CUBINET_FP32,
                                  .dt_bias_dtype = CUBINET_FP32,
                                  .d_dtype = CUBINET_FP32},
                         .batch = {.longest = 1, .dtype = CUBINET_FP32, .is_timed = true},
                         .has_logits = true};
  cubinet_linear_attention_args *args = &shape->args;
  BatchShape *batch = &shape->batch;
  if (!take_rule(&name, args) ||
      !(take_word(&name, "decode/b")
            ? take_number(&name, 1, 1 << 12, &batch->batch, "")
            : take_word(&name, "prefill/") && take_number(&name, 1, 1 << 12, &batch->batch, "x") &&
                  take_number(&name, 1, 1 << 17, &batch->longest, "")))
    return false;
  if (take_word(&name, "/h") && !(take_number(&name, 1, 1 << 10, &args->heads, "k") &&
                                  take_number(&name, 1, 1 << 10, &args->key_heads, "")))
    return false;
  if (take_word(&name, "/bf16"))
    batch->dtype = CUBINET_BF16;
  if (take_word(&name, "/invariant"))
    args->flags |= CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT;
  return *name == '\0';
}

static bool is_case(const char *name) {
  LinearShape shape;
  return parse_case(name, &shape);
}

static void queue_copy(void *context, int copy) {
  const Copies *copies = context;
  queue_linear_case((LinearCase *)copies->cases + copy, copies->verdict);
}

static void time_case(LinearCase *first, const LinearShape *shape, Random *random, Result *result) {
  const cubinet_linear_attention_args *args = &first->args;
  const size_t bytes =
      first->q.bytes + first->k.bytes + 2 * first->v.bytes + first->a.bytes +
      2 * first->batch.pool.bytes / (size_t)args->states.slot_count * (size_t)args->states.batch;
  const int count = copies_for(bytes);
  LinearCase *copies = allocate((size_t)count, sizeof *copies);
  copies[0] = *first;
  for (int i = 1; i < count; ++i)
    create_linear_case(&copies[i], shape, random, &result->verdict);
  result->kernel = main_kernel(&first->plan).name;
  result->request = json_pack("{s:s#, s:i, s:i, s:i, s:i, s:i, s:i, s:s}", "rule", result->name,
                              (int)strcspn(result->name, "/"), "batch", args->states.batch, "q_len",
                              shape->batch.longest, "heads", args->heads, "key_heads",
                              args->key_heads, "head_dim", args->head_dim, "head_dim_v",
                              args->head_dim_v, "state", cubinet_dtype_name(args->states.dtype));
  result->bytes = (double)bytes;
  result->us = time_calls(queue_copy, &(Copies){copies, &result->verdict}, count);
  result->floor_us = time_copy(bytes / 2);
  for (int i = 1; i < count; ++i)
    destroy_linear_case(&copies[i]);
  free(copies);
}

static void bench(const char *kernel_name, Random *random, Result *result) {
  LinearShape shape;
  LinearCase test;
  parse_case(result->name, &shape);
  shape.args.kernel_name = kernel_name;
  if (create_linear_case(&test, &shape, random, &result->verdict)) {
    run_linear_case(&test, &result->verdict);
    time_case(&test, &shape, random, result);
  }
  destroy_linear_case(&test);
}

#define CASES(rule)                                                                                \
  rule "/decode/b1", rule "/decode/b32", rule "/decode/b256", rule "/prefill/1x8192",              \
      rule "/prefill/8x1024"

const Checks linear_attention_checks = {
    (const Role[]){{"step", check_step},
                   {"prepare", check_chunks},
                   {"scan", check_chunks},
                   {"link", check_link},
                   {"fused", check_fused},
                   {NULL}},
    (const char *const[]){CASES("gdn"), CASES("kda"), CASES("mamba2"), NULL}, is_case, bench};
