/* The cases that the kernels of a mixture of experts must pass, and its benchmark. */
#include <stdlib.h>

#include "check/busy.h"
#include "check/case_names.h"
#include "check/experts/moe_case.h"
#include "check/nonlinearity.h"
#include "check/timing.h"

static void run(const MoeSpec *spec, Random *random, Verdict *verdict) {
  MoeCase test;
  if (create_moe_case(&test, spec, random, verdict)) {
    check_when_busy(&(Call){"moe", queue_moe, &test.args, &test.args.flags, {&test.out}}, verdict);
    queue_moe(&test.args, verdict);
    verify_moe_case(&test, 40, verdict);
  }
  destroy_moe_case(&test);
}

/* As in the GEMM's check, an activation leaves too little of a narrow row to measure an error by.
 */
static void draw_options(MoeSpec *spec, int turn, Random *random) {
  cubinet_moe_args *args = &spec->args;
  spec->kinds = MOST_KINDS;
  spec->is_gated = turn % 4 != 3;
  spec->has_addend = one_in(random, 2);
  spec->has_gaps = one_in(random, 2);
  spec->has_strays = turn % 2 == 1 || turn == 4;
  const Curve curve =
      draw_curve(spec->weights.n > 250 ? random_below(random, 90) : 0, spec->is_gated, random);
  args->activation = curve.kind;
  args->gate_limit = curve.gate_limit;
  args->up_limit = curve.up_limit;
  args->flags = (one_in(random, 2) ? CUBINET_MOE_INT64_IDS : 0U) |
                (turn % 4 == 2 ? CUBINET_MOE_WEIGHTS_INPUT : 0U);
  args->weight_dtype = (cubinet_dtype[]){0, CUBINET_FP16, CUBINET_BF16}[random_below(random, 3)];
  args->global_experts = turn % 3 == 1 ? args->experts + 3 : 0;
}

void check_moe_with(const cubinet_kernel *kernel, Random *random, Verdict *verdict) {
  enum { FEW = 5 };
  static const struct {
    int m, top_k, experts, intermediate, hidden;
  } shapes[] = {{1, 2, 5, 96, 256},      {9, 3, 4, 272, 208},       {70, 1, 2, 256, 144},
                {3, 2, 3, 304, 192},     {1, 7, 9, 256, 128},       {16, 8, 128, 768, 2048},
                {700, 4, 32, 720, 2880}, {4099, 8, 256, 256, 1024}, {1, 8, 32, 768, 2048}};
  const bool is_main = find_property(kernel, "weight") != NULL;
  for (int turn = 0; turn < (gpu.is_slow ? FEW : COUNT(shapes)); ++turn) {
    MoeSpec spec = {{.m = shapes[turn].m,
                     .experts = shapes[turn].experts,
                     .top_k = shapes[turn].top_k,
                     .kernel_name = is_main ? kernel->name : NULL},
                    draw_expert_weights(kernel, shapes[turn].intermediate, shapes[turn].hidden,
                                        random_below(random, 45), random),
                    .routing = (Routing)(turn % 3 * 2 % 3)};
    draw_options(&spec, turn, random);
    run(&spec, random, verdict);
  }
}

/* Each number of choices that its loop treats apart, rows wider than a block, and slots for several
 * blocks of the schedule. */
static void check_sum(int index, Random *random, Verdict *verdict) {
  static const int choices[] = {1, 8, 9, 32};
  const cubinet_kernel kernel = kernel_at(index);
  check_moe_with(&kernel, random, verdict);
  for (int turn = 0; turn < COUNT(choices); ++turn) {
    MoeSpec spec = {
        {.m = turn == 2 ? 250 : 3, .experts = turn == 3 ? 1024 : 11, .top_k = choices[turn]},
        draw_expert_weights(&kernel, 64, turn == 0 ? 1032 : 200, turn, random)};
    draw_options(&spec, turn, random);
    run(&spec, random, verdict);
  }
}

/* Any other model is spelt out, as 128e8k768x2048. */
static bool take_model(const char **text, MoeSpec *spec) {
  static const struct {
    const char *name, *shape;
  } models[] = {{"qwen3-30b-a3b/", "128e8k768x2048/"},
                {"deepseek-v3-tp8/", "256e8k256x7168/"},
                {"gpt-oss-120b/", "128e4k2880x2880/"}};
  const char *known = NULL;
  for (int i = 0; i < COUNT(models) && known == NULL; ++i)
    known = take_word(text, models[i].name) ? models[i].shape : NULL;
  const char **shape = known != NULL ? &known : text;
  return take_number(shape, 1, 4096, &spec->args.experts, "e") &&
         take_number(shape, 1, spec->args.experts, &spec->args.top_k, "k") &&
         take_number(shape, 1, 1 << 16, &spec->weights.n, "x") &&
         take_number(shape, 1, 1 << 16, &spec->weights.k, "/");
}

