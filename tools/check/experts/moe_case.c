#include "check/experts/moe_case.h"

#include <stdlib.h>

#include "check/nonlinearity.h"

static int all_experts(const cubinet_moe_args *args) {
  return args->global_experts != 0 ? args->global_experts : args->experts;
}

static int draw_expert(const MoeSpec *spec, int choice, Random *random) {
  const int experts = all_experts(&spec->args);
  return spec->routing == ALL_THE_SAME ? choice
         : spec->routing == BY_ZIPF    ? (int)pow(experts + 1, random_fraction(random)) - 1
                                       : random_below(random, experts);
}

/* A token's choices differ, as a router's do, unless there are strays. */
Buffer create_expert_ids(const MoeSpec *spec, Random *random) {
  const cubinet_moe_args *args = &spec->args;
  const bool is_wide = (args->flags & CUBINET_MOE_INT64_IDS) != 0;
  const int64_t strays[] = {-1, all_experts(args), INT32_MIN,
                            is_wide ? INT64_C(1) << 32 : INT32_MAX};
  const Buffer ids = create_input((size_t)args->m * (size_t)args->top_k * (is_wide ? 8 : 4));
  int *latest_token = allocate((size_t)all_experts(args), sizeof *latest_token);
  for (int slot = 0; slot < args->m * args->top_k; ++slot) {
    const int token = 1 + slot / args->top_k;
    int64_t id = 0;
    do
      id = draw_expert(spec, slot % args->top_k, random);
    while (latest_token[id] == token && !spec->has_strays);
    latest_token[id] = token;
    if (spec->has_strays && (token == 2 || one_in(random, 6)))
      id = strays[random_below(random, COUNT(strays))];
    if (is_wide)
      ((int64_t *)ids.host)[slot] = id;
    else
      ((int32_t *)ids.host)[slot] = (int32_t)id;
  }
  free(latest_token);
  upload(&ids);
  return ids;
}

int local_expert(const MoeCase *test, const Buffer *ids, size_t slot) {
  const int64_t id = test->args.flags & CUBINET_MOE_INT64_IDS ? ((const int64_t *)ids->host)[slot]
                                                              : ((const int32_t *)ids->host)[slot];
  if (id < 0 || id >= all_experts(&test->args))
    return -1;
  const int local = test->map.host != NULL ? ((const int32_t *)test->map.host)[id] : (int)id;
  return local < test->args.experts ? local : -1;
}

/* The local experts are the last, in reverse. Of the others, one has the local count for its mark.
 */
static Buffer create_map(const cubinet_moe_args *args) {
  const Buffer map = create_input(sizeof(int32_t) * (size_t)args->global_experts);
  for (int i = 0; i < args->global_experts; ++i)
    ((int32_t *)map.host)[args->global_experts - 1 - i] = i <= args->experts ? i : -1;
  upload(&map);
  return map;
}

/* Those of slots without a local expert are NaN. */
static Buffer create_weights(const MoeCase *test, Random *random) {
  const cubinet_dtype dtype = test->args.weight_dtype;
  const size_t slots = (size_t)test->args.m * (size_t)test->args.top_k;
  const Buffer weights = create_input(slots * (dtype == 0 ? 4 : 2));
  for (size_t slot = 0; slot < slots; ++slot) {
    const double weight = 0.3 + random_fraction(random);
    if (local_expert(test, &test->ids, slot) >= 0 && dtype == 0)
      ((float *)weights.host)[slot] = (float)weight;
    else if (local_expert(test, &test->ids, slot) >= 0)
      set_values(&weights, dtype, slot, 1, weight);
  }
  upload(&weights);
  return weights;
}

static bool create_matrices(MoeCase *test, Random *random, Verdict *verdict) {
  const MoeSpec *spec = &test->spec;
  cubinet_moe_args *args = &test->args;
  GemmSpec up = spec->weights, down = spec->weights;
  args->intermediate = down.k = up.n;
  args->hidden = down.n = up.k;
  up.centred = down.centred = true; /* x of the second GEMM is rounded; see create_zero_points */
  up.bias &= !(args->flags & CUBINET_MOE_WEIGHTS_INPUT);
  if (!create_expert_matrix(&test->up, up, args->experts, spec->kinds, random, verdict) ||
      !create_expert_matrix(&test->down, down, args->experts, spec->kinds, random, verdict) ||
      (spec->is_gated &&
       !create_expert_matrix(&test->gate, up, args->experts, spec->kinds, random, verdict)))
    return false;
  args->up = test->up.weights;
  args->down = test->down.weights;
  args->gate = test->gate.weights.w;
  args->gate_scales = test->gate.weights.scales.data;
  args->gate_bias = test->gate.weights.bias;
  return true;
}

