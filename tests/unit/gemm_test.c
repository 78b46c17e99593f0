/* The GEMM, packing and quantising on the host: refusals, and what holds for every choice. */
#include <math.h>
#include <stdlib.h>

#include "check/random.h"
#include "unit/unit.h"

static void *const aligned = (void *)0x1000, *const odd = (void *)0x1002;

static cubinet_pack_args usual_pack(void) {
  return (cubinet_pack_args){.size = sizeof(cubinet_pack_args),
                             .dtype = CUBINET_BF16,
                             .w_dtype = CUBINET_INT4,
                             .layout = CUBINET_LAYOUT_AWQ,
                             .n = 4096,
                             .k = 1024,
                             .group_size = 128,
                             .codes = aligned,
                             .scales = aligned,
                             .packed = aligned};
}

static cubinet_gemm_args gemm_of(const cubinet_pack_args *pack, int m) {
  cubinet_gemm_args args = {sizeof args,  .dtype = pack->dtype, .w_dtype = pack->w_dtype,
                            .m = m,       .n = pack->n,         .k = pack->k,
                            .x = aligned, .y = aligned,         .w = aligned};
  if (pack->w_dtype == CUBINET_E4M3)
    args.w_scales.data = aligned;
  else if (pack->w_dtype != pack->dtype)
    assert_ok(cubinet_pack_query(pack, &args.w_packing, &(size_t){0}));
  return args;
}

static cubinet_status query_pack(const cubinet_pack_args *args) {
  return cubinet_pack_query(args, &(uint64_t){0}, &(size_t){0});
}

static cubinet_status launch_pack(const cubinet_pack_args *args) {
  return cubinet_pack(args, NULL);
}

static cubinet_status match_gemm(const cubinet_gemm_args *args) {
  const cubinet_device device = served_device();
  return cubinet_gemm_match(args, &device, &(cubinet_plan){.size = sizeof(cubinet_plan)});
}

static cubinet_status launch_gemm(const cubinet_gemm_args *args) {
  return cubinet_gemm(args, NULL);
}

static cubinet_status launch_quantize(const cubinet_quantize_args *args) {
  return cubinet_quantize(args, NULL);
}

TEST(packing_needs_a_known_layout) {
  cubinet_pack_args args = usual_pack();
  assert_ok(query_pack(&args));
  assert_changed(query_pack, flags, 8, UNSUPPORTED);
  assert_changed(query_pack, w_dtype, CUBINET_E4M3, UNSUPPORTED);
  assert_changed(query_pack, w_dtype, CUBINET_INT8, UNSUPPORTED);
  assert_changed(query_pack, layout, 5, INVALID_ARGUMENT);
  assert_changed(query_pack, n, 0, INVALID_ARGUMENT);
  assert_changed(query_pack, k, (1 << 17) + 4, INVALID_ARGUMENT);
  assert_changed(query_pack, group_size, 24, UNSUPPORTED);
  assert_changed(query_pack, padded_k, 1024, INVALID_ARGUMENT);
  assert_changed(query_pack, group_size, -1, INVALID_ARGUMENT);
  assert_changed(query_pack, scale_dtype, CUBINET_INT8, INVALID_ARGUMENT);
  assert_changed(query_pack, scale_layout, CUBINET_SCALE_LAYOUT_8X4, INVALID_ARGUMENT);
  assert_changed(query_pack, global_scale, aligned, INVALID_ARGUMENT);
  assert_changed(launch_pack, codes, NULL, INVALID_ARGUMENT);
  assert_changed(launch_pack, packed, odd, INVALID_ARGUMENT);
  assert_changed(launch_pack, packed_bytes, 4096 * 1024 / 2, INVALID_ARGUMENT);
  args.w_dtype = CUBINET_NVFP4;
  args.layout = args.group_size = 0;
  assert_ok(query_pack(&args));
  assert_changed(query_pack, layout, CUBINET_LAYOUT_GPTQ, UNSUPPORTED);
  assert_changed(query_pack, group_size, 32, UNSUPPORTED);
  assert_changed(query_pack, zeros, aligned, INVALID_ARGUMENT);
  assert_changed(query_pack, scale_layout, 3, INVALID_ARGUMENT);
}

