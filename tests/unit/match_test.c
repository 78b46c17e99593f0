/* Which kernel a request gets, on which GPU, and why not. */
#include <stdio.h>

#include "compatibility.h"
#include "match.h"
#include "merge/params.h"
#include "unit/unit.h"

static cubinet_plan plan_for(const cubinet_attention_args *args) {
  cubinet_plan plan;
  assert_ok(match_on(args, served_device(), &plan));
  return plan;
}

static int chosen(const cubinet_attention_args *args, const char *property) {
  const cubinet_plan plan = plan_for(args);
  const cubinet_kernel kernel = main_kernel(&plan);
  return find_property(&kernel, property)->max;
}

TEST(targets_run_where_the_driver_allows) {
  static const KernelTarget targets[] = {{"80", 80},         {"86", 86},         {"87", 87},
                                         {"89", 89},         {"90a", 90, 'a'},   {"100a", 100, 'a'},
                                         {"100f", 100, 'f'}, {"103a", 103, 'a'}, {"110f", 110, 'f'},
                                         {"120f", 120, 'f'}, {"120a", 120, 'a'}};
  static const struct {
    int sm;
    const char *runs;
  } gpus[] = {{75, ""},          {80, " 80"},         {86, " 80 86"},      {87, " 87"},
              {89, " 80 86 89"}, {90, " 90a"},        {100, " 100a 100f"}, {103, " 100f 103a"},
              {110, " 110f"},    {120, " 120f 120a"}, {121, " 120f"},      {130, ""}};
  for (int i = 0; i < COUNT(gpus); ++i) {
    char runs[64] = "";
    for (int j = 0; j < COUNT(targets); ++j)
      if (target_runs_on(&targets[j], gpus[i].sm))
        snprintf(runs + strlen(runs), sizeof runs - strlen(runs), " %.7s", targets[j].name);
    assert_string_equal(runs, gpus[i].runs);
  }
}

TEST(each_gpu_gets_its_own_target) {
  const cubinet_attention_args args = usual_request();
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    cubinet_plan plan;
    assert_ok(match_on(&args, model_of(kernel_capability(&kernel)), &plan));
    for (int launch = 0; launch < plan.launch_count; ++launch) {
      const cubinet_kernel used = kernel_at(plan.launches[launch].kernel);
      assert_int_equal(kernel_capability(&used), kernel_capability(&kernel));
    }
  }
}

TEST(a_gpu_without_kernels_is_told_what_to_do) {
  const cubinet_attention_args args = usual_request();
  cubinet_plan plan;
  assert_refused(match_on(&args, model_of(70), &plan), CUBINET_UNSUPPORTED_DEVICE, "sm_70");
  assert_refused(match_on(&args, model_of(130), &plan), CUBINET_UNSUPPORTED_DEVICE,
                 "-DCUBINET_SMS=130");
  cubinet_device small = served_device();
  small.shared_bytes_per_block = 1024;
  assert_refused(match_on(&args, small, &plan), CUBINET_UNSUPPORTED_DEVICE, "shared memory");
}

TEST(all_of_xqa_table_is_served) {
  static const int page_sizes[] = {0, 16, 32, 64, 128};
  cubinet_attention_args args = usual_request();
  args.q_heads = 64;
  for (int row = 0; row < 2 * 3 * 2 * COUNT(page_sizes); ++row) {
    args.dtype = row % 2 ? CUBINET_BF16 : CUBINET_FP16;
    args.kv_dtype = (cubinet_dtype[]){args.dtype, CUBINET_INT8, CUBINET_E4M3}[row / 2 % 3];
    args.head_dim = 128 << row / 6 % 2;
    args.page_size = page_sizes[row / 12];
    assert_int_equal(chosen(&args, "dtype"), args.dtype);
    assert_int_equal(chosen(&args, "kv_dtype"), args.kv_dtype);
    assert_int_equal(chosen(&args, "head_dim"), args.head_dim);
  }
}

