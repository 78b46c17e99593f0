/* Chooses a GEMM's kernel and layout, and adds its launches. */
#include <math.h>
#include <string.h>

#include "match.h"
#include "ops/gemm/gemm.h"

_Static_assert(PARAMS_ALIGNMENT + sizeof(Sm90GemmParams) <= PLAN_STORAGE_BYTES, "a plan has room");

/* Split-K never makes, unasked, more blocks than this for each SM, or half as many of the larger
 * tiles for Blackwell. That bounds the workspace. */
enum { MOST_SPLIT_BLOCKS = 4 };

/* What a second launch adds before the main kernel. */
static const float preparing_nanoseconds = 1000;

const GemmBackend *backend_of(const KernelRow *row) {
  static const GemmBackend *const generations[] = {&gemm_sm90};
  for (size_t i = 0; i < sizeof generations / sizeof(GemmBackend *); ++i)
    if (generations[i]->sm == row->backend)
      return generations[i];
  return &gemm_sm80;
}

static bool takes_nvfp4(const KernelRow *row) {
  return row != NULL && strcmp(row->group->role, "gemm") == 0 &&
         properties_of(row)->act_dtype.max == CUBINET_NVFP4;
}

/* Without a row, for any. */
static bool needs_preparing(const cubinet_gemm_args *args, const KernelRow *row) {
  return (args->x_dtype == CUBINET_NVFP4 && !takes_nvfp4(row)) || args->k % 8 != 0 ||
         read_tag(args->w_packing).has_order ||
         (args->input_scales != NULL && (row == NULL || !is_narrow(row)));
}

GemmLayout tile_problem(const GemmProblem *problem, const KernelRow *row) {
  const int tokens = properties_of(row)->tile_m.max, channels = properties_of(row)->tile_n.max;
  const int m = problem->args->m, n = problem->n, sides = problem->sides;
  return (GemmLayout){row, .token_tiles = divide_up(m > 0 ? m : 1, tokens),
                      .channel_tiles = is_narrow(row) ? sides * divide_up(n, channels)
                                                      : divide_up(n, channels / sides),
                      .width = tokens,
                      .parts = problem->args->k_parts > 0 ? problem->args->k_parts : 1};
}

static GemmLayout fastest_layout(const GemmProblem *problem, const KernelRow *row) {
  const cubinet_gemm_args *args = problem->args;
  GemmLayout best = {.nanoseconds = INFINITY};
  GemmLayout next = tile_problem(problem, row);
  const int64_t tiles = (int64_t)next.token_tiles * next.channel_tiles;
  const int most_blocks =
      problem->sm_count * (is_narrow(row) || is_for_blackwell(row) ? 2 : MOST_SPLIT_BLOCKS);
  do {
    backend_of(row)->time(problem, &next);
    if (best.row == NULL || next.nanoseconds < best.nanoseconds)
      best = next;
  } while (args->k_parts == 0 &&
           ++next.parts <= smaller(most_parts(args->k), problem->most_cluster) &&
           tiles * next.parts <= most_blocks);
  if (needs_preparing(args, row))
    best.nanoseconds += preparing_nanoseconds;
  return best;
}

static float cost(const KernelRow *row, const void *problem) {
  return fastest_layout(problem, row).nanoseconds;
}

GemmRequest gemm_request(const GemmProblem *problem) {
  const cubinet_gemm_args *args = problem->args;
  const int64_t strides = has_8_bit_x(args) ? args->x_stride | args->w_stride
                                            : args->w_stride * dtype_bits(args->w_dtype) / 8;
  return (GemmRequest){.weight = args->w_dtype,
                       .act_dtype = has_8_bit_x(args) ? args->x_dtype : args->dtype,
                       .dtype = args->dtype,
                       .m = args->m > 0 ? args->m : 1,
                       .n = args->n,
                       .k = problem->k,
                       .group_size = problem->group_size,
                       .sides = problem->sides,
                       .row_alignment = strides % TENSOR_ALIGNMENT == 0 ? TENSOR_ALIGNMENT : 8};
}