TEST(a_padded_packing_knows_its_own_k) {
  cubinet_pack_args args = usual_pack();
  args.group_index = aligned;
  args.groups = 32;
  args.padded_k = 1280;
  assert_changed(query_pack, group_index, NULL, INVALID_ARGUMENT);
  assert_changed(query_pack, groups, 4097, INVALID_ARGUMENT);
  assert_changed(query_pack, group_size, 0, INVALID_ARGUMENT);
  assert_changed(query_pack, padded_k, 896, INVALID_ARGUMENT);
  assert_changed(query_pack, padded_k, 1296, INVALID_ARGUMENT);
  assert_changed(query_pack, padded_k, 1024 + 16384, INVALID_ARGUMENT);
  for (; args.k > 1000; --args.k) {
    cubinet_gemm_args gemm = gemm_of(&args, 4);
    size_t bytes = 0;
    const cubinet_device device = served_device();
    assert_ok(cubinet_gemm_workspace(&gemm, &device, &bytes));
    assert_in_range(bytes, 2 * 4 * 1280, SIZE_MAX);
    ++gemm.k;
    assert_refused(match_gemm(&gemm), CUBINET_INVALID_ARGUMENT, "w_packing stands for");
  }
}

TEST(a_gemm_needs_weights_packed_for_it) {
  const cubinet_pack_args pack = usual_pack();
  cubinet_gemm_args args = gemm_of(&pack, 4);
  assert_ok(match_gemm(&args));
  cubinet_gemm_args others[] = {args, args, args, args};
  others[0].n = 4095;
  others[1].k = 1032;
  others[2].dtype = CUBINET_FP16;
  others[3].w_dtype = CUBINET_INT8;
  for (int i = 0; i < COUNT(others); ++i)
    assert_refused(match_gemm(&others[i]), CUBINET_INVALID_ARGUMENT,
                   "w_packing stands for int4 weights of 4096 x 1024 for bf16");
  assert_changed(match_gemm, w_packing, 1, INVALID_ARGUMENT);
  assert_changed(launch_gemm, w_packing, 0, INVALID_ARGUMENT);
}

TEST(a_gemm_ignores_no_field) {
  const cubinet_pack_args pack = usual_pack();
  cubinet_gemm_args args = gemm_of(&pack, 4);
  assert_changed(match_gemm, flags, 64, UNSUPPORTED);
  assert_changed(match_gemm, w_dtype, CUBINET_FP16, UNSUPPORTED);
  assert_changed(match_gemm, x_dtype, CUBINET_E4M3, UNSUPPORTED);
  assert_changed(match_gemm, m, -1, INVALID_ARGUMENT);
  assert_changed(match_gemm, w_sums, aligned, INVALID_ARGUMENT);
  assert_changed(match_gemm, x_stride, 1028, INVALID_ARGUMENT);
  assert_changed(match_gemm, y_stride, 4095, INVALID_ARGUMENT);
  assert_changed(match_gemm, w_stride, 1024, INVALID_ARGUMENT);
  assert_changed(match_gemm, alpha, NAN, INVALID_ARGUMENT);
  assert_changed(match_gemm, activation, 9, INVALID_ARGUMENT);
  assert_changed(match_gemm, batch, 2, UNSUPPORTED);
  assert_changed(match_gemm, k_parts, 9, INVALID_ARGUMENT);
  assert_changed(match_gemm, x_scales, (cubinet_block_scales){aligned}, INVALID_ARGUMENT);
  assert_changed(match_gemm, w_scales, (cubinet_block_scales){aligned}, INVALID_ARGUMENT);
  assert_changed(match_gemm, x_global_scale, aligned, INVALID_ARGUMENT);
  assert_changed(match_gemm, kernel_name, "gemm_unheard_of", INVALID_ARGUMENT);
  assert_changed(launch_gemm, x, odd, INVALID_ARGUMENT);
  assert_changed(launch_gemm, y, NULL, INVALID_ARGUMENT);
  assert_changed(launch_gemm, input_scales, odd, INVALID_ARGUMENT);
  args.m = 0;
  args.x = args.y = NULL;
  assert_ok(launch_gemm(&args));
}

