/* The flags of a linear layer, and the three operators that they describe. */
#include "cli/operator.h"

static const Flag
    weight_flag = {"weight",
                   "FORMAT",
                   &weight_formats,
                   "GEMM: int8, int4, fp8-block, nvfp4, mxfp4, mxfp8, bf16 or fp16",
                   true,
                   "weight"},
    act_dtype_flag = {"act-dtype",
                      "TYPE",
                      &activation_dtypes,
                      "GEMM: of the activations, also e4m3, int8 or nvfp4; --dtype by default",
                      true,
                      "act_dtype"},
    group_size_flag = {"group-size", "N",
                       &counts,      "GEMM: weights for each scale; 0 for a whole channel",
                       true,         "group_size"},
    k_flag = {"k", "N", &positives, "GEMM: input channels", true, "k"};

#define WEIGHT_FLAGS &dtype_flag, &weight_flag, &group_size_flag, &n_flag, &k_flag, &portable_flag

enum { USUAL_GROUP_SIZE = 128 };

static int dtype_of(void) {
  return value_or(&dtype_flag, value_or(&act_dtype_flag, value_or(&weight_flag, 0)) == CUBINET_FP16
                                   ? CUBINET_FP16
                                   : CUBINET_BF16);
}

/* The formats with blocks of their own take no group size, but people may spell it out. */
static int group_size_of(cubinet_dtype w_dtype) {
  const int own = w_dtype == CUBINET_NVFP4                               ? 16
                  : w_dtype == CUBINET_MXFP4 || w_dtype == CUBINET_MXFP8 ? 32
                  : w_dtype == CUBINET_E4M3                              ? 128
                                                                         : 0;
  const int given = value_or(&group_size_flag, w_dtype == CUBINET_INT4 ? USUAL_GROUP_SIZE : 0);
  return given == own ? 0 : given;
}

static cubinet_pack_args read_weights(Request *request) {
  const int act_dtype = value_or(&act_dtype_flag, 0);
  if (act_dtype == ANY_DTYPE)
    misused("--act-dtype any is for list-kernels; a request has one type");
  const int w_dtype = value_or(&weight_flag, act_dtype != 0 && act_dtype != CUBINET_FP16 &&
                                                     act_dtype != CUBINET_BF16
                                                 ? act_dtype
                                                 : CUBINET_INT4);
  const cubinet_pack_args weights = {.size = sizeof weights,
                                     .dtype = dtype_of(),
                                     .w_dtype = w_dtype,
                                     .n = value_or(&n_flag, USUAL_SIDE),
                                     .k = value_or(&k_flag, USUAL_SIDE),
                                     .group_size = group_size_of(w_dtype)};
  add_text(request, "%s weights of %d x %d", cubinet_dtype_name(w_dtype), weights.n, weights.k);
  if (weights.group_size != 0)
    add_text(request, " in groups of %d", weights.group_size);
  return weights;
}

static cubinet_status match_gemm(Request *request) {
  const cubinet_pack_args weights = read_weights(request);
  cubinet_gemm_args args = {.size = sizeof args,
                            .flags = has(&portable_flag) ? CUBINET_GEMM_PORTABLE : 0U,
                            .dtype = weights.dtype,
                            .x_dtype = value_or(&act_dtype_flag, weights.dtype),
                            .w_dtype = weights.w_dtype,
                            .m = value_or(&m_flag, USUAL_M),
                            .n = weights.n,
                            .k = weights.k,
                            .kernel_name = text_of(&kernel_flag)};
  add_text(request, ", %d %s of %s, %s out", args.m, args.m == 1 ? "row" : "rows",
           cubinet_dtype_name(args.x_dtype), cubinet_dtype_name(args.dtype));
  if (args.w_dtype == CUBINET_E4M3 && weights.group_size != 0) {
    request->refusal = "no gemm kernel serves that group_size with e4m3 weights; accepted: 128, or "
                       "0 for a whole channel";
    return CUBINET_UNSUPPORTED;
  }
  const bool is_dense = args.w_dtype == CUBINET_FP16 || args.w_dtype == CUBINET_BF16;
  if (is_dense && weights.group_size != 0) {
    request->refusal = "group_size is set, but 16-bit weights have no scales";
    return CUBINET_INVALID_ARGUMENT;
  }
  const bool is_w8a8 = args.w_dtype == CUBINET_INT8 && args.x_dtype == CUBINET_INT8;
  if (is_w8a8 && weights.group_size != 0) {
    request->refusal = "no gemm kernel serves that group_size with int8 activations; accepted: 0, "
                       "for a whole channel";
    return CUBINET_UNSUPPORTED;
  }
  size_t bytes = 0;
  const cubinet_status status = args.w_dtype == CUBINET_E4M3 || is_dense || is_w8a8
                                    ? CUBINET_OK
                                    : cubinet_pack_query(&weights, &args.w_packing, &bytes);
  return status != CUBINET_OK ? status
                              : cubinet_gemm_match(&args, &request->device, &request->plan);
}

static cubinet_status match_pack(Request *request) {
  cubinet_pack_args args = read_weights(request);
  args.kernel_name = text_of(&kernel_flag);
  add_text(request, ", for %s", cubinet_dtype_name(args.dtype));
  return cubinet_pack_match(&args, &request->device, &request->plan);
}

static cubinet_status match_quantize(Request *request) {
  cubinet_quantize_args args = {.size = sizeof args,
                                .dtype = value_or(&dtype_flag, CUBINET_BF16),
                                .out_dtype = value_or(&act_dtype_flag, CUBINET_E4M3),
                                .m = value_or(&m_flag, USUAL_M),
                                .k = value_or(&k_flag, USUAL_SIDE),
                                .kernel_name = text_of(&kernel_flag)};
  if (args.out_dtype != CUBINET_NVFP4)
    args.scales = (cubinet_block_scales){.row_stride = 1,
                                         .k_stride = args.out_dtype == CUBINET_E4M3 ? args.m : 0};
  add_text(request, "%d x %d of %s to %s", args.m, args.k, cubinet_dtype_name(args.dtype),
           cubinet_dtype_name(args.out_dtype));
  return cubinet_quantize_match(&args, &request->device, &request->plan);
}

/* The table has what a kernel meets: NVFP4 activations reach it in 16 bits, and groups of more than
 * 128 columns as several of 128. */
static bool passes(const cubinet_kernel *kernel, const Flag *flag) {
  if (flag == &group_size_flag && has(flag))
    return serves(kernel, flag, value_or(flag, 0) % 128);
  if (flag != &act_dtype_flag || find_property(kernel, flag->property) == NULL)
    return passes_filter(kernel, flag);
  const int dtype = value_or(flag, value_or(&dtype_flag, ANY_DTYPE));
  return serves(kernel, dtype == CUBINET_NVFP4 ? &weight_flag : flag, dtype);
}

const Matcher gemm_matcher = {FLAGS(WEIGHT_FLAGS, &act_dtype_flag, &m_flag), match_gemm, passes};
const Matcher pack_matcher = {FLAGS(WEIGHT_FLAGS), match_pack, passes};
const Matcher quantize_matcher = {
    FLAGS(&dtype_flag, &act_dtype_flag, &m_flag, &k_flag, &portable_flag), match_quantize};
