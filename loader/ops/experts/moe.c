/* The experts of a mixture, in four launches: the schedule; gate and up, from x to the intermediate
 * activations, in the schedule's order; down, from those to the outputs, in that order too; and
 * each token's sum. A single token can do without the first. */
#include "cubinet/moe.h"

#include "match.h"
#include "moe/params.h"
#include "ops/experts/projection.h"
#include "ops/shared/nonlinearity.h"

typedef cubinet_moe_args Args;

enum { UP, DOWN, PROJECTIONS };

_Static_assert(2 * (size_t)PARAMS_ALIGNMENT + PROJECTIONS * sizeof(Sm90GemmParams) <=
                   PLAN_STORAGE_BYTES,
               "a plan has room");

static int slots_of(const Args *args) {
  return args->m * args->top_k;
}

static size_t bytes_of_slots(const Args *args, int width) {
  return 2 * (size_t)slots_of(args) * (size_t)width;
}

/* The workspace ends with each slot's place in the schedule, the intermediate activations and the
 * outputs. */
static size_t place_bytes(const Args *args) {
  return TENSOR_ALIGNMENT * (size_t)divide_up(slots_of(args), TENSOR_ALIGNMENT / sizeof(int));
}

static size_t own_bytes(const Args *args) {
  return place_bytes(args) + bytes_of_slots(args, args->intermediate + args->hidden);
}

static cubinet_status read_projections(const Args *args, Projection *projections) {
  const cubinet_gemm_args shape = {.dtype = args->dtype, .m = slots_of(args)};
  projections[UP] = (Projection){"up", &args->up, shape, args->gate != NULL};
  projections[DOWN] = (Projection){"down", &args->down, shape};
  projections[UP].gemm.k = projections[DOWN].gemm.n = args->hidden;
  projections[UP].gemm.n = projections[DOWN].gemm.k = args->intermediate;
  TRY(resolve_projection(&projections[UP], args->experts));
  return resolve_projection(&projections[DOWN], args->experts);
}

static cubinet_status resolve(void *given, bool *is_empty) {
  Args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_MOE_BATCH_INVARIANT | CUBINET_MOE_INT64_IDS |
                                   CUBINET_MOE_WEIGHTS_INPUT | CUBINET_MOE_PORTABLE));
  TRY(CHECK_UNSET(args, unused, "it has no meaning yet"));
  TRY(check_16_bits(args->dtype));
  TRY(resolve_float_dtype("weight_dtype", &args->weight_dtype));
  TRY(check_range("experts", args->experts, 1, MOST_EXPERTS));
  TRY(check_range("top_k", args->top_k, 1, MOST_TOP_K));
  TRY(check_range("m", args->m, 0, MOST_SLOTS / args->top_k));
  TRY(check_width("hidden", args->hidden, args->dtype));
  TRY(check_width("intermediate", args->intermediate, args->dtype));
  TRY(check_range("global_experts", args->global_experts, 0, INT32_MAX));
  if (args->global_experts == 0)
    TRY(CHECK_UNSET(args, expert_map, "global_experts is 0"));
  TRY(check_nonlinearity(NONLINEARITY_OF(args), args->gate != NULL));
  if (args->flags & CUBINET_MOE_WEIGHTS_INPUT)
    TRY(CHECK_UNSET(args, up.bias, "so is CUBINET_MOE_WEIGHTS_INPUT"));
  TRY(resolve_stride("x_stride", &args->x_stride, args->m, args->hidden, 8));
  TRY(resolve_stride("out_stride", &args->out_stride, args->m, args->hidden, 8));
  TRY(args->addend != NULL
          ? resolve_stride("addend_stride", &args->addend_stride, args->m, args->hidden, 8)
          : check_unset("addend_stride", args->addend_stride != 0 && args->m > 0,
                        "addend is null"));
  return read_projections(args, (Projection[PROJECTIONS]){0});
}

