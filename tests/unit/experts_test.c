/* route, grouped_gemm and moe on the host: refusals, and what holds for every choice. */
#include <math.h>
#include <stdlib.h>

#include "check/random.h"
#include "unit/unit.h"

static void *const aligned = (void *)0x1000, *const odd = (void *)0x1002;

LAUNCHER(route)
LAUNCHER(grouped_gemm)
LAUNCHER(moe)

static cubinet_expert_weights weights_of(cubinet_dtype dtype, cubinet_dtype w_dtype, int n, int k,
                                         int group_size) {
  const cubinet_pack_args pack = {sizeof pack, 0, dtype, w_dtype, 0, n, k, group_size};
  cubinet_expert_weights weights = {w_dtype, .w = aligned};
  size_t bytes = 2 * (size_t)n * (size_t)k;
  if (w_dtype == CUBINET_E4M3)
    weights.scales.data = aligned;
  else if (w_dtype != dtype)
    assert_ok(cubinet_pack_query(&pack, &weights.packing, &bytes));
  weights.expert_bytes = (int64_t)bytes;
  return weights;
}

static cubinet_moe_args mixture_of(cubinet_dtype dtype, cubinet_dtype w_dtype, int hidden,
                                   int inner, int group_size) {
  return (cubinet_moe_args){sizeof(cubinet_moe_args),
                            .dtype = dtype,
                            .m = 3,
                            .hidden = hidden,
                            .intermediate = inner,
                            .experts = 16,
                            .top_k = 2,
                            .x = aligned,
                            .out = aligned,
                            .ids = aligned,
                            .weights = aligned,
                            .up = weights_of(dtype, w_dtype, inner, hidden, group_size),
                            .down = weights_of(dtype, w_dtype, hidden, inner, group_size)};
}

TEST(a_router_ignores_no_field) {
  cubinet_route_args args = {
      sizeof args, .dtype = CUBINET_FP32, .m = 3,         .experts = 64,
      .top_k = 9,  .logits = aligned,     .ids = aligned, .weights = aligned};
  assert_changed(route, flags, 8, UNSUPPORTED);
  assert_changed(route, dtype, 0, INVALID_ARGUMENT);
  assert_changed(route, experts, 4097, INVALID_ARGUMENT);
  assert_changed(route, top_k, 33, INVALID_ARGUMENT);
  assert_changed(route, score, 3, INVALID_ARGUMENT);
  assert_changed(route, scale, NAN, INVALID_ARGUMENT);
  assert_changed(route, top_groups, 2, INVALID_ARGUMENT);
  assert_changed(route, tokens, aligned, INVALID_ARGUMENT);
  assert_changed(route, logits, odd, INVALID_ARGUMENT);
  assert_changed(route, logits_stride, 63, INVALID_ARGUMENT);
  args.groups = 8;
  args.top_groups = 2;
  assert_changed(route, groups, 7, INVALID_ARGUMENT);
  assert_changed(route, top_groups, 1, INVALID_ARGUMENT);
}

TEST(a_grouped_gemm_ignores_no_field) {
  cubinet_grouped_gemm_args args = {sizeof args,
                                    .dtype = CUBINET_BF16,
                                    .m = 5,
                                    .n = 64,
                                    .k = 136,
                                    .experts = 4,
                                    .x = aligned,
                                    .y = aligned,
                                    .groups = aligned,
                                    .w = weights_of(CUBINET_BF16, CUBINET_E4M3, 64, 136, 0)};
  assert_changed(grouped_gemm, grouping, 3, INVALID_ARGUMENT);
  assert_changed(grouped_gemm, alignment, 64, INVALID_ARGUMENT);
  assert_changed(grouped_gemm, expected_m, 1, INVALID_ARGUMENT);
  assert_changed(grouped_gemm, x_dtype, CUBINET_NVFP4, UNSUPPORTED);
  assert_changed(grouped_gemm, groups, NULL, INVALID_ARGUMENT);
  args.grouping = CUBINET_GROUPING_MASKED;
  assert_changed(grouped_gemm, m, 1 << 20, INVALID_ARGUMENT);
  assert_changed(grouped_gemm, y_expert_stride, 319, INVALID_ARGUMENT);
  assert_changed(grouped_gemm, x_expert_stride, 684, INVALID_ARGUMENT);
  args.x_dtype = CUBINET_E4M3;
  assert_refused(grouped_gemm(&args), CUBINET_UNSUPPORTED, "multiples of 16");
}