static cubinet_status choose_kernel(const GemmProblem *problem, const cubinet_device *device,
                                    const KernelRow **row) {
  const cubinet_gemm_args *args = problem->args;
  const GemmRequest request = gemm_request(problem);
  const KernelQuery query = {.op = "gemm",
                             .role = "gemm",
                             .request = &request,
                             .forced_name = args->kernel_name,
                             .portable_only = (args->flags & CUBINET_GEMM_PORTABLE) != 0,
                             .cost = cost,
                             .work = problem};
  if (args->x_dtype != CUBINET_NVFP4 || args->input_scales != NULL)
    return match_kernel(&query, device, row);
  /* Most kernels get such activations in 16 bits, and a few as they are. */
  GemmRequest direct_request = request;
  KernelQuery direct = query;
  direct_request.act_dtype = CUBINET_NVFP4;
  direct.request = &direct_request;
  const KernelRow *own =
      args->kernel_name != NULL ? row_named(args->kernel_name) : find_kernel(&direct, device);
  const KernelRow *other =
      own != NULL && args->kernel_name == NULL ? find_kernel(&query, device) : NULL;
  const bool is_direct =
      takes_nvfp4(own) && (other == NULL || cost(own, problem) < cost(other, problem));
  return match_kernel(is_direct ? &direct : &query, device, row);
}

/* Where the context cannot run its clusters, the same kernel is laid out again with smaller ones,
 * which needs no more workspace. */
static cubinet_status lay_out(GemmProblem *problem, const ContextScope *scope, GemmLayout *layout,
                              Launch *launch) {
  const KernelRow *row = launch->row;
  *layout = fastest_layout(problem, row);
  backend_of(row)->shape_launch(problem, layout, launch);
  if (scope == NULL || launch->cluster == 0)
    return CUBINET_OK;
  TRY(largest_cluster(row, scope, &problem->most_cluster));
  if ((int)launch->cluster <= problem->most_cluster)
    return CUBINET_OK;
  if (problem->args->k_parts > 1)
    return FAIL(CUBINET_UNSUPPORTED,
                "k_parts is %d, but this context runs clusters of up to %d blocks; accepted: that "
                "many, or any with CUBINET_GEMM_PORTABLE",
                problem->args->k_parts, problem->most_cluster);
  *layout = fastest_layout(problem, row);
  backend_of(row)->shape_launch(problem, layout, launch);
  return CUBINET_OK;
}

/* The tokens of a band of tiles. A wave of blocks then covers about as many channels as tokens. */
enum { BAND_TOKENS = 2048 };

static TileParams tile_params(const GemmLayout *layout) {
  const int most = BAND_TOKENS / properties_of(layout->row)->tile_m.max,
            height = layout->token_tiles < most ? layout->token_tiles : most;
  const int full_bands = height < most ? 1 : layout->token_tiles / height;
  return (TileParams){.count = layout->token_tiles * layout->channel_tiles,
                      .full_bands = full_bands,
                      .band = divisor(height * layout->channel_tiles),
                      .height = divisor(height),
                      .last_height = divisor(layout->token_tiles - full_bands * height)};
}

static BlockScaleParams scale_strides(const cubinet_block_scales *scales) {
  return (BlockScaleParams){NULL, (unsigned)scales->row_stride, (unsigned)scales->k_stride};
}

static bool lie_in_chunks(const cubinet_block_scales *scales, int m) {
  return scales->row_stride == 1 &&
         ((uintptr_t)scales->data | (uintptr_t)(4 * (scales->k_stride | m))) % TENSOR_ALIGNMENT ==
             0;
}