static cubinet_status check_of_gate(const char *name, const void *own, bool is_needed) {
  return is_needed ? check_required(name, own, 1)
                   : check_unset(name, own != NULL, "there is no gate, or up has none");
}

static cubinet_status check_launch(const void *resolved) {
  const Args *args = resolved;
  Projection projections[PROJECTIONS];
  TRY(read_projections(args, projections));
  TRY(check_projection_memory(&projections[UP]));
  TRY(check_projection_memory(&projections[DOWN]));
  TRY(check_of_gate("gate_scales", args->gate_scales,
                    args->gate != NULL && args->up.scales.data != NULL));
  TRY(check_of_gate("gate_bias", args->gate_bias, args->gate != NULL && args->up.bias != NULL));
  if (args->global_experts != 0)
    TRY(check_required("expert_map", args->expert_map, 1));
  TRY(check_aligned("ids", args->ids, args->flags & CUBINET_MOE_INT64_IDS ? 8 : 4));
  return check_aligned("weights", args->weights, (uintptr_t)dtype_bits(args->weight_dtype) / 8);
}

static cubinet_status plan_sum(const Args *args, const ExpertIds *ids, Plan *plan) {
  const ExpertSumRequest request = {.dtype = args->dtype};
  const KernelRow *row = NULL;
  TRY(match_kernel(&(KernelQuery){"moe", "sum", &request}, plan->device, &row));
  ExpertSumParams *params = store(plan, sizeof *params);
  *params = (ExpertSumParams){.ids = *ids,
                              .addend_stride = 2 * args->addend_stride,
                              .out_stride = 2 * args->out_stride,
                              .chunks = args->hidden / 8,
                              .top_k = args->top_k,
                              .weight_dtype = args->weight_dtype};
  add_launch(plan, row, params, args->m, divide_up(params->chunks, row->threads), 1);
  return CUBINET_OK;
}

/* About what the memory can deliver between two launches, where down's weights have no gaps. */
static NextWeights next_weights(const Args *args, const GroupedParams *down, const Plan *plan) {
  enum { BYTES_PER_SM = 64 << 10 };
  const int64_t row_bytes = (int64_t)args->intermediate * dtype_bits(args->down.dtype) / 8;
  const int64_t bytes = smaller((int64_t)plan->device->sm_count * BYTES_PER_SM / args->top_k,
                                args->hidden * row_bytes);
  const bool has_gaps = args->down.packing == 0 && down->gemm.w.stride != row_bytes;
  return (NextWeights){.expert_bytes = args->down.expert_bytes,
                       .piece_bytes =
                           has_gaps ? 0 : (unsigned)(bytes / plan->launches[0].grid[0]) & ~127U};
}

static cubinet_status plan_moe(void *resolved, Plan *plan) {
  const Args *args = resolved;
  const float local_share =
      args->global_experts > args->experts ? (float)args->experts / (float)args->global_experts : 1;
  const Load load = {.experts = args->experts,
                     .most_rows = slots_of(args),
                     .usual_rows = local_share * (float)slots_of(args),
                     .is_invariant = (args->flags & CUBINET_MOE_BATCH_INVARIANT) != 0,
                     .is_portable = (args->flags & CUBINET_MOE_PORTABLE) != 0,
                     .kernel_name = args->kernel_name,
                     .sorts = true,
                     .has_one_token = args->m == 1};
  Projection projections[PROJECTIONS];
  ScheduleParams *schedule = NULL;
  GroupedParams *params[PROJECTIONS];
  TRY(read_projections(args, projections));
  TRY(plan_projections(projections, PROJECTIONS, &load, plan, &schedule, params));
  schedule->ids.is_int64 = (args->flags & CUBINET_MOE_INT64_IDS) != 0;
  schedule->ids.mapped = args->global_experts;
  GroupedParams *up = params[UP];
  up->group.gathers = up->gemm.out.is_fused = true;
  up->group.top_k = divisor(args->top_k);
  up->group.weight_dtype = args->weight_dtype;
  up->gemm.x.stride = 2 * args->x_stride;
  up->gemm.fusion.function = with_limits(NONLINEARITY_OF(args));
  if (!has_schedule(plan))
    up->group.next = next_weights(args, params[DOWN], plan);
  reserve(plan, own_bytes(args));
  return plan_sum(args, &schedule->ids, plan);
}

