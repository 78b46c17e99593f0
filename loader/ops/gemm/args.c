/* Checks a GEMM, and makes its defaults explicit. */
#include <math.h>

#include "ops/gemm/gemm.h"

static cubinet_status resolve_types(cubinet_gemm_args *args) {
  TRY(check_16_bits(args->dtype));
  if (!has_16_bit_weights(args) && !needs_packing(args->w_dtype) && args->w_dtype != CUBINET_E4M3)
    return FAIL(
        CUBINET_UNSUPPORTED,
        "w_dtype is %d (%s); accepted: int4, int8, e4m3, nvfp4, mxfp4, mxfp8, or dtype (%s)",
        args->w_dtype, cubinet_dtype_name(args->w_dtype), cubinet_dtype_name(args->dtype));
  args->x_dtype = args->x_dtype != 0 ? args->x_dtype : args->dtype;
  const bool may_match = args->w_dtype == CUBINET_E4M3 || args->w_dtype == CUBINET_INT8 ||
                         args->w_dtype == CUBINET_NVFP4;
  if (args->x_dtype == args->dtype || (may_match && args->x_dtype == args->w_dtype))
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED,
              "x_dtype is %d (%s); accepted with %s weights and dtype %s: %s%s%s", args->x_dtype,
              cubinet_dtype_name(args->x_dtype), cubinet_dtype_name(args->w_dtype),
              cubinet_dtype_name(args->dtype), cubinet_dtype_name(args->dtype),
              may_match ? ", " : "", may_match ? cubinet_dtype_name(args->w_dtype) : "");
}

/* The integer sums span all of k, so each row of either side has one scale. */
static cubinet_status check_int8_operands(const cubinet_gemm_args *args) {
  if (args->x_dtype != CUBINET_INT8)
    return check_unset("x_zero_points or w_sums",
                       args->x_zero_points != NULL || args->w_sums != NULL, "x_dtype is not int8");
  static const char reason[] = "int8 operands have one scale for each row";
  TRY(CHECK_UNSET(args, x_scales.k_stride, reason));
  TRY(CHECK_UNSET(args, w_scales.k_stride, reason));
  if (!(args->flags & CUBINET_GEMM_ROW_SCALES))
    TRY(CHECK_UNSET(args, w_scales.row_stride, "CUBINET_GEMM_ROW_SCALES is not"));
  return CUBINET_OK;
}

static cubinet_status resolve_activations(cubinet_gemm_args *args) {
  static const char reason[] = "x_dtype is not nvfp4";
  TRY(check_int8_operands(args));
  if (has_8_bit_x(args))
    TRY(CHECK_SCALE_STRIDES(args, x_scales));
  else
    TRY(check_unset("x_scales", has_scales(&args->x_scales), "x_dtype is not e4m3 or int8"));
  if (args->x_dtype != CUBINET_NVFP4) {
    TRY(CHECK_UNSET(args, x_nvfp4_scales, reason));
    TRY(CHECK_UNSET(args, x_global_scale, reason));
    TRY(CHECK_UNSET(args, x_scale_layout, reason));
    TRY(check_unset("CUBINET_GEMM_GLOBAL_DIVIDES", args->flags & CUBINET_GEMM_GLOBAL_DIVIDES,
                    reason));
  }
  TRY(check_range("x_scale_layout", args->x_scale_layout, 0, CUBINET_SCALE_LAYOUT_128X4));
  return resolve_stride("x_stride", &args->x_stride, args->m, args->k, args->k % 8 == 0 ? 8 : 1);
}

static cubinet_status resolve_plain_weights(cubinet_gemm_args *args) {
  TRY(CHECK_UNSET(args, w_packing, "e4m3, 16-bit and W8A8 weights are not packed"));
  if (args->input_scales != NULL)
    return FAIL(CUBINET_UNSUPPORTED, "input_scales is set; only packed weights take it, not %s",
                cubinet_dtype_name(args->w_dtype));
  if (has_16_bit_weights(args))
    TRY(check_unset("w_scales or CUBINET_GEMM_ROW_SCALES",
                    has_scales(&args->w_scales) || args->flags & CUBINET_GEMM_ROW_SCALES,
                    "16-bit weights have none"));
  TRY(CHECK_SCALE_STRIDES(args, w_scales));
  if (args->flags & CUBINET_GEMM_ROW_SCALES && args->w_scales.k_stride != 0 && args->k > FP8_BLOCK)
    return FAIL(CUBINET_UNSUPPORTED,
                "w_scales.k_stride is %" PRId64 "; accepted with CUBINET_GEMM_ROW_SCALES: 0",
                args->w_scales.k_stride);
  return resolve_stride("w_stride", &args->w_stride, args->n, args->k, 8);
}

/* The fields that cubinet_pack_query can give together. */
static bool is_sound(const Packing *packing) {
  if (!packing->has_order && packing->depth != least_depth(packing->k))
    return false;
  if (!is_block_scaled(packing->w_dtype))
    return 1 << packing->group_shift >= LEAST_GROUP && packing->zeros <= ZEROS_ADDENDS;
  return 1 << packing->group_shift == scaled_block(packing->w_dtype) && packing->has_scales &&
         packing->zeros == ZEROS_NONE && packing->depth == least_depth(packing->k);
}

