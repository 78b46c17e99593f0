#include "ops/gemm/params.h"

#include "driver.h"
#include "ops/shared/matrix.h"
#include "ops/shared/packing.h"

/* The tokens of a band of tiles. A wave of blocks then covers about as many channels as tokens. */
enum { BAND_TOKENS = 2048 };

static TileParams tile_params(const GemmChoice *choice, int tile_tokens) {
  const int most = BAND_TOKENS / tile_tokens,
            height = choice->token_tiles < most ? choice->token_tiles : most;
  const int full_bands = height < most ? 1 : choice->token_tiles / height;
  return (TileParams){.count = choice->token_tiles * choice->channel_tiles,
                      .full_bands = full_bands,
                      .band = divisor(height * choice->channel_tiles),
                      .height = divisor(height),
                      .last_height = divisor(choice->token_tiles - full_bands * height)};
}

/* The copy engine takes longer to fill a row with zeros than to load one. */
static int box_tokens(int m, int of_tile) {
  return m < of_tile ? m : BOX_ROWS_OF(of_tile);
}

/* Weights that only one tile uses, or two at the same time, should not push x out of L2. Where y is
 * large beside them, that costs up to 3%. */
static bool streams_weights(const GemmShape *shape, const GemmChoice *choice) {
  return choice->token_tiles <= 2 && 32 * shape->m < shape->k;
}

static BlockScaleParams scale_params(const cubinet_block_scales *scales) {
  return (BlockScaleParams){scales->data, (unsigned)scales->row_stride, (unsigned)scales->k_stride};
}

static bool lie_in_chunks(const cubinet_block_scales *scales, int m) {
  return scales->row_stride == 1 &&
         ((uintptr_t)scales->data | (uintptr_t)(4 * (scales->k_stride | m))) % TENSOR_ALIGNMENT ==
             0;
}

static void describe_weights(const cubinet_gemm_args *args, GemmParams *params) {
  if (args->w_dtype != CUBINET_E4M3) {
    const Packing packing = read_tag(args->w_packing);
    params->packed = packed_params(&packing, args->w);
    params->out.channel_scales = (const float *)(params->packed.header + PACKED_HEADER_BYTES);
    params->out.channel_scale_stride = 1;
    return;
  }
  params->w = (MatrixParams){args->w, args->w_stride};
  if (args->flags & CUBINET_GEMM_ROW_SCALES) {
    params->out.channel_scales = args->w_scales.data;
    params->out.channel_scale_stride = args->w_scales.row_stride;
  } else {
    params->w_scales = scale_params(&args->w_scales);
  }
}

/* Its boxes are 128 bytes wide. L2 fetches a unit's width; more cost short e4m3 calls up to 5%. */
static cubinet_status map_matrix(TensorMap *map, MatrixParams matrix, int rows, int columns,
                                 int element_bytes, int box_rows) {
  const uint64_t extents[] = {(uint64_t)columns, (uint64_t)rows},
                 strides[] = {(uint64_t)matrix.stride};
  const uint32_t box[] = {element_bytes == 1 ? 128 : 64, (uint32_t)box_rows}, steps[] = {1, 1};
  return DRIVER_CALL(cuTensorMapEncodeTiled, (DriverTensorMap *)map,
                     element_bytes == 1 ? DRIVER_TENSOR_MAP_DATA_TYPE_UINT8
                                        : DRIVER_TENSOR_MAP_DATA_TYPE_UINT16,
                     2, (void *)matrix.data, extents, strides, box, steps,
                     DRIVER_TENSOR_MAP_INTERLEAVE_NONE, DRIVER_TENSOR_MAP_SWIZZLE_128B,
                     element_bytes == 1 ? DRIVER_TENSOR_MAP_L2_PROMOTION_L2_128B
                                        : DRIVER_TENSOR_MAP_L2_PROMOTION_L2_256B,
                     DRIVER_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

static cubinet_status map_matrices(const cubinet_gemm_args *args, const KernelRow *row,
                                   HopperGemmParams *params) {
  const GemmParams *gemm = &params->gemm;
  const int tokens = row->properties[GEMM_TILE_M].max, channels = row->properties[GEMM_TILE_N].max;
  const bool is_e4m3 = args->w_dtype == CUBINET_E4M3;
  TRY(map_matrix(&params->x, gemm->x, args->m, args->k, is_e4m3 ? 1 : 2, gemm->box_tokens));
  if (is_e4m3)
    TRY(map_matrix(&params->w, gemm->w, args->n, args->k, 1, BOX_ROWS_OF(channels)));
  if (!STORES_IN_BOXES(is_e4m3, tokens, channels) || gemm->parts.value > 1 || !gemm->out.is_aligned)
    return CUBINET_OK;
  return map_matrix(&params->y, (MatrixParams){gemm->out.y, gemm->out.stride}, args->m, args->n, 2,
                    BOX_ROWS);
}

cubinet_status fill_gemm_params(const cubinet_gemm_args *args, const GemmShape *shape,
                                const GemmChoice *choice, HopperGemmParams *params) {
  const KernelRow *row = choice->row;
  GemmParams *gemm = &params->gemm;
  *gemm = (GemmParams){.m = args->m,
                       .n = args->n,
                       .k = args->k,
                       .units = divide_up(args->k, UNIT_DEPTH),
                       .parts = divisor(choice->parts),
                       .warps = choice->warps,
                       .paired = choice->paired,
                       .x = {args->x, args->x_stride * dtype_bits(args->x_dtype) / 8},
                       .input_scales = args->input_scales,
                       .out = {.y = args->y,
                               .stride = 2 * args->y_stride,
                               .bias = args->bias,
                               .global_scale = args->x_global_scale,
                               .global_divides = (args->flags & CUBINET_GEMM_GLOBAL_DIVIDES) != 0,
                               .alpha = args->alpha,
                               .activation = args->activation,
                               .dtype = args->dtype,
                               .is_aligned = shape->has_aligned_y,
                               .partial_stride = 4 * divide_up(args->n, 4)},
                       .tiles = tile_params(choice, row->properties[GEMM_TILE_M].max),
                       .box_tokens = box_tokens(args->m, row->properties[GEMM_TILE_M].max),
                       .gathers_scales = !lie_in_chunks(&args->x_scales, args->m),
                       .stages = choice->stages,
                       .streams_weights = streams_weights(shape, choice),
                       .x_scales = scale_params(&args->x_scales)};
  describe_weights(args, gemm);
  if (choice->prepare != NULL) {
    gemm->prepare = (PrepareParams){gemm->x, args->input_scales, args->x_nvfp4_scales,
                                    args->x_scale_layout, divisor(args->k / 8)};
    gemm->input_scales = NULL;
    gemm->x = (MatrixParams){args->workspace, 2 * (int64_t)args->k};
  }
  if (choice->combine != NULL)
    gemm->out.partials = (float *)((char *)args->workspace + prepared_bytes(shape, choice));
  return gemm_method(row) == METHOD_HOPPER ? map_matrices(args, row, params) : CUBINET_OK;
}