static cubinet_status bind(const void *given, Plan *plan) {
  const Args *args = given;
  const Launch *launches = &plan->launches[plan->main_launch];
  ScheduleParams *schedule = (ScheduleParams *)plan->storage;
  GroupedParams *up = launches[UP].params, *down = launches[DOWN].params;
  ExpertSumParams *sum = launches[PROJECTIONS].params;
  sum->ids.ids = schedule->ids.ids = args->ids;
  sum->ids.map = schedule->ids.map = args->expert_map;
  *(args->flags & CUBINET_MOE_WEIGHTS_INPUT ? &up->group.slot_weights : &sum->weights) =
      args->weights;
  char *own = (char *)args->workspace + plan->workspace_bytes - own_bytes(args);
  char *inner = own + place_bytes(args);
  if (has_schedule(plan)) {
    bind_schedule(schedule, args->workspace);
    sum->places = schedule->places = (int *)own;
  }
  up->group.next.w = args->down.w;
  up->gemm.x.data = args->x;
  down->gemm.x.data = up->gemm.out.y = inner;
  sum->outputs = down->gemm.out.y = inner + bytes_of_slots(args, args->intermediate);
  sum->addend = args->addend;
  sum->out = args->out;
  cubinet_expert_weights gates = args->up;
  gates.w = args->gate;
  gates.scales.data = (float *)args->gate_scales;
  gates.bias = args->gate_bias;
  TRY(bind_projection(&args->up, args->gate != NULL ? &gates : NULL, args->dtype, schedule,
                      &launches[UP]));
  return bind_projection(&args->down, NULL, args->dtype, schedule, &launches[DOWN]);
}

static void describe(const void *resolved, const Plan *plan, Explanation *said) {
  const Args *args = resolved;
  (void)plan;
  phrase_add(&said->request, "%d tokens, each on %d of %d experts of %d x %d of %s", args->m,
             args->top_k, args->experts, args->intermediate, args->hidden,
             cubinet_dtype_name(args->up.dtype));
  phrase_add(&said->reason, "the fastest for an expert's likely rows");
}

static size_t workspace_bound(const void *resolved, const cubinet_device *device) {
  const Args *args = resolved;
  (void)device;
  return most_schedule_bytes(args->experts, slots_of(args)) + own_bytes(args);
}

const Operator moe_operator = {
    .name = "moe",
    OPERATOR_ARGS(cubinet_moe_args, kernel_name),
    .workspace = offsetof(Args, workspace),
    .operands = (const Operand[]){REQUIRED(out, 16),
                                  REQUIRED(x, 16),
                                  REQUIRED(ids, 4),
                                  REQUIRED(weights, 2),
                                  EXPERT_OPERANDS(up),
                                  EXPERT_OPERANDS(down),
                                  OPTIONAL(gate, 16),
                                  OPTIONAL(gate_scales, 4),
                                  OPTIONAL(gate_bias, 2),
                                  OPTIONAL(addend, 16),
                                  OPTIONAL(expert_map, 4),
                                  OPTIONAL(workspace, 16),
                                  {0}},
    .resolve = resolve,
    .plan = plan_moe,
    .bind = bind,
    .describe = describe,
    .check_launch = check_launch,
    .workspace_bound = workspace_bound,
};

cubinet_status cubinet_moe_workspace(const Args *args, const cubinet_device *device,
                                     size_t *bytes) {
  return workspace_call(&moe_operator, args, device, bytes);
}