TEST(the_tile_follows_the_query_group) {
  static const int cases[][3] = {{1, 8, 1}, {8, 8, 1}, {9, 16, 1}, {24, 16, 2}, {128, 16, 8}};
  cubinet_attention_args args = usual_request();
  args.kv_dtype = CUBINET_E4M3;
  for (int i = 0; i < COUNT(cases); ++i) {
    args.q_heads = args.kv_heads * cases[i][0];
    assert_int_equal(chosen(&args, "tile_rows"), cases[i][1]);
    assert_int_equal(plan_for(&args).launches[0].grid[0], cases[i][2]);
  }
}

TEST(two_small_tiles_share_a_16_bit_cache) {
  cubinet_attention_args args = usual_request();
  args.q_heads = 16 * args.kv_heads;
  assert_int_equal(chosen(&args, "tile_rows"), 8);
  args.q_heads += args.kv_heads;
  assert_int_equal(chosen(&args, "tile_rows"), 16);
}

TEST(a_head_dim_gets_the_smallest_tile_that_holds_it) {
  static const int cases[][3] = {{8, 8, 64},     {80, 80, 128},   {96, 0, 128},
                                 {64, 128, 128}, {192, 128, 256}, {512, 0, 512}};
  cubinet_attention_args args = usual_request();
  for (int i = 0; i < COUNT(cases); ++i) {
    args.head_dim = cases[i][0];
    args.head_dim_v = cases[i][1];
    assert_int_equal(chosen(&args, "head_dim"), cases[i][2]);
  }
  args.kv_dtype = CUBINET_E4M3;
  args.head_dim = 72;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "in steps of 16");
}

static const char *role_of(const cubinet_plan *plan, int launch) {
  return kernel_at(plan->launches[launch].kernel).role;
}

TEST(the_tile_follows_the_queries) {
  static const int cases[][2] = {{1, 8}, {2, 8}, {4, 8}, {8, 16}, {9, 64}, {16, 64}};
  cubinet_attention_args args = usual_request();
  args.flags = CUBINET_ATTENTION_PORTABLE;
  for (int i = 0; i < COUNT(cases); ++i) {
    args.max_q_len = cases[i][0];
    assert_int_equal(chosen(&args, "tile_rows"), cases[i][1]);
  }
}

TEST(many_queries_get_the_taller_portable_tile) {
  cubinet_attention_args args = usual_request();
  args.flags = CUBINET_ATTENTION_PORTABLE;
  const bool lacks_it = served_device().sm == 90 &&
                        row_named("attention_append_bf16_kvbf16_d128x128_r128_sm90a") == NULL;
  for (args.max_q_len = 17; args.max_q_len <= 4096; args.max_q_len *= 15)
    assert_int_equal(chosen(&args, "tile_rows"), lacks_it ? 64 : 128);
}

TEST(only_a_mixed_batch_gets_both_kernels) {
  cubinet_attention_args args = usual_request();
  args.max_q_len = 4096;
  cubinet_plan plan = plan_for(&args);
  assert_string_equal(role_of(&plan, plan.launch_count - 1), "append");
  args.q_offsets = args.kv_lens;
  args.q_count = 5000;
  plan = plan_for(&args);
  assert_string_equal(role_of(&plan, plan.main_launch), "append");
  assert_string_equal(role_of(&plan, plan.launch_count - 2), "decode");
}

TEST(a_short_prompt_is_one_launch) {
  cubinet_attention_args args = usual_request();
  args.batch = 1;
  args.max_q_len = args.max_kv_len = 100;
  assert_int_equal(plan_for(&args).launch_count, 1);
  args.batch = 100;
  const cubinet_plan plan = plan_for(&args);
  assert_string_equal(role_of(&plan, 0), "schedule");
}

