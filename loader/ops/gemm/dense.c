/* The options that only dense weights take: fused epilogues and batches. */
#include "ops/gemm/gemm.h"
#include "ops/shared/nonlinearity.h"

enum { MOST_BATCH = 65535 }; /* a grid's height */

cubinet_status refuse_dense_options(const cubinet_gemm_args *args) {
  const struct {
    const char *name;
    bool is_set;
  } options[] = {
      {"CUBINET_GEMM_FP32_OUT", args->flags & CUBINET_GEMM_FP32_OUT},
      {"CUBINET_GEMM_GATED", args->flags & (CUBINET_GEMM_GATED | CUBINET_GEMM_INTERLEAVED)},
      {"residual", args->residual != NULL || args->residual_stride != 0},
      {"an activation other than relu or gelu_tanh",
       args->activation > CUBINET_ACTIVATION_GELU_TANH},
      {"a limit of the activation", args->gate_limit != 0 || args->up_limit != 0},
      {"batch",
       (args->batch | args->x_batch_stride | args->w_batch_stride | args->y_batch_stride) != 0}};
  for (size_t i = 0; i < sizeof options / sizeof *options; ++i)
    if (options[i].is_set)
      return FAIL(CUBINET_UNSUPPORTED,
                  "%s is set; only 16-bit weights and int8 W8A8 take it, not %s", options[i].name,
                  cubinet_dtype_name(args->w_dtype));
  return CUBINET_OK;
}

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
    return FAIL(CUBINET_UNSUPPORTED, "batch is set; only 16-bit weights take it, not int8");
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

cubinet_status resolve_dense(cubinet_gemm_args *args) {
  const bool is_gated = (args->flags & CUBINET_GEMM_GATED) != 0;
  if (!is_gated)
    TRY(check_unset("CUBINET_GEMM_INTERLEAVED", args->flags & CUBINET_GEMM_INTERLEAVED,
                    "CUBINET_GEMM_GATED is not"));
  TRY(check_nonlinearity(NONLINEARITY_OF(args), is_gated));
  TRY(args->residual != NULL
          ? resolve_stride("residual_stride", &args->residual_stride, args->m, y_width(args), 1)
          : CHECK_UNSET(args, residual_stride, "residual is null"));
  return resolve_batch(args);
}

DenseParams dense_params(const cubinet_gemm_args *args) {
  return (DenseParams){.residual.stride = 2 * args->residual_stride,
                       .x_batch_stride = 2 * args->x_batch_stride,
                       .w_batch_stride = 2 * args->w_batch_stride,
                       .y_batch_stride = y_bytes(args) * args->y_batch_stride,
                       .function = with_limits(NONLINEARITY_OF(args)),
                       .gating = args->flags & CUBINET_GEMM_INTERLEAVED ? GATING_INTERLEAVED
                                 : args->flags & CUBINET_GEMM_GATED     ? GATING_HALVES
                                                                        : GATING_NONE,
                       .has_fp32_y = y_bytes(args) == 4,
                       .is_fused = is_fused(args)};
}