void fill_gemm_params(const GemmProblem *problem, const GemmLayout *layout, GemmParams *params) {
  const cubinet_gemm_args *args = problem->args;
  const int tile_m = properties_of(layout->row)->tile_m.max;
  *params = (GemmParams){.m = args->m,
                         .n = problem->n,
                         .k = problem->k,
                         .k_blocks = divide_up(problem->k, k_block_of(args)),
                         .parts = divisor(layout->parts),
                         .warps = layout->warps,
                         .paired = layout->paired,
                         .is_batched = args->batch > 1 && !problem->is_grouped,
                         .is_gated = problem->sides == 2,
                         .x.stride = args->x_stride * dtype_bits(args->x_dtype) / 8,
                         .out = {.stride = y_bytes(args) * args->y_stride,
                                 .channel_scale_stride = is_packed(args),
                                 .global_divides = (args->flags & CUBINET_GEMM_GLOBAL_DIVIDES) != 0,
                                 .alpha = args->alpha,
                                 .activation = args->activation,
                                 .dtype = args->dtype,
                                 .is_aligned = problem->has_aligned_y,
                                 .partial_stride = 4 * divide_up(problem->n, 4)},
                         .tiles = tile_params(layout),
                         /* TMA takes longer to fill a row with zeros than to load one. */
                         .box_tokens = args->m < tile_m ? args->m : BOX_ROWS_OF(tile_m),
                         .w.stride = args->w_stride * dtype_bits(args->w_dtype) / 8,
                         .x_scales = scale_strides(&args->x_scales),
                         .gathers_scales = !lie_in_chunks(&args->x_scales, args->m),
                         .stages = layout->stages,
                         /* Weights that only one tile uses, or two at the same time, should not
                          * push x out of L2. Where y is large beside them, that costs up to 3%. */
                         .streams_weights = layout->token_tiles <= 2 && 32 * args->m < args->k};
  if (args->flags & CUBINET_GEMM_ROW_SCALES)
    params->out.channel_scale_stride = args->w_scales.row_stride;
  else
    params->w_scales = scale_strides(&args->w_scales);
  fill_fusion_params(args, params);
}

static void fill_prepare_params(const GemmProblem *problem, GemmParams *params) {
  params->prepare.x = params->x;
  params->prepare.columns = problem->args->k;
  params->prepare.chunks = divisor(problem->k / 8);
  params->x.stride = 2 * (int64_t)problem->k;
}

/* A block for each token permutes faster, if there are enough of them and a row fits. */
static cubinet_status add_preparation(const GemmProblem *problem, const Launch *main, Plan *plan) {
  enum { FEWEST_PERMUTED_TOKENS = 12 };
  const cubinet_gemm_args *args = problem->args;
  const int threads = 32 * divide_up(args->k, 32LL * PERMUTE_THREAD_COLUMNS);
  const KernelRow *row = NULL;
  if (read_tag(args->w_packing).has_order && args->x_dtype != CUBINET_NVFP4 && args->k % 8 == 0 &&
      args->m >= FEWEST_PERMUTED_TOKENS)
    TRY(find_helper(main->row, "permute", plan->device, &row));
  if (row != NULL && threads <= row->threads) {
    add_launch(plan, row, main->params, args->m, 1, 1)->threads = (uint32_t)threads;
    return CUBINET_OK;
  }
  TRY(find_helper(main->row, "prepare", plan->device, &row));
  add_launch(plan, row, main->params, divide_up((int64_t)args->m * (problem->k / 8), row->threads),
             1, 1);
  return CUBINET_OK;
}

/* On an H200, so many bytes for each SM save up to 0.5 us, and more delay the first loads. A narrow
 * kernel soon asks for packed weights itself, and often for all of them. */
static int64_t prefetched_bytes(const GemmProblem *problem, const GemmLayout *layout,
                                bool starts_early) {
  if (starts_early)
    return 32 << 10;
  if (layout->warps == 0 || !is_packed(problem->args))
    return 16 << 10;
  const int at_once = layout->parts * layout->warps * properties_of(layout->row)->stages.max;
  return problem->k > at_once * K_BLOCK ? 8 << 10 : 0;
}

