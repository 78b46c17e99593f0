/* Sparse attention: what its calls refuse, and how they plan. */
#include "unit/unit.h"

static void *const aligned = (void *)0x1000, *const other = (void *)0x2000;

static cubinet_attention_args usual_lists(int context) {
  return (cubinet_attention_args){.size = sizeof(cubinet_attention_args),
                                  .flags = CUBINET_ATTENTION_LATENT,
                                  .dtype = CUBINET_BF16,
                                  .kv_dtype = CUBINET_E4M3,
                                  .batch = 32,
                                  .q_heads = 16,
                                  .kv_heads = 1,
                                  .head_dim = 576,
                                  .head_dim_v = 512,
                                  .max_kv_len = context,
                                  .page_size = 64,
                                  .page_count = 1 << 20,
                                  .selected = aligned,
                                  .selected_count = 2048,
                                  .row_format = CUBINET_ROWS_MLA};
}

static cubinet_status match_lists(const cubinet_attention_args *args) {
  const cubinet_device device = served_device();
  return cubinet_attention_match(args, &device, &(cubinet_plan){.size = sizeof(cubinet_plan)});
}

TEST(attention_names_what_it_refuses_of_lists) {
  cubinet_attention_args args = usual_lists(4096);
  assert_changed(match_lists, selected_count, 0, INVALID_ARGUMENT);
  assert_changed(match_lists, selected_block, 1 << 20, INVALID_ARGUMENT);
  assert_changed(match_lists, selected_token_stride, 100, INVALID_ARGUMENT);
  assert_changed(match_lists, row_format, CUBINET_ROWS_V4, UNSUPPORTED);
  assert_changed(match_lists, row_format, CUBINET_ROWS_INDEX, INVALID_ARGUMENT);
  assert_changed(match_lists, k.page_stride, 36864, INVALID_ARGUMENT);
  assert_changed(match_lists, k.token_stride, 656, INVALID_ARGUMENT);
  assert_changed(match_lists, second_page_size, 4, INVALID_ARGUMENT);
  assert_changed(match_lists, alibi_slopes, aligned, UNSUPPORTED);
}

TEST(the_plan_for_lists_does_not_depend_on_the_context) {
  const cubinet_device device = served_device();
  cubinet_plan plans[2] = {{.size = sizeof(cubinet_plan)}, {.size = sizeof(cubinet_plan)}};
  for (int i = 0; i < 2; ++i) {
    const cubinet_attention_args args = usual_lists(i == 0 ? 4096 : 1 << 20);
    assert_ok(cubinet_attention_match(&args, &device, &plans[i]));
  }
  assert_int_equal(plans[0].workspace_bytes, plans[1].workspace_bytes);
  assert_memory_equal(plans[0].launches, plans[1].launches, sizeof plans[0].launches);
}

TEST(each_of_very_many_lists_gets_its_own_blocks) {
  const cubinet_device device = served_device();
  cubinet_attention_args args = usual_lists(8192);
  cubinet_plan plan = {.size = sizeof plan};
  args.batch = 8192;
  assert_ok(cubinet_attention_match(&args, &device, &plan));
  assert_int_equal(plan.launch_count, 2);
  assert_int_equal(plan.launches[plan.main_launch].grid[2], args.batch);
}

static cubinet_select_keys_args usual_indexer(int queries, int context) {
  return (cubinet_select_keys_args){.size = sizeof(cubinet_select_keys_args),
                                    .dtype = CUBINET_E4M3,
                                    .batch = 1,
                                    .q_heads = 64,
                                    .head_dim = 128,
                                    .max_q_len = queries,
                                    .max_kv_len = context,
                                    .q = aligned,
                                    .k = {aligned, .page_table = aligned},
                                    .row_format = CUBINET_ROWS_INDEX,
                                    .page_size = 64,
                                    .page_count = 100,
                                    .kv_lens = aligned,
                                    .selected = other,
                                    .selected_count = 2048};
}

static cubinet_status launch_indexer(const cubinet_select_keys_args *args) {
  return cubinet_select_keys(args, NULL);
}

TEST(select_keys_names_what_it_refuses) {
  cubinet_select_keys_args args = usual_indexer(1, 4096);
  assert_changed(launch_indexer, selected_count, 0, INVALID_ARGUMENT);
  assert_changed(launch_indexer, block, 24, UNSUPPORTED);
  assert_changed(launch_indexer, max_kv_len, 1 << 25, INVALID_ARGUMENT);
  assert_changed(launch_indexer, row_format, CUBINET_ROWS_MLA, INVALID_ARGUMENT);
  assert_changed(launch_indexer, scores_stride, 4096, INVALID_ARGUMENT);
  assert_changed(launch_indexer, selected, NULL, INVALID_ARGUMENT);
  assert_changed(launch_indexer, kv_lens, NULL, INVALID_ARGUMENT);
  assert_changed(launch_indexer, q, NULL, INVALID_ARGUMENT);
}

TEST(the_workspace_of_select_keys_covers_smaller_calls_and_stays_under_a_gigabyte) {
  const cubinet_device device = served_device();
  for (int context = 1 << 24; context > 0; context /= 7) {
    cubinet_select_keys_args args = usual_indexer(1 << 20, context);
    size_t bound = 0;
    assert_ok(cubinet_select_keys_workspace(&args, &device, &bound));
    assert_true(bound < 1000000000);
    for (; args.max_q_len > 0 && args.max_kv_len > 0; args.max_q_len /= 3, --args.max_kv_len) {
      cubinet_plan plan = {.size = sizeof plan};
      assert_ok(cubinet_select_keys_match(&args, &device, &plan));
      assert_true(plan.workspace_bytes <= bound);
    }
  }
}

static cubinet_status launch_write(const cubinet_write_rows_args *args) {
  return cubinet_write_rows(args, NULL);
}

TEST(write_rows_names_what_it_refuses) {
  cubinet_write_rows_args args = {.size = sizeof args,
                                  .dtype = CUBINET_BF16,
                                  .row_format = CUBINET_ROWS_INDEX,
                                  .m = 4,
                                  .page_size = 64,
                                  .x = aligned,
                                  .slots = aligned,
                                  .cache = other,
                                  .page_count = 2};
  assert_changed(launch_write, row_format, 0, INVALID_ARGUMENT);
  assert_changed(launch_write, x_rope, aligned, INVALID_ARGUMENT);
  assert_changed(launch_write, x_stride, 120, INVALID_ARGUMENT);
  assert_changed(launch_write, page_stride, 8192, INVALID_ARGUMENT);
  assert_changed(launch_write, page_count, INT32_MAX, INVALID_ARGUMENT);
  assert_changed(launch_write, slots, NULL, INVALID_ARGUMENT);
}