static cubinet_status check_packed_weights(const cubinet_gemm_args *args) {
  static const char reason[] = "packed weights have their own";
  TRY(CHECK_UNSET(args, w_stride, reason));
  TRY(check_unset("w_scales or CUBINET_GEMM_ROW_SCALES",
                  has_scales(&args->w_scales) || args->flags & CUBINET_GEMM_ROW_SCALES, reason));
  const Packing packing = read_tag(args->w_packing);
  if (args->w_packing == 0 || (packing.version == PACKING_VERSION &&
                               packing.w_dtype == args->w_dtype && packing.dtype == args->dtype &&
                               packing.n == args->n && packing.k == args->k && is_sound(&packing)))
    return CUBINET_OK;
  const Packing wanted = {PACKING_VERSION, args->dtype, args->w_dtype, args->n, args->k};
  return FAIL(CUBINET_INVALID_ARGUMENT, "w_packing stands for %s; this call needs a packing of %s",
              describe_packing(&packing).text, describe_packing(&wanted).text);
}

/* Longer sums of e4m3 weights go to kernels that round them every K block. */
static cubinet_status bound_sums(cubinet_gemm_args *args) {
  const int longest = args->dtype == CUBINET_FP16 ? LONGEST_FP16_SUM : LONGEST_BF16_SUM;
  const int fewest = divide_up(depth_of(args), longest);
  if (args->w_dtype == CUBINET_E4M3 || args->x_dtype == CUBINET_INT8 || fewest == 1)
    return CUBINET_OK;
  if (args->k_parts == 0)
    args->k_parts = MOST_CLUSTER_BLOCKS;
  if (args->k_parts >= fewest)
    return CUBINET_OK;
  return FAIL(CUBINET_UNSUPPORTED,
              "k is %d, which is too long for accurate sums in %d k_parts; accepted with %s "
              "weights and dtype %s: up to %d for each part",
              args->k, args->k_parts, cubinet_dtype_name(args->w_dtype),
              cubinet_dtype_name(args->dtype), longest);
}

cubinet_status resolve_gemm(void *given, bool *is_empty) {
  cubinet_gemm_args *args = given;
  *is_empty = args->m == 0;
  TRY(check_flags(args->flags, CUBINET_GEMM_PORTABLE | CUBINET_GEMM_ROW_SCALES |
                                   CUBINET_GEMM_GLOBAL_DIVIDES | CUBINET_GEMM_FP32_OUT |
                                   CUBINET_GEMM_GATED | CUBINET_GEMM_INTERLEAVED));
  TRY(resolve_types(args));
  TRY(check_range("m", args->m, 0, GEMM_MOST_M));
  TRY(check_range("n", args->n, 1, GEMM_MOST_N));
  TRY(is_packed(args) && args->x_dtype == args->dtype ? check_range("k", args->k, 1, GEMM_MOST_K)
                                                      : check_width("k", args->k, args->x_dtype));
  TRY(check_range("m times n", (int64_t)args->m * args->n, 0, INT64_C(1) << 38));
  TRY(check_range("activation", args->activation, 0, CUBINET_ACTIVATION_SITU));
  TRY(check_range("k_parts", args->k_parts, 0, most_parts(args->k)));
  TRY(check_range("sm_budget", args->sm_budget, 0, INT32_MAX));
  TRY(check_range("unused", args->unused, 0, 0));
  if (!isfinite(args->alpha))
    return FAIL(CUBINET_INVALID_ARGUMENT, "alpha is %g; it must be finite", (double)args->alpha);
  args->alpha = args->alpha != 0 ? args->alpha : 1;
  TRY(resolve_activations(args));
  TRY(is_packed(args) ? check_packed_weights(args) : resolve_plain_weights(args));
  TRY(check_range("m times k", (int64_t)args->m * depth_of(args), 0, INT64_C(1) << 33));
  TRY(bound_sums(args));
  if (args->flags & CUBINET_GEMM_GATED && args->n % 2 != 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "n is %d; with CUBINET_GEMM_GATED it must be even",
                args->n);
  TRY(resolve_stride("y_stride", &args->y_stride, args->m, y_width(args), 1));
  return resolve_fusion(args);
}

cubinet_status check_gemm_memory(const void *resolved) {
  const cubinet_gemm_args *args = resolved;
  if (has_8_bit_x(args))
    TRY(check_required("x_scales.data", args->x_scales.data, 1));
  TRY(args->x_zero_points != NULL ? check_required("w_sums", args->w_sums, 1)
                                  : CHECK_UNSET(args, w_sums, "x_zero_points is null"));
  if (args->x_dtype == CUBINET_NVFP4)
    TRY(check_required("x_nvfp4_scales", args->x_nvfp4_scales, 1));
  if (!is_packed(args) && !has_16_bit_weights(args))
    TRY(check_required("w_scales.data", args->w_scales.data, 1));
  if (is_packed(args) && args->w_packing == 0)
    return FAIL(CUBINET_INVALID_ARGUMENT, "w_packing is 0; cubinet_pack_query gives it");
  return check_aligned("y", args->y, (uintptr_t)y_bytes(args));
}

cubinet_status check_packed_header(const cubinet_gemm_args *args, void *stream) {
  uint64_t tag = 0;
  TRY(DRIVER_CALL(cuStreamSynchronize, stream));
  if (args->w_packing != 0)
    TRY(DRIVER_CALL(cuMemcpyDtoH_v2, &tag, (uintptr_t)args->w, sizeof tag));
  if (tag == args->w_packing)
    return CUBINET_OK;
  const Packing found = read_tag(tag);
  return FAIL(CUBINET_INVALID_ARGUMENT,
              "w_packing is 0x%" PRIx64 ", but w starts with 0x%" PRIx64 ", which stands for %s",
              args->w_packing, tag, describe_packing(&found).text);
}
