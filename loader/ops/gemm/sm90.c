/* The Hopper GEMM kernels, which load with TMA and multiply with wgmma. */
#include "ops/gemm/model.h"

static bool multiplies_fp8(const KernelRow *row) {
  return properties_of(row)->act_dtype.max == CUBINET_E4M3;
}

static int x_bytes(const KernelRow *row) {
  return dtype_bits(properties_of(row)->act_dtype.max) / 8;
}

/* Otherwise they pass through registers, to be upcast. */
static bool multiplies_weights_in_place(const KernelRow *row) {
  return properties_of(row)->weight.max == properties_of(row)->act_dtype.max;
}

/* A pipeline should hide memory's latency and no more: further loads only delay the first, and
 * leave more to multiply after the last. On an H100, that is 50 KB of different e4m3 weights for
 * each SM. Packed weights take longer to dequantise than to load. */
static int pipeline_stages(const GemmProblem *problem, const GemmLayout *layout) {
  const GemmProperties *kernel = properties_of(layout->row);
  if (problem->is_grouped)
    return kernel->stages.max;
  const int third = divide_up(problem->k, k_block_of(problem->args)) / layout->parts / 3;
  const int64_t stage_bytes =
      (int64_t)layout->channel_tiles * layout->parts * kernel->tile_n.max * K_BLOCK;
  const int hiding = (int)((int64_t)problem->sm_count * 50 * 1024 / stage_bytes);
  const int wanted = multiplies_weights_in_place(layout->row)
                         ? clamped(hiding < third ? hiding : third, 8, layout->parts > 1 ? 10 : 16)
                         : clamped(third, FEWEST_STAGES, 8);
  return (int)smaller(wanted, kernel->stages.max);
}

/* A cluster stays within a GPC of 16 or 18 SMs, and one of those is usually short. */
static int blocks_at_once(const GemmProblem *problem, const GemmLayout *layout) {
  const int per_sm = layout->row->blocks_per_sm;
  return layout->parts <= 2
             ? per_sm * problem->sm_count
             : 16 * per_sm / layout->parts * problem->sm_count * 10 / 176 * layout->parts;
}

static const KernelCosts *costs_of(const cubinet_gemm_args *args) {
  if (is_dense(args))
    return has_16_bit_weights(args) ? &gemm_costs.wgmma_dense : &gemm_costs.wgmma_int8;
  return has_8_bit_x(args) ? &gemm_costs.wgmma_fp8 : &gemm_costs.wgmma_packed;
}

/* An expert's last tile may be narrow, unless the tokens are the MMAs' rows. */
static int mean_width(const GemmProblem *problem, const GemmLayout *layout) {
  const int most = layout->width, before = (layout->token_tiles - 1) * most;
  const bool ends_narrow = problem->is_grouped && !multiplies_fp8(layout->row) &&
                           !is_packed(problem->args) &&
                           problem->args->m - before <= NARROW_WIDTH(most);
  return ends_narrow ? (before + NARROW_WIDTH(most)) / layout->token_tiles : most;
}

/* With split-K the kernel is not persistent, so each wave starts afresh. */
static void time_layout(const GemmProblem *problem, GemmLayout *layout) {
  const KernelCosts *costs = costs_of(problem->args);
  layout->width = mean_width(problem, layout);
  const int steps = K_BLOCK / k_block_of(problem->args);
  layout->stages = pipeline_stages(problem, layout);
  const Pace pace = {.costs = costs,
                     .resident_blocks = blocks_at_once(problem, layout),
                     .fills_sm = layout->row->blocks_per_sm == 1,
                     .least_step = (float)steps * gemm_costs.refill / (float)layout->stages};
  const Estimate whole = estimate_time(problem, layout, &pace);
  layout->nanoseconds =
      layout->parts == 1
          ? whole.nanoseconds
          : whole.nanoseconds + costs->split + gemm_costs.part_in_cluster * whole.results +
                (whole.waves - 1) * (costs->start + costs->split - gemm_costs.launch);
  if (!pace.fills_sm && layout->token_tiles > 1)
    layout->nanoseconds *= gemm_costs.rereading;
}

/* The kernel is persistent if each block has all of K. Pairing
 * blocks saves power, not cycles: an H100 under sustained load is 3 to 9% faster for it. But 8-bit
 * tiles of 128 tokens are too quick to wait for each other. */
static int count_blocks(const GemmProblem *problem, GemmLayout *layout) {
  const int tiles = layout->token_tiles * layout->channel_tiles;
  if (layout->parts > 1)
    return tiles;
  const int resident = blocks_at_once(problem, layout), pairs = divide_up(layout->channel_tiles, 2);
  layout->paired =
      problem->most_cluster > 1 && !problem->is_grouped &&
      properties_of(layout->row)->tile_m.max >= LEAST_PAIRED_TILE + has_8_bit_x(problem->args) &&
      layout->token_tiles > 2 && resident > 1 &&
      divide_up((int64_t)layout->token_tiles * pairs, resident / 2) <= divide_up(tiles, resident);
  if (layout->paired)
    layout->channel_tiles = pairs;
  return (int)smaller((int64_t)layout->token_tiles * layout->channel_tiles,
                      resident >> layout->paired);
}