TEST(scales_of_tokens_take_a_prompt_to_another_hopper_kernel) {
  cubinet_attention_args args = usual_request();
  args.kv_dtype = CUBINET_E4M3;
  args.max_q_len = 1000;
  cubinet_plan plan;
  if (match_on(&args, model_of(90), &plan) != CUBINET_OK)
    skip();
  const cubinet_kernel usual = main_kernel(&plan);
  if (kernel_capability(&usual) != 90)
    skip();
  assert_false(usual.features & CUBINET_KERNEL_PORTABLE);
  args.v.scale_mode = CUBINET_SCALE_PER_TOKEN;
  assert_ok(match_on(&args, model_of(90), &plan));
  assert_false(main_kernel(&plan).features & CUBINET_KERNEL_PORTABLE);
  args.kernel_name = usual.name;
  assert_refused(match_on(&args, model_of(90), &plan), CUBINET_UNSUPPORTED, "scale_mode");
}

TEST(every_target_serves_every_format) {
  static const int dims[][2] = {{64, 64}, {96, 96}, {128, 128}, {192, 128}, {256, 256}, {512, 512}};
  static const int queries[] = {1, 3, 16, 700};
  for (int i = 0, last_sm = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    const cubinet_device device = model_of(kernel_capability(&kernel));
    for (int n = 0; n < 2 * 4 * 6 * 4 * 128 && device.sm != last_sm; ++n) {
      cubinet_attention_args args = usual_request();
      args.dtype = n % 2 ? CUBINET_BF16 : CUBINET_FP16;
      args.kv_dtype =
          (cubinet_dtype[]){args.dtype, CUBINET_INT8, CUBINET_E4M3, CUBINET_INT4}[n / 2 % 4];
      args.head_dim = dims[n / 8 % 6][0];
      args.head_dim_v = dims[n / 8 % 6][1];
      args.max_q_len = queries[n / 48 % 4];
      args.q_heads = args.kv_heads * (1 + n / 192);
      if (args.kv_dtype != CUBINET_INT4 || args.head_dim <= 256)
        assert_ok(match_on(&args, device, &(cubinet_plan){0}));
    }
    last_sm = device.sm;
  }
}

static cubinet_attention_args latent_request(void) {
  cubinet_attention_args args = usual_request();
  args.flags = CUBINET_ATTENTION_LATENT;
  args.kv_heads = 1;
  args.head_dim = 576;
  args.head_dim_v = 512;
  args.v = (cubinet_cache){0};
  return args;
}

TEST(every_target_has_latent_kernels) {
  for (int i = 0, last_sm = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    const cubinet_device device = model_of(kernel_capability(&kernel));
    for (int n = 0; n < 2 * 2 * 8 * 128 && device.sm != last_sm; ++n) {
      cubinet_attention_args args = latent_request();
      cubinet_plan plan;
      args.dtype = n % 2 ? CUBINET_BF16 : CUBINET_FP16;
      args.kv_dtype = n / 2 % 2 ? CUBINET_E4M3 : args.dtype;
      args.max_q_len = 1 + n / 4 % 8;
      args.q_heads = 1 + n / 32;
      assert_ok(match_on(&args, device, &plan));
      assert_string_equal(role_of(&plan, 0), "latent");
    }
    last_sm = device.sm;
  }
}

TEST(ragged_drafts_leave_a_latent_grid_narrow) {
  cubinet_attention_args args = latent_request();
  const uint32_t for_one_query = plan_for(&args).launches[0].grid[0];
  args.max_q_len = 8;
  assert_true(plan_for(&args).launches[0].grid[0] > for_one_query);
  args.q_offsets = args.kv_lens;
  args.q_count = 20;
  assert_int_equal(plan_for(&args).launches[0].grid[0], for_one_query);
}

