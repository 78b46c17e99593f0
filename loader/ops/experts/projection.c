#include "ops/experts/projection.h"

#include <math.h>

#include "match.h"

/* The least that any kernel's tile has. */
enum { LEAST_TILE_TOKENS = 8 };

/* Each reads all ids, so more would gain little. */
enum { MOST_SCHEDULE_BLOCKS = 32 };

static void take_weights(cubinet_gemm_args *gemm, const cubinet_expert_weights *weights) {
  gemm->flags = weights->flags & CUBINET_EXPERTS_ROW_SCALES ? CUBINET_GEMM_ROW_SCALES : 0;
  gemm->w_dtype = weights->dtype;
  gemm->w = weights->w;
  gemm->w_stride = weights->stride;
  gemm->w_packing = weights->packing;
  gemm->w_scales = weights->scales;
  gemm->bias = weights->bias;
}

static cubinet_status check_expert_strides(const Projection *projection, int experts) {
  const cubinet_expert_weights *weights = projection->weights;
  const cubinet_gemm_args *gemm = &projection->gemm;
  const Packing packing = read_tag(weights->packing);
  /* Other weights may have the rows of all experts in turn. */
  const int64_t least =
      weights->packing != 0 ? (int64_t)packed_bytes(&packing) : weights->w != NULL;
  TRY(check_stride("expert_bytes", (Axis){weights->expert_bytes, experts, least, 16}));
  if (gemm->w_dtype != CUBINET_E4M3)
    TRY(CHECK_UNSET(weights, scales_expert_stride, "the weights are not e4m3"));
  if (weights->bias == NULL)
    TRY(CHECK_UNSET(weights, bias_expert_stride, "bias is null"));
  TRY(check_stride("scales_expert_stride", (Axis){weights->scales_expert_stride, experts, 0, 1}));
  return check_stride("bias_expert_stride", (Axis){weights->bias_expert_stride, experts, 0, 1});
}

/* There is no launch that rewrites x, and no split-K. */
static cubinet_status resolve_as_gemm(Projection *projection, int experts) {
  cubinet_gemm_args *gemm = &projection->gemm;
  const uint32_t unknown = projection->weights->flags & ~(uint32_t)CUBINET_EXPERTS_ROW_SCALES;
  TRY(check_unset("an unknown bit of flags", unknown != 0, "it has no meaning yet"));
  take_weights(gemm, projection->weights);
  gemm->k_parts = 1;
  TRY(resolve_gemm(gemm, &(bool){false}));
  if (read_tag(gemm->w_packing).has_order)
    return FAIL(CUBINET_UNSUPPORTED, "packing has a group_index; experts take no act-order");
  return check_expert_strides(projection, experts);
}

static cubinet_status named(const Projection *projection, cubinet_status status) {
  if (status == CUBINET_OK)
    return status;
  Phrase cause = {0};
  phrase_add(&cause, "%s", cubinet_last_error());
  return FAIL(status, "in the GEMM of each expert's %s, %s", projection->name, cause.text);
}

cubinet_status resolve_projection(Projection *projection, int experts) {
  return named(projection, resolve_as_gemm(projection, experts));
}

cubinet_status check_projection_memory(const Projection *projection) {
  return named(projection, check_gemm_memory(&projection->gemm));
}

/* Every expert may end in a tile that has a single row. */
static int most_tiles(int experts, int rows, int tile_tokens) {
  const int used = (int)smaller(experts, rows);
  return used + (rows - used) / tile_tokens;
}

size_t most_schedule_bytes(int experts, int rows) {
  return sizeof(GroupTile) * (size_t)most_tiles(experts, rows, LEAST_TILE_TOKENS) +
         TENSOR_ALIGNMENT * (size_t)divide_up(rows, TENSOR_ALIGNMENT / sizeof(int));
}

/* A projection as a batch of equal products: one for each expert that is likely to have rows. */
typedef struct Work {
  const Load *load;
  const cubinet_device *device;
  cubinet_gemm_args gemm;
  GemmProblem problem;
  int tile_tokens;   /* that the kernel must have, or 0 */
  struct Work *next; /* which must then have the same; or null */
} Work;