/* On an H200, 64 crowded blocks take a third longer over their weights. From so many bytes on, that
 * outweighs an early start. */
enum { CROWDED_BYTES = 16 << 20 };

static void shape_launch(const GemmProblem *problem, GemmLayout *layout, Launch *launch) {
  const uint32_t blocks = (uint32_t)count_blocks(problem, layout);
  const uint32_t cluster = layout->paired ? 2 : (uint32_t)layout->parts;
  *launch = (Launch){
      layout->row, .grid = {blocks, cluster, 1}, .threads = (uint32_t)layout->row->threads,
      .cluster = cluster > 1 ? cluster : 0,
      .starts_late = 3 * (int)(blocks * cluster) <= 2 * problem->sm_count &&
                     (int64_t)problem->n * problem->k * dtype_bits(problem->args->w_dtype) / 8 >=
                         CROWDED_BYTES};
}

typedef struct MappedMatrix {
  MatrixParams matrix;
  int rows, columns, element_bytes;
  int layers; /* 0 for a plain matrix */
  int64_t layer_bytes;
} MappedMatrix;

/* Its boxes are 128 bytes wide. L2 fetches a K block's width; more cost short e4m3 calls up to 5%.
 */
static cubinet_status map_matrix(TensorMap *map, const MappedMatrix *of, int box_rows) {
  const bool has_bytes = of->element_bytes == 1;
  const uint64_t extents[] = {(uint64_t)of->columns, (uint64_t)of->rows, (uint64_t)of->layers},
                 strides[] = {(uint64_t)of->matrix.stride,
                              (uint64_t)(of->layers > 1 ? of->layer_bytes : of->matrix.stride)};
  const uint32_t box[] = {has_bytes ? 128 : 64, (uint32_t)box_rows, 1}, steps[] = {1, 1, 1};
  return DRIVER_CALL(
      cuTensorMapEncodeTiled, (DriverTensorMap *)map,
      has_bytes ? DRIVER_TENSOR_MAP_DATA_TYPE_UINT8 : DRIVER_TENSOR_MAP_DATA_TYPE_UINT16,
      of->layers > 0 ? 3 : 2, (void *)of->matrix.data, extents, strides, box, steps,
      DRIVER_TENSOR_MAP_INTERLEAVE_NONE, DRIVER_TENSOR_MAP_SWIZZLE_128B,
      has_bytes ? DRIVER_TENSOR_MAP_L2_PROMOTION_L2_128B : DRIVER_TENSOR_MAP_L2_PROMOTION_L2_256B,
      DRIVER_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static cubinet_status map_weights(const KernelRow *row, Sm90GemmParams *params) {
  const GemmParams *gemm = &params->gemm;
  const int channels = properties_of(row)->tile_n.max;
  const int box_rows = HAS_TWO_BOXES(channels, gemm->is_gated) ? channels / 2 : channels;
  MappedMatrix w = {gemm->w,
                    gemm->n,
                    gemm->k,
                    dtype_bits(properties_of(row)->weight.max) / 8,
                    params->group.experts,
                    params->group.strides.w};
  TRY(map_matrix(&params->w, &w, box_rows));
  /* NOLINTNEXTLINE(performance-no-int-to-ptr): the ups may be another allocation. */
  w.matrix.data = (const char *)((uintptr_t)w.matrix.data + (uintptr_t)gemm->to_ups.w);
  return gemm->is_gated ? map_matrix(&params->ups, &w, box_rows) : CUBINET_OK;
}

static cubinet_status map_matrices(const KernelRow *row, GemmParams *gemm) {
  Sm90GemmParams *params = (Sm90GemmParams *)gemm;
  const int tokens = properties_of(row)->tile_m.max, channels = properties_of(row)->tile_n.max;
  if (gemm->w.data != NULL)
    TRY(map_weights(row, params));
  if (params->group.experts > 0)
    return CUBINET_OK;
  TRY(map_matrix(&params->x, &(MappedMatrix){gemm->x, gemm->m, gemm->k, x_bytes(row)},
                 gemm->box_tokens));
  if (!STORES_IN_BOXES(multiplies_fp8(row), tokens, channels) || gemm->parts.value > 1 ||
      !gemm->out.is_aligned || gemm->out.is_fused)
    return CUBINET_OK;
  return map_matrix(
      &params->y, &(MappedMatrix){{gemm->out.y, gemm->out.stride}, gemm->m, gemm->n, 2}, BOX_ROWS);
}

const GemmBackend gemm_sm90 = {
    .sm = 90, .time = time_layout, .shape_launch = shape_launch, .bind = map_matrices};