TEST(e4m3_operands_need_their_scales) {
  cubinet_gemm_args args = gemm_of(
      &(cubinet_pack_args){.dtype = CUBINET_BF16, .w_dtype = CUBINET_E4M3, .n = 300, .k = 512}, 4);
  args.x_dtype = CUBINET_E4M3;
  args.x_scales.data = aligned;
  assert_ok(match_gemm(&args));
  assert_changed(match_gemm, w_packing, 1, INVALID_ARGUMENT);
  assert_changed(match_gemm, input_scales, aligned, UNSUPPORTED);
  assert_changed(match_gemm, w_stride, 504, INVALID_ARGUMENT);
  assert_changed(match_gemm, x_scales.k_stride, -1, INVALID_ARGUMENT);
  assert_changed(launch_gemm, x_scales.data, NULL, INVALID_ARGUMENT);
  assert_changed(launch_gemm, w_scales.data, NULL, INVALID_ARGUMENT);
  args.flags = CUBINET_GEMM_ROW_SCALES;
  assert_changed(match_gemm, w_scales.k_stride, 1, UNSUPPORTED);
}

TEST(int8_operands_have_one_scale_for_each_row) {
  cubinet_gemm_args args = gemm_of(
      &(cubinet_pack_args){.dtype = CUBINET_BF16, .w_dtype = CUBINET_E4M3, .n = 300, .k = 512}, 4);
  args.x_dtype = args.w_dtype = CUBINET_INT8;
  args.x_scales.data = aligned;
  assert_ok(match_gemm(&args));
  assert_changed(match_gemm, k, 516, UNSUPPORTED);
  assert_changed(match_gemm, k, 65544, UNSUPPORTED);
  assert_changed(match_gemm, w_packing, 1, INVALID_ARGUMENT);
  assert_changed(match_gemm, batch, 2, UNSUPPORTED);
  assert_changed(match_gemm, x_scales.k_stride, 1, INVALID_ARGUMENT);
  assert_changed(match_gemm, w_scales.row_stride, 1, INVALID_ARGUMENT);
  assert_changed(launch_gemm, x_scales.data, NULL, INVALID_ARGUMENT);
  assert_changed(launch_gemm, w_scales.data, NULL, INVALID_ARGUMENT);
  assert_changed(launch_gemm, w_sums, aligned, INVALID_ARGUMENT);
  args.x_zero_points = aligned;
  assert_changed(launch_gemm, w_sums, NULL, INVALID_ARGUMENT);
}

TEST(the_options_of_16_bit_weights_are_checked) {
  cubinet_gemm_args args = gemm_of(
      &(cubinet_pack_args){.dtype = CUBINET_BF16, .w_dtype = CUBINET_BF16, .n = 300, .k = 512}, 4);
  assert_ok(match_gemm(&args));
  assert_changed(match_gemm, w_packing, 1, INVALID_ARGUMENT);
  assert_changed(match_gemm, w_scales, (cubinet_block_scales){aligned}, INVALID_ARGUMENT);
  assert_changed(match_gemm, input_scales, aligned, UNSUPPORTED);
  assert_changed(match_gemm, activation, CUBINET_ACTIVATION_SWIGLU_OAI, INVALID_ARGUMENT);
  assert_changed(match_gemm, gate_limit, 7, INVALID_ARGUMENT);
  assert_changed(match_gemm, residual_stride, 300, INVALID_ARGUMENT);
  args.flags = CUBINET_GEMM_GATED | CUBINET_GEMM_FP32_OUT;
  args.activation = CUBINET_ACTIVATION_SILU;
  assert_changed(match_gemm, n, 301, INVALID_ARGUMENT);
  assert_changed(match_gemm, up_limit, NAN, INVALID_ARGUMENT);
  assert_changed(launch_gemm, y, odd, INVALID_ARGUMENT);
  args.batch = 3;
  args.y_batch_stride = 600;
  assert_ok(match_gemm(&args));
  assert_changed(match_gemm, batch, 65536, INVALID_ARGUMENT);
  assert_changed(match_gemm, y_batch_stride, 599, INVALID_ARGUMENT);
  assert_changed(match_gemm, x_batch_stride, 4, INVALID_ARGUMENT);
  assert_changed(match_gemm, w_batch_stride, -8, INVALID_ARGUMENT);
  assert_changed(match_gemm, residual, aligned, UNSUPPORTED);
  assert_changed(match_gemm, k_parts, 2, UNSUPPORTED);
}