TEST(a_mixture_ignores_no_field) {
  cubinet_moe_args args = mixture_of(CUBINET_BF16, CUBINET_INT4, 256, 128, 32);
  assert_changed(moe, flags, 16, UNSUPPORTED);
  assert_changed(moe, top_k, 33, INVALID_ARGUMENT);
  assert_changed(moe, m, 1 << 21, INVALID_ARGUMENT);
  assert_changed(moe, hidden, 260, UNSUPPORTED);
  assert_changed(moe, expert_map, aligned, INVALID_ARGUMENT);
  assert_changed(moe, activation, CUBINET_ACTIVATION_SWIGLU_OAI, INVALID_ARGUMENT);
  assert_changed(moe, gate_bias, aligned, INVALID_ARGUMENT);
  assert_changed(moe, addend_stride, 256, INVALID_ARGUMENT);
  assert_changed(moe, weights, odd, INVALID_ARGUMENT);
  assert_changed(moe, down.w, NULL, INVALID_ARGUMENT);
  args.down.expert_bytes -= 16;
  assert_refused(moe(&args), CUBINET_INVALID_ARGUMENT, "each expert's down, expert_bytes");
  args.down = args.up;
  assert_refused(moe(&args), CUBINET_INVALID_ARGUMENT, "each expert's down, w_packing stands for");
  const cubinet_pack_args shuffled = {
      sizeof shuffled, 0, CUBINET_BF16, CUBINET_INT4, 0, 128, 256, 32, .group_index = aligned};
  assert_ok(cubinet_pack_query(&shuffled, &args.up.packing, &(size_t){0}));
  assert_refused(moe(&args), CUBINET_UNSUPPORTED, "act-order");
}

/* Beside the two matrices of activations, the schedule takes a few bytes for each slot and expert.
 */
TEST(every_mixture_is_served_within_the_workspace_of_a_larger_one) {
  bool *chosen = calloc((size_t)cubinet_kernel_count(), sizeof *chosen);
  for (int draw = 0; draw < 24 * cubinet_kernel_count(); ++draw) {
    const cubinet_kernel any = kernel_at(random_below(&draws, cubinet_kernel_count()));
    cubinet_device device = model_of(kernel_capability(&any));
    if (one_in(&draws, 3))
      device.shared_bytes_per_block = 99 << 10; /* too little for most of Hopper's own kernels */
    const cubinet_dtype dtype = CUBINET_FP16 + random_below(&draws, 2),
                        w_dtype =
                            one_in(&draws, 6) ? dtype : CUBINET_INT8 + random_below(&draws, 5);
    cubinet_moe_args args = mixture_of(dtype, w_dtype, 8 * up_to_power(10), 8 * up_to_power(9),
                                       w_dtype < CUBINET_NVFP4 ? 32 * random_below(&draws, 5) : 0);
    args.flags = one_in(&draws, 4) ? CUBINET_MOE_BATCH_INVARIANT : 0;
    args.experts = up_to_power(12);
    args.top_k = up_to_power(5);
    args.m = up_to_power(15);
    size_t bytes = 0;
    assert_ok(cubinet_moe_workspace(&args, &device, &bytes));
    assert_in_range(bytes, 0,
                    (size_t)(args.m * args.top_k) *
                            (size_t)(2 * (args.hidden + args.intermediate) + 10) +
                        16 * (size_t)args.experts + 32);
    args.m = 1 + random_below(&draws, args.m);
    cubinet_plan plan = {.size = sizeof plan};
    assert_ok(cubinet_moe_match(&args, &device, &plan));
    mark_chosen(CUBINET_OK, &plan, chosen);
    assert_in_range(plan.workspace_bytes, 1, bytes);
    assert_in_range(plan.launches[1].grid[2], 1, UINT16_MAX);
    const cubinet_grouped_gemm_args alone = {
        sizeof alone,
        0,
        dtype,
        CUBINET_E4M3,
        args.m,
        args.intermediate,
        2 * args.hidden,
        args.experts,
        .w = weights_of(dtype, CUBINET_E4M3, args.intermediate, 2 * args.hidden, 0)};
    mark_chosen(cubinet_grouped_gemm_match(&alone, &device, &plan), &plan, chosen);
  }
  for (int i = 0; i < cubinet_kernel_count(); ++i)
    if (!chosen[i] && is_of(i, "grouped_gemm moe"))
      fail_msg("%s is never chosen", kernel_at(i).name);
  free(chosen);
}
