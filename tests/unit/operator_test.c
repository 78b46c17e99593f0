/* Bad arguments to the cache write and the merge get a status, and a message that names the field.
 */
#include <math.h>

#include "unit/unit.h"

static void *const aligned = (void *)0x1000, *const odd = (void *)0x1002;

static cubinet_cache_write_args usual_write(void) {
  const cubinet_projection input = {aligned};
  return (cubinet_cache_write_args){.size = sizeof(cubinet_cache_write_args),
                                    .dtype = CUBINET_BF16,
                                    .q_heads = 32,
                                    .kv_heads = 8,
                                    .head_dim = 128,
                                    .page_size = 16,
                                    .page_count = 100,
                                    .q_count = 7,
                                    .new_q = input,
                                    .new_k = input,
                                    .new_v = input,
                                    .q = aligned,
                                    .k.data = aligned,
                                    .v.data = aligned,
                                    .slots = aligned,
                                    .positions = aligned,
                                    .rope_dim = 64,
                                    .rope_theta = 1e4F};
}

static cubinet_status match_write(const cubinet_cache_write_args *args) {
  const cubinet_device device = served_device();
  return cubinet_cache_write_match(args, &device, &(cubinet_plan){.size = sizeof(cubinet_plan)});
}

static cubinet_status launch_write(const cubinet_cache_write_args *args) {
  return cubinet_cache_write(args, NULL);
}

TEST(a_write_needs_a_shape_and_its_memory) {
  cubinet_cache_write_args args = usual_write();
  assert_ok(match_write(&args));
  assert_changed(match_write, size, 16, INVALID_ARGUMENT);
  assert_changed(match_write, flags, 1U << 30, UNSUPPORTED);
  assert_changed(match_write, kv_dtype, CUBINET_FP16, UNSUPPORTED);
  assert_changed(match_write, head_dim, 100, UNSUPPORTED);
  assert_changed(match_write, head_dim_v, 584, UNSUPPORTED);
  assert_changed(match_write, kv_heads, 0, INVALID_ARGUMENT);
  assert_changed(match_write, q_heads, 0, INVALID_ARGUMENT);
  assert_changed(match_write, q_count, INT64_MAX, INVALID_ARGUMENT);
  assert_changed(match_write, new_k.token_stride, 1028, INVALID_ARGUMENT);
  assert_changed(match_write, norm_epsilon, -1, INVALID_ARGUMENT);
  assert_changed(launch_write, page_count, 0, INVALID_ARGUMENT);
  assert_changed(launch_write, q, NULL, INVALID_ARGUMENT);
  assert_changed(launch_write, new_v.data, NULL, INVALID_ARGUMENT);
  assert_changed(launch_write, new_q.bias, odd, INVALID_ARGUMENT);
  assert_changed(launch_write, k.data, odd, INVALID_ARGUMENT);
  assert_changed(launch_write, slots, odd, INVALID_ARGUMENT);
}

TEST(a_write_has_one_way_to_place_and_to_turn) {
  cubinet_cache_write_args args = usual_write();
  assert_changed(match_write, kv_lens, aligned, INVALID_ARGUMENT);
  assert_changed(match_write, v.page_table, aligned, INVALID_ARGUMENT);
  assert_changed(match_write, page_size, 0, INVALID_ARGUMENT);
  assert_changed(match_write, slot_count, -1, INVALID_ARGUMENT);
  assert_changed(match_write, slot_count, (int32_t)args.q_count + 1, INVALID_ARGUMENT);
  assert_changed(launch_write, positions, NULL, INVALID_ARGUMENT);
  assert_changed(match_write, rope_dim, 63, INVALID_ARGUMENT);
  assert_changed(match_write, rope_dim, 130, INVALID_ARGUMENT);
  assert_changed(match_write, rope_dim, 0, INVALID_ARGUMENT);
  assert_changed(match_write, rope_theta, 0, INVALID_ARGUMENT);
  assert_changed(match_write, rope_scale, NAN, INVALID_ARGUMENT);
  assert_changed(match_write, rope_cos, aligned, INVALID_ARGUMENT);
  args.rope_theta = 0;
  args.rope_cos = args.rope_sin = aligned;
  args.rope_table_rows = 10;
  assert_changed(match_write, rope_table_rows, 0, INVALID_ARGUMENT);
  assert_changed(match_write, rope_table_stride, 31, INVALID_ARGUMENT);
  assert_changed(match_write, rope_dtype, CUBINET_INT8, INVALID_ARGUMENT);
  assert_changed(launch_write, rope_sin, NULL, INVALID_ARGUMENT);
  args.flags = CUBINET_CACHE_WRITE_INT32_INPUT;
  assert_refused(launch_write(&args), CUBINET_INVALID_ARGUMENT, "in place");
  args.q_count = 0;
  assert_ok(launch_write(&args));
}

TEST(a_latent_write_has_one_input_or_two) {
  cubinet_cache_write_args args = usual_write();
  args.flags = CUBINET_CACHE_WRITE_LATENT;
  args.kv_heads = 1;
  args.head_dim = 576;
  args.head_dim_v = 512;
  assert_ok(match_write(&args));
  assert_changed(match_write, kv_heads, 2, UNSUPPORTED);
  assert_changed(match_write, head_dim_v, 576, INVALID_ARGUMENT);
  assert_changed(match_write, new_k.norm_weights, aligned, INVALID_ARGUMENT);
  args.new_v.data = NULL;
  args.new_k.norm_weights = aligned;
  assert_ok(match_write(&args));
  args.new_v.bias = aligned;
  assert_refused(match_write(&args), CUBINET_INVALID_ARGUMENT, "new_v is set");
}

static cubinet_status match_merge(const cubinet_merge_args *args) {
  const cubinet_device device = served_device();
  return cubinet_merge_match(args, &device, &(cubinet_plan){.size = sizeof(cubinet_plan)});
}

TEST(a_merge_needs_a_shape_and_parts) {
  cubinet_merge_args args = {sizeof args,   .dtype = CUBINET_FP16, .part_count = 2,
                             .q_heads = 32, .head_dim = 128,       .q_count = 4};
  assert_ok(match_merge(&args));
  assert_changed(match_merge, flags, 2, UNSUPPORTED);
  assert_changed(match_merge, dtype, CUBINET_E4M3, INVALID_ARGUMENT);
  assert_changed(match_merge, head_dim, 12, UNSUPPORTED);
  assert_changed(match_merge, q_count, 1 << 29, INVALID_ARGUMENT);
  assert_changed(match_merge, q_count, INT64_MAX, INVALID_ARGUMENT);
  assert_changed(match_merge, part_count, 0, INVALID_ARGUMENT);
  assert_changed(match_merge, part_count, 17, INVALID_ARGUMENT);
  assert_refused(cubinet_merge(&args, NULL), CUBINET_INVALID_ARGUMENT, "result.out");
  args.result.out = usual_request().out;
  assert_refused(cubinet_merge(&args, NULL), CUBINET_INVALID_ARGUMENT, "parts");
  args.q_count = 0;
  assert_ok(cubinet_merge(&args, NULL));
}