TEST(the_ups_of_quantised_weights_start_a_block) {
  for (int n = 64; n <= 512; n += 64) {
    cubinet_pack_args pack = {sizeof pack, .dtype = CUBINET_BF16, .w_dtype = CUBINET_INT4, .n = n,
                              .k = 512};
    cubinet_gemm_args packed = gemm_of(&pack, 4);
    pack.w_dtype = CUBINET_E4M3;
    cubinet_gemm_args fp8 = gemm_of(&pack, 4);
    packed.flags = fp8.flags = CUBINET_GEMM_GATED;
    fp8.w_scales = (cubinet_block_scales){aligned, 4, 1};
    assert_int_equal(match_gemm(&packed), n % 128 == 0 ? CUBINET_OK : CUBINET_UNSUPPORTED);
    assert_int_equal(match_gemm(&fp8), n % 256 == 0 ? CUBINET_OK : CUBINET_UNSUPPORTED);
    fp8.w_scales = (cubinet_block_scales){aligned};
    assert_ok(match_gemm(&fp8));
    fp8.flags |= CUBINET_GEMM_INTERLEAVED;
    assert_refused(match_gemm(&fp8), CUBINET_UNSUPPORTED, "gates before their ups");
  }
}

TEST(quantising_needs_room_for_every_scale) {
  cubinet_quantize_args args = {
      sizeof args,  .dtype = CUBINET_FP16, .out_dtype = CUBINET_E4M3, .m = 5, .k = 512,
      .x = aligned, .out = aligned,        .scales = {aligned, 4, 1}};
  assert_changed(launch_quantize, out_dtype, CUBINET_MXFP4, UNSUPPORTED);
  assert_changed(launch_quantize, scales.row_stride, 3, INVALID_ARGUMENT);
  assert_changed(launch_quantize, scales.k_stride, 0, INVALID_ARGUMENT);
  assert_changed(launch_quantize, global_scale, aligned, INVALID_ARGUMENT);
  assert_changed(launch_quantize, out, odd, INVALID_ARGUMENT);
  assert_changed(launch_quantize, zero_points, aligned, INVALID_ARGUMENT);
  args.out_dtype = CUBINET_INT8;
  assert_changed(launch_quantize, scales.k_stride, 1, INVALID_ARGUMENT);
  args.scales.k_stride = 0;
  assert_changed(launch_quantize, scales.row_stride, 0, INVALID_ARGUMENT);
  assert_changed(launch_quantize, global_zero_point, aligned, INVALID_ARGUMENT);
  args.out_dtype = CUBINET_NVFP4;
  assert_refused(launch_quantize(&args), CUBINET_INVALID_ARGUMENT, "scales is set");
  args.scales = (cubinet_block_scales){0};
  assert_changed(launch_quantize, k, 520, UNSUPPORTED);
  assert_changed(launch_quantize, nvfp4_scales, NULL, INVALID_ARGUMENT);
}

static cubinet_gemm_args random_gemm(void) {
  cubinet_pack_args pack = {sizeof pack, .dtype = CUBINET_FP16 + random_below(&draws, 2),
                            .w_dtype = CUBINET_INT8 + random_below(&draws, 5), .n = up_to_power(18),
                            .k = 8 * up_to_power(13)};
  pack.w_dtype = one_in(&draws, 5) ? pack.dtype : one_in(&draws, 6) ? CUBINET_MXFP8 : pack.w_dtype;
  if (pack.w_dtype == CUBINET_INT4 || pack.w_dtype == CUBINET_INT8) {
    pack.group_size = 16 * random_below(&draws, 3) << random_below(&draws, 4);
    pack.k -= one_in(&draws, 8) ? random_below(&draws, 8) : 0;
    pack.group_index = one_in(&draws, 4) ? aligned : NULL;
  }
  cubinet_gemm_args args = gemm_of(&pack, up_to_power(16));
  if (one_in(&draws, 2) &&
      (pack.w_dtype == CUBINET_E4M3 || (pack.w_dtype == CUBINET_NVFP4 && pack.k % 16 == 0)))
    args.x_dtype = pack.w_dtype;
  if (pack.w_dtype == CUBINET_INT8 && pack.k % 8 == 0 && one_in(&draws, 3)) {
    args.x_dtype = CUBINET_INT8;
    args.w_packing = 0;
  }
  args.input_scales = args.w_packing != 0 && one_in(&draws, 4) ? aligned : NULL;
  args.flags = one_in(&draws, 4) ? CUBINET_GEMM_PORTABLE : 0;
  args.k_parts = pack.k > 256 && one_in(&draws, 8) ? 3 : 0;
  return args;
}

static cubinet_device random_device(void) {
  const cubinet_kernel any = kernel_at(random_below(&draws, cubinet_kernel_count()));
  cubinet_device device = model_of(kernel_capability(&any));
  device.sm_count = one_in(&draws, 4) ? up_to_power(8) : device.sm_count;
  return device;
}