static int prefetched_lines(const GemmProblem *problem, const GemmLayout *layout,
                            bool starts_early) {
  enum { LINE_BYTES = 128 };
  const cubinet_gemm_args *args = problem->args;
  const int64_t bytes = problem->sm_count * prefetched_bytes(problem, layout, starts_early);
  const int64_t shortest_part = (int64_t)problem->k / k_block_of(args) / layout->parts *
                                k_block_of(args) * dtype_bits(args->w_dtype) / 8;
  return args->batch > 1
             ? 0
             : (int)(smaller(bytes / args->n / layout->parts, shortest_part) / LINE_BYTES);
}

static size_t prepared_bytes(const cubinet_gemm_args *args) {
  return 2 * (size_t)args->m * (size_t)depth_of(args);
}

/* The floats of one part of split-K. */
static size_t part_size(const cubinet_gemm_args *args) {
  return (size_t)args->m * (size_t)(args->n / y_width(args)) * 4 *
         (size_t)divide_up(y_width(args), 4);
}

static bool is_y_aligned(const cubinet_gemm_args *args) {
  const int64_t strides = y_bytes(args) * (args->y_stride | args->y_batch_stride) |
                          2 * (args->residual_stride | y_width(args));
  return ((uintptr_t)args->y | (uintptr_t)args->residual | (uintptr_t)strides) % TENSOR_ALIGNMENT ==
         0;
}

GemmProblem gemm_problem(const cubinet_gemm_args *args, int sm_count) {
  return (GemmProblem){
      .args = args,
      .n = y_width(args),
      .sides = args->n / y_width(args),
      .k = depth_of(args),
      .group_size = args->w_packing != 0 ? 1 << read_tag(args->w_packing).group_shift : K_BLOCK,
      .has_aligned_y = is_y_aligned(args),
      .sm_count = sm_count,
      .most_cluster = MOST_CLUSTER_BLOCKS};
}

cubinet_status plan_gemm(void *resolved, Plan *plan) {
  const cubinet_gemm_args *args = resolved;
  GemmProblem problem = gemm_problem(args, usable_sms(plan, args->sm_budget));
  Launch main = {0};
  GemmLayout layout;
  TRY(choose_kernel(&problem, plan->device, &main.row));
  TRY(lay_out(&problem, plan->scope, &layout, &main));

  GemmCall *call = store(plan, sizeof *call);
  main.params = store(plan, (size_t)main.row->params_bytes);
  *call = (GemmCall){backend_of(main.row),
                     main.row,
                     main.params,
                     .prepares = needs_preparing(args, main.row),
                     .combines = layout.parts > 1 && main.cluster == 0,
                     .nanoseconds = layout.nanoseconds};
  fill_gemm_params(&problem, &layout, call->params);
  call->params->prefetched = prefetched_lines(&problem, &layout, plan->starts_early);
  call->params->prepare.scale_layout = args->x_scale_layout;
  const KernelRow *helper = NULL;
  if (call->prepares) {
    fill_prepare_params(&problem, call->params);
    TRY(add_preparation(&problem, &main, plan));
    call->prepared_offset = reserve(plan, prepared_bytes(args));
  }
  plan->main_launch = plan->launch_count;
  plan->launches[plan->launch_count++] = main;
  if (call->combines) {
    TRY(find_helper(main.row, "combine_parts", plan->device, &helper));
    add_launch(plan, helper, main.params, args->m,
               divide_up(problem.n, 4 * (int64_t)helper->threads), 1);
    call->partials_offset = reserve(plan, sizeof(float) * part_size(args) * (size_t)layout.parts);
  }
  return CUBINET_OK;
}

/* No choice for up to m tokens needs more. */
size_t most_gemm_workspace(const void *resolved, const cubinet_device *device) {
  const cubinet_gemm_args *args = resolved;
  const size_t of_blocks = (size_t)device->sm_count * MOST_SPLIT_BLOCKS * MOST_PORTABLE_TILE;
  const int parts = args->k_parts > 0 ? args->k_parts : most_parts(args->k);
  size_t floats = parts > 1 ? part_size(args) * (size_t)parts : 0;
  if (args->k_parts == 0 && floats > of_blocks)
    floats = of_blocks;
  return sizeof(float) * floats + (needs_preparing(args, NULL) ? prepared_bytes(args) : 0);
}
