/* The flags of a linear layer, and the operators that they describe, alone or as experts. */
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
    k_flag = {"k", "N", &positives, "GEMM: input channels", true, "k"},
    experts_flag = {"experts", "N", &positives, "MoE: the experts of a layer", true, "experts"},
    top_k_flag = {"top-k", "N", &positives, "MoE: those that a token chooses", true, "top_k"},
    hidden_flag = {"hidden", "N", &positives, "MoE: the model's width"},
    intermediate_flag = {"intermediate", "N", &positives, "MoE: an expert's width"};

#define WEIGHT_FLAGS &dtype_flag, &weight_flag, &group_size_flag, &n_flag, &k_flag, &portable_flag

enum { USUAL_GROUP_SIZE = 128 };
enum { USUAL_EXPERTS = 128, USUAL_TOP_K = 8, USUAL_HIDDEN = 2048, USUAL_INTERMEDIATE = 768 };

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

static cubinet_pack_args read_weights(Request *request, int n, int k) {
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
                                     .n = value_or(&n_flag, n),
                                     .k = value_or(&k_flag, k),
                                     .group_size = group_size_of(w_dtype)};
  add_text(request, "%s weights of %d x %d", cubinet_dtype_name(w_dtype), weights.n, weights.k);
  if (weights.group_size != 0)
    add_text(request, " in groups of %d", weights.group_size);
  return weights;
}

/* Leaves both 0 for weights that are not packed. */
static cubinet_status find_packing(Request *request, const cubinet_pack_args *weights,
                                   uint64_t *packing, size_t *bytes) {
  const cubinet_dtype dtype = weights->w_dtype;
  const bool is_w8a8 = dtype == CUBINET_INT8 && value_or(&act_dtype_flag, 0) == CUBINET_INT8;
  const bool has_16_bits = dtype == CUBINET_FP16 || dtype == CUBINET_BF16;
  if (dtype != CUBINET_E4M3 && !is_w8a8 && !has_16_bits)
    return cubinet_pack_query(weights, packing, bytes);
  if (weights->group_size == 0)
    return CUBINET_OK;
  request->refusal = has_16_bits ? "group_size is set, but 16-bit weights have no scales"
                     : is_w8a8   ? "no gemm kernel serves that group_size with int8 activations; "
                                   "accepted: 0, for a whole channel"
                                 : "no gemm kernel serves that group_size with e4m3 weights; "
                                   "accepted: 128, or 0 for a whole channel";
  return has_16_bits ? CUBINET_INVALID_ARGUMENT : CUBINET_UNSUPPORTED;
}

static cubinet_status match_gemm(Request *request) {
  const cubinet_pack_args weights = read_weights(request, USUAL_SIDE, USUAL_SIDE);
  cubinet_gemm_args args = {.size = sizeof args,
                            .flags = bit_of(&portable_flag, CUBINET_GEMM_PORTABLE),
                            .dtype = weights.dtype,
                            .x_dtype = value_or(&act_dtype_flag, weights.dtype),
                            .w_dtype = weights.w_dtype,
                            .m = value_or(&m_flag, USUAL_M),
                            .n = weights.n,
                            .k = weights.k,
                            .kernel_name = text_of(&kernel_flag)};
  add_text(request, ", %d %s of %s, %s out", args.m, args.m == 1 ? "row" : "rows",
           cubinet_dtype_name(args.x_dtype), cubinet_dtype_name(args.dtype));
  const cubinet_status status = find_packing(request, &weights, &args.w_packing, &(size_t){0});
  return status != CUBINET_OK ? status
                              : cubinet_gemm_match(&args, &request->device, &request->plan);
}

static cubinet_status read_experts(Request *request, const cubinet_pack_args *weights,
                                   cubinet_expert_weights *experts) {
  size_t bytes = 0;
  *experts = (cubinet_expert_weights){weights->w_dtype};
  const cubinet_status status = find_packing(request, weights, &experts->packing, &bytes);
  experts->expert_bytes = (int64_t)bytes;
  return status;
}