static void assert_launchable(const cubinet_plan *plan, const cubinet_device *device) {
  assert_in_range(plan->launch_count, 1, 3);
  for (const cubinet_launch *launch = plan->launches; launch < plan->launches + plan->launch_count;
       ++launch) {
    assert_ok(cubinet_kernel_runs_on(launch->kernel, device));
    assert_in_range(launch->grid[0], 1, INT32_MAX);
    assert_in_range(launch->grid[1], 1, UINT16_MAX);
    assert_in_range(launch->threads, 32, kernel_at(launch->kernel).threads);
    assert_true(launch->cluster == 0 ||
                (launch->cluster == launch->grid[1] && launch->cluster <= 8));
  }
}

TEST(every_shape_is_served_within_the_workspace_of_a_larger_one) {
  for (int draw = 0; draw < 20000; ++draw) {
    const cubinet_device device = random_device();
    cubinet_gemm_args args = random_gemm();
    size_t bytes = 0;
    assert_ok(cubinet_gemm_workspace(&args, &device, &bytes));
    args.m = one_in(&draws, 2) ? args.m : 1 + random_below(&draws, args.m);
    cubinet_plan plan = {.size = sizeof plan};
    assert_ok(cubinet_gemm_match(&args, &device, &plan));
    assert_launchable(&plan, &device);
    assert_in_range(plan.workspace_bytes, 0, bytes);
  }
}

TEST(every_row_of_linear_layers_is_chosen_for_some_request) {
  bool *chosen = calloc((size_t)cubinet_kernel_count(), sizeof *chosen);
  for (int draw = 0; draw < 800 * cubinet_kernel_count(); ++draw) {
    const cubinet_device device = random_device();
    const cubinet_gemm_args gemm = random_gemm();
    const cubinet_pack_args pack = {sizeof pack,
                                    0,
                                    gemm.dtype,
                                    gemm.w_dtype,
                                    0,
                                    gemm.n,
                                    gemm.k,
                                    32 * (draw % 2),
                                    .group_index = draw % 4 == 1 ? aligned : NULL};
    const cubinet_quantize_args quantize = {sizeof quantize, 0, gemm.dtype,
                                            gemm.w_dtype,    1, gemm.k};
    cubinet_plan plan = {.size = sizeof plan};
    mark_chosen(cubinet_gemm_match(&gemm, &device, &plan), &plan, chosen);
    mark_chosen(cubinet_pack_match(&pack, &device, &plan), &plan, chosen);
    mark_chosen(cubinet_quantize_match(&quantize, &device, &plan), &plan, chosen);
  }
  for (int i = 0; i < cubinet_kernel_count(); ++i)
    if (!chosen[i] && is_of(i, "gemm pack quantize"))
      fail_msg("%s is never chosen", kernel_at(i).name);
  free(chosen);
}

TEST(a_narrow_layer_is_cut_along_k_and_a_wide_one_is_not) {
  const cubinet_device device = served_device();
  for (int n = 512; n <= 65536; n *= 128) {
    const cubinet_gemm_args args = gemm_of(
        &(cubinet_pack_args){sizeof(cubinet_pack_args), 0, CUBINET_BF16, CUBINET_INT8, 0, n, 16384},
        256);
    cubinet_plan plan = {.size = sizeof plan};
    assert_ok(cubinet_gemm_match(&args, &device, &plan));
    assert_true(n == 512 ? plan.launches[0].grid[1] > 2
                         : plan.launch_count == 1 && plan.launches[0].grid[1] == 1);
  }
}

TEST(hopper_widens_a_wide_layer_once_for_up_to_256_tokens) {
  const cubinet_device device = model_of(90);
  const cubinet_pack_args pack = {sizeof pack, 0, CUBINET_BF16, CUBINET_INT4, 0, 16384, 8192, 128};
  for (int m = 65; m <= 256; ++m) {
    const cubinet_gemm_args args = gemm_of(&pack, m);
    cubinet_plan plan = {.size = sizeof plan};
    if (cubinet_gemm_match(&args, &device, &plan) != CUBINET_OK)
      skip();
    const cubinet_kernel kernel = main_kernel(&plan);
    if (kernel_capability(&kernel) != 90)
      skip();
    assert_in_range(find_property(&kernel, "tile_m")->max, m, m + 63);
  }
}
