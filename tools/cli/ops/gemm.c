/* The requests of a linear layer. */
#include "requests.h"

enum { USUAL_M = 16, USUAL_SIDE = 4096, USUAL_GROUP_SIZE = 128 };

static int dtype_of(const Options *options) {
  return value_or(options, FLAG_DTYPE,
                  options->values[FLAG_ACT_DTYPE] == CUBINET_FP16 ? CUBINET_FP16 : CUBINET_BF16);
}

/* The formats with blocks of their own take no group size, but people may spell it out. */
static int group_size_of(const Options *options, cubinet_dtype w_dtype) {
  const int own = w_dtype == CUBINET_NVFP4   ? 16
                  : w_dtype == CUBINET_MXFP4 ? 32
                  : w_dtype == CUBINET_E4M3  ? 128
                                             : 0;
  const int given =
      value_or(options, FLAG_GROUP_SIZE, w_dtype == CUBINET_INT4 ? USUAL_GROUP_SIZE : 0);
  return given == own ? 0 : given;
}

static cubinet_pack_args read_weights(Request *request) {
  const Options *options = request->options;
  forbid_flags(request, FLAG_KV_DTYPE, FLAG_CONTEXT);
  const int act_dtype = options->values[FLAG_ACT_DTYPE];
  if (act_dtype == ANY_DTYPE)
    misused("--act-dtype any is for list-kernels; a request has one type");
  const int w_dtype =
      value_or(options, FLAG_WEIGHT,
               act_dtype == CUBINET_E4M3 || act_dtype == CUBINET_NVFP4 ? act_dtype : CUBINET_INT4);
  const cubinet_pack_args weights = {.size = sizeof weights,
                                     .dtype = dtype_of(options),
                                     .w_dtype = w_dtype,
                                     .n = value_or(options, FLAG_N, USUAL_SIDE),
                                     .k = value_or(options, FLAG_K, USUAL_SIDE),
                                     .group_size = group_size_of(options, w_dtype)};
  add_text(request, "%s weights of %d x %d", cubinet_dtype_name(w_dtype), weights.n, weights.k);
  if (weights.group_size != 0)
    add_text(request, " in groups of %d", weights.group_size);
  return weights;
}

cubinet_status match_gemm(Request *request) {
  const Options *options = request->options;
  const cubinet_pack_args weights = read_weights(request);
  cubinet_gemm_args args = {.size = sizeof args,
                            .flags = has(options, FLAG_PORTABLE) ? CUBINET_GEMM_PORTABLE : 0U,
                            .dtype = weights.dtype,
                            .x_dtype = value_or(options, FLAG_ACT_DTYPE, weights.dtype),
                            .w_dtype = weights.w_dtype,
                            .m = value_or(options, FLAG_M, USUAL_M),
                            .n = weights.n,
                            .k = weights.k,
                            .kernel_name = options->texts[FLAG_KERNEL]};
  add_text(request, ", %d %s of %s, %s out", args.m, args.m == 1 ? "row" : "rows",
           cubinet_dtype_name(args.x_dtype), cubinet_dtype_name(args.dtype));
  if (args.w_dtype == CUBINET_E4M3 && weights.group_size != 0) {
    request->refusal = "no gemm kernel serves that group_size with e4m3 weights; accepted: 128, or "
                       "0 for a whole channel";
    return CUBINET_UNSUPPORTED;
  }
  size_t bytes = 0;
  const cubinet_status status = args.w_dtype == CUBINET_E4M3
                                    ? CUBINET_OK
                                    : cubinet_pack_query(&weights, &args.w_packing, &bytes);
  return status != CUBINET_OK ? status
                              : cubinet_gemm_match(&args, &request->device, &request->plan);
}

cubinet_status match_pack(Request *request) {
  forbid_flags(request, FLAG_ACT_DTYPE, FLAG_ACT_DTYPE);
  forbid_flags(request, FLAG_M, FLAG_M);
  cubinet_pack_args args = read_weights(request);
  args.kernel_name = request->options->texts[FLAG_KERNEL];
  add_text(request, ", for %s", cubinet_dtype_name(args.dtype));
  return cubinet_pack_match(&args, &request->device, &request->plan);
}

cubinet_status match_quantize(Request *request) {
  const Options *options = request->options;
  forbid_flags(request, FLAG_KV_DTYPE, FLAG_WEIGHT);
  forbid_flags(request, FLAG_GROUP_SIZE, FLAG_GROUP_SIZE);
  forbid_flags(request, FLAG_N, FLAG_N);
  cubinet_quantize_args args = {.size = sizeof args,
                                .dtype = value_or(options, FLAG_DTYPE, CUBINET_BF16),
                                .out_dtype = value_or(options, FLAG_ACT_DTYPE, CUBINET_E4M3),
                                .m = value_or(options, FLAG_M, USUAL_M),
                                .k = value_or(options, FLAG_K, USUAL_SIDE),
                                .kernel_name = options->texts[FLAG_KERNEL]};
  if (args.out_dtype == CUBINET_E4M3)
    args.scales = (cubinet_block_scales){.row_stride = 1, .k_stride = args.m};
  add_text(request, "%d x %d of %s to %s", args.m, args.k, cubinet_dtype_name(args.dtype),
           cubinet_dtype_name(args.out_dtype));
  return cubinet_quantize_match(&args, &request->device, &request->plan);
}