static bool parse_case(const char *name, MoeSpec *spec) {
  *spec = (MoeSpec){{.activation = CUBINET_ACTIVATION_SILU},
                    {.dtype = CUBINET_BF16},
                    .kinds = 2,
                    .is_gated = true};
  if (!take_word(&name, "moe/") || !take_model(&name, spec) ||
      !take_format(&name, &spec->weights) || spec->weights.x_dtype == CUBINET_INT8 ||
      !take_word(&name, "t") || !take_number(&name, 1, 1 << 16, &spec->args.m, ""))
    return false;
  spec->routing = take_word(&name, "/same")   ? ALL_THE_SAME
                  : take_word(&name, "/zipf") ? BY_ZIPF
                                              : EVENLY;
  spec->args.flags = take_word(&name, "/invariant") ? CUBINET_MOE_BATCH_INVARIANT : 0;
  return *name == '\0';
}

static bool is_case(const char *name) {
  return parse_case(name, &(MoeSpec){0});
}

/* Calls take turns with their ids, so that few find their experts in L2. */
enum { ROUTINGS = 16 };

typedef struct Rotation {
  MoeCase test;
  Buffer ids[ROUTINGS];
  Verdict *verdict;
} Rotation;

static void queue_routing(void *context, int copy) {
  const Rotation *rotation = context;
  cubinet_moe_args args = rotation->test.args;
  args.ids = device_pointer(&rotation->ids[copy], 0);
  queue_moe(&args, rotation->verdict);
}

static int count_chosen(const MoeCase *test, const Buffer *ids) {
  bool *is_chosen = allocate((size_t)test->args.experts, sizeof *is_chosen);
  int count = 0;
  for (size_t slot = 0; slot < (size_t)test->args.m * (size_t)test->args.top_k; ++slot) {
    count += !is_chosen[local_expert(test, ids, slot)];
    is_chosen[local_expert(test, ids, slot)] = true;
  }
  free(is_chosen);
  return count;
}

/* The floor reads the chosen experts once. */
static void bench(const char *kernel_name, Random *random, Result *result) {
  MoeSpec spec;
  parse_case(result->name, &spec);
  spec.args.kernel_name = kernel_name;
  Rotation rotation = {.verdict = &result->verdict};
  MoeCase *test = &rotation.test;
  if (create_moe_case(test, &spec, random, &result->verdict)) {
    cubinet_plan plan = {.size = sizeof plan};
    cubinet_moe_match(&test->args, &gpu.device, &plan);
    result->kernel = main_kernel(&plan).name;
    result->request =
        json_pack("{s:s, s:i, s:i, s:i, s:i, s:i, s:i, s:s}", "weight",
                  cubinet_dtype_name(spec.weights.w_dtype), "group_size", spec.weights.group_size,
                  "m", spec.args.m, "experts", spec.args.experts, "top_k", spec.args.top_k,
                  "hidden", spec.weights.k, "intermediate", spec.weights.n, "routing",
                  spec.routing == EVENLY    ? "even"
                  : spec.routing == BY_ZIPF ? "zipf"
                                            : "same");
    const size_t of_expert =
        2 * checkpoint_bytes(test->up.of_kind) + checkpoint_bytes(test->down.of_kind);
    for (int i = 0; i < ROUTINGS; ++i) {
      rotation.ids[i] = create_expert_ids(&spec, random);
      result->bytes += (double)of_expert * count_chosen(test, &rotation.ids[i]) / ROUTINGS;
    }
    result->us = time_calls(queue_routing, &rotation, ROUTINGS);
    result->floor_us = time_read_floor((size_t)result->bytes);
    queue_moe(&test->args, &result->verdict);
    verify_moe_case(test, 4, &result->verdict);
  }
  for (int i = 0; i < ROUTINGS; ++i)
    destroy_buffer(&rotation.ids[i]);
  destroy_moe_case(test);
}

#define TOKENS(layer) layer "/t1", layer "/t16", layer "/t64", layer "/t256", layer "/t4096"

const Checks moe_checks = {
    (const Role[]){{"sum", check_sum}, {NULL}},
    (const char *const[]){TOKENS("moe/qwen3-30b-a3b/bf16"), TOKENS("moe/qwen3-30b-a3b/fp8"),
                          TOKENS("moe/qwen3-30b-a3b/int4/g128"), TOKENS("moe/deepseek-v3-tp8/fp8"),
                          TOKENS("moe/gpt-oss-120b/mxfp4"), NULL},
    is_case, bench};