static cubinet_status match_grouped_gemm(Request *request) {
  const cubinet_pack_args weights = read_weights(request, USUAL_SIDE, USUAL_SIDE);
  cubinet_grouped_gemm_args args = {
      .size = sizeof args,
      .flags = bit_of(&portable_flag, CUBINET_GROUPED_GEMM_PORTABLE) |
               bit_of(&invariant_flag, CUBINET_GROUPED_GEMM_BATCH_INVARIANT),
      .dtype = weights.dtype,
      .x_dtype = value_or(&act_dtype_flag, weights.dtype),
      .m = value_or(&m_flag, USUAL_M),
      .n = weights.n,
      .k = weights.k,
      .experts = value_or(&experts_flag, USUAL_EXPERTS),
      .kernel_name = text_of(&kernel_flag)};
  add_text(request, " for each of %d experts, %d rows of %s", args.experts, args.m,
           cubinet_dtype_name(args.x_dtype));
  const cubinet_status status = read_experts(request, &weights, &args.w);
  return status != CUBINET_OK ? status
                              : cubinet_grouped_gemm_match(&args, &request->device, &request->plan);
}

static cubinet_status match_moe(Request *request) {
  const cubinet_pack_args up =
      read_weights(request, value_or(&intermediate_flag, USUAL_INTERMEDIATE),
                   value_or(&hidden_flag, USUAL_HIDDEN));
  cubinet_pack_args down = up;
  down.n = up.k;
  down.k = up.n;
  cubinet_moe_args args = {.size = sizeof args,
                           .flags = bit_of(&portable_flag, CUBINET_MOE_PORTABLE) |
                                    bit_of(&invariant_flag, CUBINET_MOE_BATCH_INVARIANT),
                           .dtype = up.dtype,
                           .m = value_or(&m_flag, USUAL_M),
                           .hidden = up.k,
                           .intermediate = up.n,
                           .experts = value_or(&experts_flag, USUAL_EXPERTS),
                           .top_k = value_or(&top_k_flag, USUAL_TOP_K),
                           .kernel_name = text_of(&kernel_flag)};
  add_text(request, " for each of %d experts, %d tokens of %s on %d each", args.experts, args.m,
           cubinet_dtype_name(args.dtype), args.top_k);
  cubinet_status status = read_experts(request, &up, &args.up);
  if (status == CUBINET_OK)
    status = read_experts(request, &down, &args.down);
  return status != CUBINET_OK ? status : cubinet_moe_match(&args, &request->device, &request->plan);
}

static cubinet_status match_route(Request *request) {
  const cubinet_route_args args = {.size = sizeof args,
                                   .dtype = value_or(&dtype_flag, CUBINET_BF16),
                                   .m = value_or(&m_flag, USUAL_M),
                                   .experts = value_or(&experts_flag, USUAL_EXPERTS),
                                   .top_k = value_or(&top_k_flag, USUAL_TOP_K),
                                   .kernel_name = text_of(&kernel_flag)};
  add_text(request, "%d of %d experts for %d tokens of %s", args.top_k, args.experts, args.m,
           cubinet_dtype_name(args.dtype));
  return cubinet_route_match(&args, &request->device, &request->plan);
}

static cubinet_status match_pack(Request *request) {
  cubinet_pack_args args = read_weights(request, USUAL_SIDE, USUAL_SIDE);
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

/* A kernel that has no property for a number serves all, and an expert has any number of tiles. */
static bool passes_for_experts(const cubinet_kernel *kernel, const Flag *flag) {
  const bool is_free = flag == &experts_flag || flag == &top_k_flag || flag == &dtype_flag;
  return flag == &m_flag ||
         (is_free && find_property(kernel, flag->property) == NULL && kernel->property_count > 0) ||
         passes(kernel, flag);
}

const Matcher route_matcher = {
    FLAGS(&dtype_flag, &m_flag, &experts_flag, &top_k_flag, &portable_flag), match_route,
    passes_for_experts};
const Matcher grouped_gemm_matcher = {
    FLAGS(WEIGHT_FLAGS, &act_dtype_flag, &m_flag, &experts_flag, &invariant_flag),
    match_grouped_gemm, passes_for_experts};
const Matcher moe_matcher = {FLAGS(&dtype_flag, &weight_flag, &group_size_flag, &m_flag,
                                   &experts_flag, &top_k_flag, &hidden_flag, &intermediate_flag,
                                   &portable_flag, &invariant_flag),
                             match_moe, passes_for_experts};
