/* The options of a GEMM beyond its bias: fused epilogues and batches. */
#include "ops/gemm/gemm.h"
#include "ops/shared/nonlinearity.h"

enum { MOST_BATCH = 65535 }; /* a grid's height */

/* One axis of y must run inside the other. */
static cubinet_status check_results_apart(const cubinet_gemm_args *args) {
  const int64_t width = y_width(args), row = args->y_stride, matrix = args->y_batch_stride;
  if (matrix >= (args->m - 1) * row + width ||
      (matrix >= width && row >= (args->batch - 1) * matrix + width))
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "y_batch_stride is %" PRId64 " and y_stride %" PRId64 ", so results overlap", matrix,
              row);
}

static cubinet_status resolve_batch(cubinet_gemm_args *args) {
  TRY(check_range("batch", args->batch, 0, MOST_BATCH));
  if (args->batch == 0)
    return check_unset("a batch stride",
                       (args->x_batch_stride | args->w_batch_stride | args->y_batch_stride) != 0,
                       "batch is 0");
  if (!has_16_bit_weights(args))
    return FAIL(CUBINET_UNSUPPORTED, "batch is set; only 16-bit weights take it, not %s",
                cubinet_dtype_name(args->w_dtype));
  TRY(check_stride("x_batch_stride", (Axis){args->x_batch_stride, args->batch, 0, 8}));
  TRY(check_stride("w_batch_stride", (Axis){args->w_batch_stride, args->batch, 0, 8}));
  TRY(check_stride("y_batch_stride", (Axis){args->y_batch_stride, args->batch, 0, 1}));
  if (args->batch == 1) {
    args->x_batch_stride = args->w_batch_stride = args->y_batch_stride = 0;
    return CUBINET_OK;
  }
  if (args->residual != NULL || args->k_parts > 1)
    return FAIL(CUBINET_UNSUPPORTED, "batch is %" PRId64 "; accepted with %s: 1", args->batch,
                args->residual != NULL ? "a residual" : "several k_parts, or a k that needs them");
  args->k_parts = 1;
  args->flags |= CUBINET_GEMM_PORTABLE;
  return check_results_apart(args);
}

/* The ups must start a panel of packed weights, and a block that has a scale of its own. */
static cubinet_status check_sides(const cubinet_gemm_args *args) {
  const bool has_scale_blocks = args->w_dtype == CUBINET_E4M3 && args->w_scales.row_stride != 0 &&
                                !(args->flags & CUBINET_GEMM_ROW_SCALES);
  const int multiple = is_packed(args) ? 2 * PANEL_CHANNELS : has_scale_blocks ? 2 * FP8_BLOCK : 2;
  if (args->flags & CUBINET_GEMM_INTERLEAVED && !is_dense(args))
    return FAIL(CUBINET_UNSUPPORTED,
                "CUBINET_GEMM_INTERLEAVED is set; %s weights need all their gates before their ups",
                cubinet_dtype_name(args->w_dtype));
  if (args->n % multiple != 0)
    return FAIL(CUBINET_UNSUPPORTED,
                "n is %d; accepted with CUBINET_GEMM_GATED and these %s weights: multiples of %d",
                args->n, cubinet_dtype_name(args->w_dtype), multiple);
  return CUBINET_OK;
}

cubinet_status resolve_fusion(cubinet_gemm_args *args) {
  const bool is_gated = (args->flags & CUBINET_GEMM_GATED) != 0;
  TRY(is_gated ? check_sides(args)
               : check_unset("CUBINET_GEMM_INTERLEAVED", args->flags & CUBINET_GEMM_INTERLEAVED,
                             "CUBINET_GEMM_GATED is not"));
  TRY(check_nonlinearity(NONLINEARITY_OF(args), is_gated));
  TRY(args->residual != NULL
          ? resolve_stride("residual_stride", &args->residual_stride, args->m, y_width(args), 1)
          : CHECK_UNSET(args, residual_stride, "residual is null"));
  return resolve_batch(args);
}

/* The first up is row `first` of the weights. */
static SideParams find_ups(const cubinet_gemm_args *args, const GemmParams *params, int64_t first) {
  const bool of_blocks = !is_packed(args) && !(args->flags & CUBINET_GEMM_ROW_SCALES);
  const int64_t panel_bytes =
      (int64_t)params->k_blocks * packed_params(args->w_packing, NULL).k_block_bytes;
  return (SideParams){.w = is_packed(args) ? first / PANEL_CHANNELS * panel_bytes
                                           : first * params->w.stride,
                      .scales = 4 * (of_blocks ? first / FP8_BLOCK * args->w_scales.row_stride
                                               : first * params->out.channel_scale_stride),
                      .bias = 2 * first,
                      .weight_sums = 4 * first};
}

void fill_fusion_params(const cubinet_gemm_args *args, GemmParams *params) {
  const int step = args->flags & CUBINET_GEMM_INTERLEAVED ? 2 : 1;
  if (args->flags & CUBINET_GEMM_GATED)
    params->to_ups = find_ups(args, params, step == 2 ? 1 : args->n / 2);
  params->w.stride *= step;
  params->out.channel_scale_stride *= step;
  params->out.channel_step = step;
  params->out.is_fused = params->is_gated || y_bytes(args) == 4 || args->residual != NULL ||
                         args->activation > CUBINET_ACTIVATION_GELU_TANH || params->is_batched;
  params->fusion = (FusionParams){.residual.stride = 2 * args->residual_stride,
                                  .function = with_limits(NONLINEARITY_OF(args)),
                                  .has_fp32_y = y_bytes(args) == 4};
  params->batch = (BatchStrides){2 * args->x_batch_stride, 2 * args->w_batch_stride,
                                 y_bytes(args) * args->y_batch_stride};
}