TEST(latent_kernels_take_prompts_unless_the_call_is_vast) {
  cubinet_attention_args args = latent_request();
  args.max_q_len = 500;
  args.max_kv_len = 4096;
  cubinet_plan plan = plan_for(&args);
  assert_string_equal(role_of(&plan, 0), "latent");
  assert_in_range(plan.launches[0].grid[0], 5, 8);
  args.batch = 4096;
  args.max_kv_len = 163840;
  plan = plan_for(&args);
  assert_string_equal(role_of(&plan, plan.main_launch), "append");
}

TEST(latent_refusals_name_the_field) {
  cubinet_attention_args args = latent_request();
  const cubinet_plan plan = plan_for(&args);
  args.kv_heads = 2;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "kv_heads 2");
  args = latent_request();
  args.head_dim = 192;
  assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "head_dim_v is 512");
  args = latent_request();
  args.v.token_stride = 512;
  assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "v differs from k");
  args = latent_request();
  args.kv_dtype = CUBINET_INT8;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "kv_dtype int8");
  args = latent_request();
  args.kernel_name = kernel_at(plan.launches[0].kernel).name;
  args.flags = 0;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "latent 0");
}

TEST(a_window_bounds_the_plan) {
  cubinet_attention_args args = usual_request();
  args.max_kv_len = 131072;
  args.window = 128;
  assert_int_equal(plan_for(&args).launch_count, 1);
}

TEST(only_split_requests_are_combined) {
  cubinet_attention_args args = usual_request();
  args.batch = 1;
  assert_int_equal(plan_for(&args).launch_count, 2);
  const uint32_t shares = plan_for(&args).launches[0].grid[2];
  args.sm_budget = 8;
  assert_true(plan_for(&args).launches[0].grid[2] < shares);
  args.max_kv_len = 32;
  assert_int_equal(plan_for(&args).launch_count, 1);
  args.batch = 0;
  assert_int_equal(plan_for(&args).launch_count, 0);
}

TEST(refusals_name_the_field_and_what_is_accepted) {
  cubinet_attention_args args = usual_request();
  args.head_dim = 7;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "head_dim 7");
  assert_contains(cubinet_last_error(), "accepted: 8 to 512 in steps of 8");
  args = usual_request();
  args.q_heads = 8 * 129;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "q_per_kv 129");
  assert_contains(cubinet_last_error(), "accepted: 1 to 128");
  args = usual_request();
  args.kv_dtype = CUBINET_INT4;
  args.head_dim = 512;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "head_dim 512 (with kv_dtype int4");
  assert_contains(cubinet_last_error(), "accepted: 32 to 256 in steps of 32");
}

static float cost_of_others(const KernelRow *row, const void *favourite) {
  return row != favourite ? 1 : 0;
}

TEST(the_cheapest_row_wins_whatever_its_target) {
  const MergeRequest request = {.dtype = CUBINET_FP16, .head_dim = 64};
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    const cubinet_device device =
        model_of(kernel_capability(&kernel) == 80 ? 89 : kernel_capability(&kernel));
    const KernelQuery query = {"merge", "merge", &request, .cost = cost_of_others,
                               .work = &kernel_table.rows[i]};
    assert_int_equal(find_kernel(&query, &device) == query.work,
                     strncmp(kernel.name, "merge_fp16", 10) == 0);
  }
}

TEST(a_kernel_can_be_forced) {
  cubinet_attention_args args = usual_request();
  args.q_heads = 128;
  const cubinet_plan wide = plan_for(&args);
  args = usual_request();
  args.kernel_name = kernel_at(wide.launches[0].kernel).name;
  assert_int_equal(plan_for(&args).launches[0].kernel, wide.launches[0].kernel);
  assert_refused(match_on(&args, model_of(75), &(cubinet_plan){0}), CUBINET_UNSUPPORTED_DEVICE,
                 args.kernel_name);
  args.head_dim = 256;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "head_dim 256");
  args.kernel_name = kernel_at(wide.launches[1].kernel).name;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "combine");
  args.kernel_name = "100%s";
  assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "\"100%s\"");
}