/* An expert's rows scatter by about their root, which fills further tiles. */
static void describe_work(Work *work, const Projection *projection, const Load *load,
                          const cubinet_device *device) {
  const float experts = (float)load->experts, mean = load->usual_rows / experts;
  const float used = experts * mean / (mean + 1 / (1 + mean / 2)); /* near 1 - exp(-mean) of them */
  const float rows = used > 0 ? load->usual_rows / used : 1;
  *work = (Work){load, device, projection->gemm};
  work->gemm.batch = (int64_t)(used + 0.5F);
  work->gemm.m = (int)(rows + __builtin_sqrtf(rows > 1 ? rows - 1 : 0) / 2 + 0.5F);
  work->problem = gemm_problem(&work->gemm, device->sm_count);
  work->problem.is_grouped = true;
  work->problem.sides = projection->is_gated ? 2 : 1;
}

static int tile_tokens_of(const KernelRow *row) {
  return properties_of(row)->tile_m.max;
}

static GemmLayout lay_out(const Work *work, const KernelRow *row) {
  GemmLayout layout = tile_problem(&work->problem, row);
  backend_of(row)->time(&work->problem, &layout);
  return layout;
}

/* The narrow kernels add along K by their warps, and Hopper's smallest tile of e4m3 times bf16
 * scales later. The others of a backend do the same sums, whatever their tile. */
static bool is_invariant(const KernelRow *row) {
  const GemmProperties *kernel = properties_of(row);
  return !is_narrow(row) &&
         !(kernel->method.max == METHOD_WGMMA && kernel->weight.max == CUBINET_E4M3 &&
           kernel->act_dtype.max == CUBINET_BF16 && tile_tokens_of(row) <= MOST_LATE_SCALED_TOKENS);
}

static const char *obstacle_to(const KernelRow *row, const Work *work) {
  const Load *load = work->load;
  if (load->is_invariant && !is_invariant(row))
    return "is not batch-invariant";
  if (work->tile_tokens != 0 && work->tile_tokens != tile_tokens_of(row))
    return "has another tile than the first projection's";
  const int64_t tiles = most_tiles(load->experts, load->most_rows, tile_tokens_of(row));
  return tiles > MOST_GROUP_TILES ||
                 tiles * tile_problem(&work->problem, row).channel_tiles > 1 << 30
             ? "cannot take so many rows"
             : NULL;
}

static float cost(const KernelRow *row, const void *work);

static KernelQuery query_of(const Work *work, GemmRequest *request) {
  *request = gemm_request(&work->problem);
  request->m = 1; /* an expert has as many tiles as it needs */
  return (KernelQuery){.op = "grouped_gemm",
                       .role = "grouped_gemm",
                       .request = request,
                       .forced_name = work->load->kernel_name,
                       .portable_only = work->load->is_portable,
                       .cost = cost,
                       .work = work};
}

static float cost(const KernelRow *row, const void *of_work) { /* NOLINT(misc-no-recursion) */
  const Work *work = of_work;
  if (row == NULL || obstacle_to(row, work) != NULL)
    return INFINITY;
  /* A batch-invariant call keeps to one backend, whatever its rows. */
  const float handicap = work->load->is_invariant && row->backend == PORTABLE_BACKEND ? 1000 : 1;
  const float own = handicap * lay_out(work, row).nanoseconds;
  if (work->next == NULL)
    return own;
  work->next->tile_tokens = tile_tokens_of(row);
  const KernelQuery query = query_of(work->next, &(GemmRequest){0});
  return own + cost(find_kernel(&query, work->device), work->next);
}

static cubinet_status choose_kernel(const Work *work, const KernelRow **row) {
  const KernelQuery query = query_of(work, &(GemmRequest){0});
  TRY(match_kernel(&query, work->device, row));
  const char *obstacle = obstacle_to(*row, work);
  return obstacle == NULL ? CUBINET_OK
                          : FAIL(CUBINET_UNSUPPORTED, "%s, the kernel for this call, %s",
                                 (*row)->name, obstacle);
}