bool create_moe_case(MoeCase *test, const MoeSpec *spec, Random *random, Verdict *verdict) {
  *test = (MoeCase){*spec, spec->args};
  cubinet_moe_args *args = &test->args;
  args->size = sizeof *args;
  args->dtype = spec->weights.dtype;
  if (!create_matrices(test, random, verdict))
    return false;
  const int gap = spec->has_gaps ? 8 : 0;
  test->x = create_matrix(args->dtype, args->m, args->hidden, gap, 1, random);
  args->x_stride = args->hidden + gap;
  if (spec->has_addend) {
    test->addend = create_matrix(args->dtype, args->m, args->hidden, 2 * gap, 0.5, random);
    args->addend_stride = args->hidden + 2 * gap;
  }
  args->out_stride = args->hidden + 3 * gap;
  test->out = create_output(2 * (size_t)(args->m * args->out_stride));
  if (args->global_experts != 0)
    test->map = create_map(args);
  test->ids = create_expert_ids(spec, random);
  test->weights = create_weights(test, random);
  args->x = device_pointer(&test->x, 0);
  args->addend = device_pointer(&test->addend, 0);
  args->out = device_pointer(&test->out, 0);
  args->expert_map = device_pointer(&test->map, 0);
  args->ids = device_pointer(&test->ids, 0);
  args->weights = device_pointer(&test->weights, 0);
  cubinet_plan plan = {.size = sizeof plan};
  if (cubinet_moe_match(args, &gpu.device, &plan) != CUBINET_OK)
    return fail(verdict, "%s", cubinet_last_error());
  test->workspace = create_scratch(plan.workspace_bytes);
  args->workspace = device_pointer(&test->workspace, 0);
  args->workspace_bytes = plan.workspace_bytes;
  return true;
}

void destroy_moe_case(MoeCase *test) {
  Buffer *buffers[] = {&test->x,   &test->addend, &test->ids,       &test->weights,
                       &test->map, &test->out,    &test->workspace, NULL};
  for (int i = 0; buffers[i] != NULL; ++i)
    destroy_buffer(buffers[i]);
  destroy_expert_matrix(&test->gate);
  destroy_expert_matrix(&test->up);
  destroy_expert_matrix(&test->down);
}

void queue_moe(const void *args, Verdict *verdict) {
  if (cubinet_moe(args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
}

static double weight_of(const MoeCase *test, size_t slot) {
  double weight = 0;
  if (test->args.weight_dtype == 0)
    return float_at(&test->weights, slot, 0);
  read_values(&test->weights, test->args.weight_dtype, slot, 1, &weight);
  return weight;
}

/* Sample i of `count`, from the first token to the last. */
static size_t token_of(const MoeCase *test, size_t i, size_t count) {
  return count > 1 ? i * (size_t)(test->args.m - 1) / (count - 1) : 0;
}

/* Each slot's weighted output, for the sampled tokens. */
static double *outputs_of(const MoeCase *test, size_t tokens) {
  const cubinet_moe_args *args = &test->args;
  const size_t top_k = (size_t)args->top_k, hidden = (size_t)args->hidden, rows = tokens * top_k;
  const bool weights_input = (args->flags & CUBINET_MOE_WEIGHTS_INPUT) != 0;
  int *experts = allocate(rows, sizeof *experts);
  double *x = allocate(rows * hidden, sizeof *x), *weights = allocate(rows, sizeof *weights);
  for (size_t row = 0; row < rows; ++row) {
    const size_t token = token_of(test, row / top_k, tokens), slot = token * top_k + row % top_k;
    experts[row] = local_expert(test, &test->ids, slot);
    weights[row] = experts[row] >= 0 ? weight_of(test, slot) : 0;
    read_values(&test->x, args->dtype, token * (size_t)args->x_stride, hidden, x + row * hidden);
    for (size_t i = 0; i < hidden && weights_input; ++i)
      x[row * hidden + i] *= weights[row];
  }
  const Curve curve = {args->activation, args->gate_limit, args->up_limit};
  double *inner = apply_experts(&test->up, experts, (int)rows, x);
  double *gates = test->spec.is_gated ? apply_experts(&test->gate, experts, (int)rows, x) : NULL;
  for (size_t i = 0; i < rows * (size_t)args->intermediate; ++i)
    inner[i] = gates != NULL ? gated(curve, gates[i], inner[i]) : activated(curve, inner[i]);
  double *outputs = apply_experts(&test->down, experts, (int)rows, inner);
  for (size_t i = 0; i < rows * hidden && !weights_input; ++i)
    outputs[i] *= weights[i / hidden];
  free(gates);
  free(inner);
  free(weights);
  free(x);
  free(experts);
  return outputs;
}

/* Two GEMMs in series may have twice the error of one. */
void verify_moe_case(const MoeCase *test, int most_tokens, Verdict *verdict) {
  const cubinet_moe_args *args = &test->args;
  const size_t tokens = (size_t)(args->m < most_tokens ? args->m : most_tokens),
               hidden = (size_t)args->hidden;
  double *outputs = outputs_of(test, tokens), *right = allocate(hidden, sizeof *right);
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->out) || !guards_are_intact(&test->workspace))
    fail(verdict, "guard bytes were overwritten");
  for (size_t sample = 0; sample < tokens; ++sample) {
    const size_t token = token_of(test, sample, tokens), first = token * (size_t)args->out_stride;
    memset(right, 0, hidden * sizeof *right);
    if (test->spec.has_addend)
      read_values(&test->addend, args->dtype, token * (size_t)args->addend_stride, hidden, right);
    for (size_t i = 0; i < (size_t)args->top_k * hidden; ++i)
      right[i % hidden] += outputs[sample * (size_t)args->top_k * hidden + i];
    const double error = error_of_row(&test->out, args->dtype, first, right, args->hidden);
    verdict->error = fmax(verdict->error, error);
    if (!(error <= 2 * row_tolerance(args->dtype)) ||
        !is_untouched(&test->out, first + hidden, (size_t)args->out_stride - hidden))
      fail(verdict,
           "token %zu of %d is wrong: error %.2g with %d of %d experts of %d x %d of %s, "
           "activation %d, flags 0x%x",
           token, args->m, error, args->top_k, args->experts, args->intermediate, args->hidden,
           cubinet_dtype_name(args->up.dtype), args->activation, args->flags);
  }
  free(right);
  free(outputs);
}
