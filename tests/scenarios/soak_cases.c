#include "scenarios/soak_cases.h"

#include "check/cache_write/case.h"
#include "check/experts/moe_case.h"
#include "check/quantize/case.h"
#include "scenarios/scenario.h"

enum { MOST_BATCH = 24 };

typedef struct Extent {
  int batch, keys, tokens, channels;
} Extent;

static const Extent *extent(void) {
  static const Extent on_gpu = {MOST_BATCH, 1500, 150, 2000}, simulated = {2, 70, 20, 200};
  return gpu.sim != NULL ? &simulated : &on_gpu;
}

typedef struct Case {
  Kind kind;
  int lengths[MOST_BATCH], queries[MOST_BATCH];
  union {
    AttentionCase attention;
    WriteCase write;
    GemmCase gemm;
    QuantizeCase quantize;
    MoeCase moe;
  };
} Case;

static int up_to(int most) {
  return 1 + random_below(&draws, most);
}

static cubinet_dtype any_16_bits(void) {
  return one_in(&draws, 2) ? CUBINET_FP16 : CUBINET_BF16;
}

static AttentionSpec draw_layer(Case *test) {
  static const int page_sizes[] = {0, 1, 16, 24, 64};
  const cubinet_dtype dtype = any_16_bits();
  const cubinet_dtype caches[] = {dtype, CUBINET_E4M3, dtype, CUBINET_INT8, CUBINET_INT4};
  AttentionSpec spec = {.dtype = dtype, .lengths = test->lengths, .latent = test->kind == LATENT};
  spec.kv_dtype = caches[random_below(&draws, spec.latent ? 2 : COUNT(caches))];
  spec.head_dim = spec.latent ? 576 : 32 * up_to(8);
  spec.head_dim_v = spec.latent ? 512 : 0;
  spec.kv_heads = spec.latent ? 1 : up_to(2);
  spec.q_per_kv = up_to(spec.latent ? 5 * extent()->batch : 8);
  spec.page_size = page_sizes[random_below(&draws, COUNT(page_sizes))];
  spec.batch = up_to(extent()->batch);
  spec.causal = test->kind == APPEND;
  spec.queries = test->kind == APPEND || test->kind == WRITE ? test->queries : NULL;
  for (int i = 0; i < spec.batch; ++i) {
    test->queries[i] = i == 0 ? up_to(extent()->tokens) : up_to(3);
    test->lengths[i] = test->queries[i] + random_below(&draws, extent()->keys);
  }
  return spec;
}

static GemmSpec draw_gemm(void) {
  static const cubinet_dtype weights[] = {
      CUBINET_INT4, CUBINET_INT8, CUBINET_E4M3, CUBINET_NVFP4, CUBINET_MXFP4, CUBINET_MXFP8, 0};
  GemmSpec spec = {.dtype = any_16_bits()};
  spec.w_dtype = weights[random_below(&draws, COUNT(weights))];
  spec.w_dtype = spec.w_dtype != 0 ? spec.w_dtype : spec.dtype;
  spec.x_dtype = spec.w_dtype == CUBINET_E4M3 ? CUBINET_E4M3 : 0;
  if (spec.w_dtype == CUBINET_INT8 && one_in(&draws, 2)) {
    spec.x_dtype = CUBINET_INT8;
    spec.w_scales = spec.x_scales = OF_ROWS;
  }
  spec.group_size = spec.w_dtype == CUBINET_INT4 ? 128 : 0;
  spec.m = up_to(one_in(&draws, 2) ? 4 : extent()->tokens);
  spec.n = 64 + up_to(extent()->channels);
  spec.k = 16 * up_to(extent()->channels / 8);
  return spec;
}

static cubinet_quantize_args draw_quantize(void) {
  cubinet_quantize_args args = {
      .size = sizeof args, .dtype = any_16_bits(), .out_dtype = CUBINET_E4M3};
  args.m = up_to(extent()->tokens);
  args.x_stride = args.out_stride = args.k = 16 * up_to(extent()->channels / 8);
  args.scales = (cubinet_block_scales){NULL, 1, args.m};
  return args;
}

static MoeSpec draw_mixture(void) {
  MoeSpec spec = {.weights.dtype = any_16_bits(), .kinds = 2, .is_gated = true};
  spec.weights.w_dtype = one_in(&draws, 2) ? spec.weights.dtype : CUBINET_MXFP4;
  spec.weights.n = 64 + 8 * up_to(extent()->channels / 32);
  spec.weights.k = 64 + 8 * up_to(extent()->channels / 32);
  spec.args.m = up_to(extent()->tokens);
  spec.args.experts = 1 + up_to(extent()->batch);
  spec.args.top_k = 2;
  spec.args.activation = CUBINET_ACTIVATION_SILU;
  return spec;
}

static void queue(const void *context, Verdict *own) {
  const Case *test = context;
  const cubinet_status status =
      test->kind == WRITE      ? cubinet_cache_write(&test->write.args, gpu.stream)
      : test->kind == GEMM     ? cubinet_gemm(&test->gemm.args, gpu.stream)
      : test->kind == MOE      ? cubinet_moe(&test->moe.args, gpu.stream)
      : test->kind == QUANTIZE ? cubinet_quantize(&test->quantize.args, gpu.stream)
                               : cubinet_attention(&test->attention.args, gpu.stream);
  if (status != CUBINET_OK)
    fail(own, "%s", cubinet_last_error());
}

Call draw_call(Kind kind) {
  Case *test = allocate(1, sizeof *test);
  Call call = {"a drawn call", queue, test};
  test->kind = kind;
  if (kind == WRITE) {
    const WriteSpec spec = {draw_layer(test), .rope_dim = 32, .neox = true};
    EXPECT(create_write_case(&test->write, &spec, &draws, verdict));
    EXPECT(launch_write_case(&test->write, verdict) && verify_write_case(&test->write, verdict));
    call.outputs[0] = &test->write.layer.q;
  } else if (kind == GEMM) {
    const GemmSpec spec = draw_gemm();
    EXPECT(create_gemm_case(&test->gemm, &spec, &draws, verdict));
    launch_gemm_case(&test->gemm, verdict);
    verify_gemm_case(&test->gemm, verdict);
    call.outputs[0] = &test->gemm.y;
  } else if (kind == MOE) {
    const MoeSpec spec = draw_mixture();
    EXPECT(create_moe_case(&test->moe, &spec, &draws, verdict));
    queue_moe(&test->moe.args, verdict);
    verify_moe_case(&test->moe, 3, verdict);
    call.outputs[0] = &test->moe.out;
  } else if (kind == QUANTIZE) {
    const cubinet_quantize_args args = draw_quantize();
    create_quantize_case(&test->quantize, &args, 0, &draws);
    launch_quantize_case(&test->quantize, verdict);
    verify_quantize_case(&test->quantize, 1, verdict);
    call.outputs[0] = &test->quantize.out;
  } else {
    test->attention = make_case(draw_layer(test));
    EXPECT(launch_attention_case(&test->attention, verdict) &&
           verify_attention_case(&test->attention, 3, verdict));
    call.outputs[0] = &test->attention.out;
  }
  EXPECT(verdict->outcome == PASSED);
  return call;
}