static Launch plan_projection(const Projection *projection, const Work *work, const KernelRow *row,
                              int tiles, GroupedParams *params) {
  const cubinet_expert_weights *weights = projection->weights;
  GemmLayout layout = lay_out(work, row);
  const bool reads_weights_once = layout.token_tiles == 1;
  layout.token_tiles = 1;
  fill_gemm_params(&work->problem, &layout, &params->gemm);
  params->gemm.tiles.count = tiles * layout.channel_tiles;
  params->gemm.gathers_scales = true;
  params->gemm.streams_weights = reads_weights_once;
  params->group = (GroupParams){.strides = {.w = weights->expert_bytes,
                                            .w_scales = is_packed(&work->gemm)
                                                            ? weights->expert_bytes
                                                            : 4 * weights->scales_expert_stride,
                                            .bias = 2 * weights->bias_expert_stride},
                                .top_k = divisor(1),
                                .experts = work->load->experts};
  Launch launch;
  layout.token_tiles = tiles;
  backend_of(row)->shape_launch(&work->problem, &layout, &launch);
  launch.params = params;
  return launch;
}

cubinet_status plan_projections(const Projection *projections, int count, const Load *load,
                                Plan *plan, ScheduleParams **schedule, GroupedParams **params) {
  Work works[MOST_PROJECTIONS];
  for (int i = 0; i < count; ++i) {
    describe_work(&works[i], &projections[i], load, plan->device);
    works[i].next = i + 1 < count ? &works[i + 1] : NULL;
  }
  const KernelRow *rows[MOST_PROJECTIONS] = {0}, *helper = NULL;
  int tile_tokens = LEAST_TILE_TOKENS;
  bool schedules = !load->has_one_token;
  for (int i = 0; i < count; ++i) {
    works[i].tile_tokens = i > 0 ? tile_tokens : 0;
    TRY(choose_kernel(&works[i], &rows[i]));
    tile_tokens = tile_tokens_of(rows[i]);
    schedules |= rows[i]->backend != PORTABLE_BACKEND;
  }
  const int tiles =
      schedules ? most_tiles(load->experts, load->most_rows, tile_tokens) : load->most_rows;
  *schedule = store(plan, sizeof **schedule);
  **schedule = (ScheduleParams){.ids.experts = load->experts,
                                .rows = load->most_rows,
                                .alignment = 1,
                                .tile_tokens = tile_tokens,
                                .tile_count = tiles};
  plan->main_launch = plan->launch_count = schedules;
  for (int i = 0; i < count; ++i) {
    params[i] = store(plan, (size_t)rows[i]->params_bytes);
    plan->launches[plan->launch_count++] =
        plan_projection(&projections[i], &works[i], rows[i], tiles, params[i]);
  }
  if (!schedules)
    return CUBINET_OK;
  TRY(find_helper(rows[0], "schedule", plan->device, &helper));
  const int blocks =
      load->sorts ? (int)smaller(divide_up(load->most_rows, helper->threads), MOST_SCHEDULE_BLOCKS)
                  : 1;
  (*schedule)->block_slots = divide_up(load->most_rows, blocks);
  plan->launches[0] =
      (Launch){helper, *schedule, {(uint32_t)blocks, 1, 1}, (uint32_t)helper->threads};
  reserve(plan, sizeof(GroupTile) * (size_t)tiles);
  reserve(plan, sizeof(int) * (size_t)load->most_rows);
  return CUBINET_OK;
}

void bind_schedule(ScheduleParams *schedule, void *workspace) {
  schedule->tiles = workspace;
  schedule->slots = (int *)(schedule->tiles + schedule->tile_count);
}

static int64_t distance(const void *from, const void *to) {
  return (int64_t)((uintptr_t)to - (uintptr_t)from);
}

cubinet_status bind_projection(const cubinet_expert_weights *weights,
                               const cubinet_expert_weights *gates, cubinet_dtype dtype,
                               const ScheduleParams *schedule, const Launch *launch) {
  GroupedParams *params = launch->params;
  const cubinet_expert_weights *first = gates != NULL ? gates : weights;
  const int64_t to_ups = distance(first->w, weights->w);
  cubinet_gemm_args gemm = {.dtype = dtype};
  take_weights(&gemm, first);
  bind_gemm_weights(&gemm, &params->gemm);
  params->gemm.out.bias = first->bias;
  params->gemm.to_ups = (SideParams){
      .w = to_ups,
      .header = to_ups,
      .scales = first->packing != 0 ? to_ups : distance(first->scales.data, weights->scales.data),
      .bias = distance(first->bias, weights->bias)};
  params->group.ids = schedule->ids;
  params->group.tiles = schedule->tiles;
  params->group.slots = schedule->slots;
  const GemmBackend *backend = backend_of(launch->row);
  return backend->bind != NULL ? backend->bind(launch->row, &params->gemm) : CUBINET_OK;
}
