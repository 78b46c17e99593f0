/* Bad arguments get a status, and a message that names the field. */
#include <dlfcn.h>
#include <math.h>

#include "unit/unit.h"

static cubinet_status launch(const cubinet_attention_args *args) {
  return cubinet_attention(args, NULL);
}

/* Changes one field of `request`. */
#define assert_field_refused(call, request, field, value, status)                                  \
  do {                                                                                             \
    cubinet_attention_args changed = request;                                                      \
    changed.field = value;                                                                         \
    assert_refused(call(&changed), status, #field);                                                \
  } while (0)

#define assert_invalid(call, field, value)                                                         \
  assert_field_refused(call, usual_request(), field, value, CUBINET_INVALID_ARGUMENT)

#define assert_unsupported(field, value)                                                           \
  assert_field_refused(match_request, usual_request(), field, value, CUBINET_UNSUPPORTED)

static void *const aligned = (void *)0x1000, *const odd = (void *)0x1002,
                   *const by_eight = (void *)0x1008;

TEST(shapes_must_make_sense) {
  assert_invalid(launch, dtype, 0);
  assert_invalid(launch, dtype, CUBINET_INT8);
  assert_invalid(launch, kv_dtype, 77);
  assert_invalid(launch, out_dtype, -1);
  assert_invalid(launch, batch, -1);
  assert_invalid(launch, q_heads, 0);
  assert_invalid(launch, q_heads, 30);
  assert_invalid(launch, kv_heads, 0);
  assert_invalid(launch, head_dim, 0);
  assert_invalid(launch, head_dim_v, -8);
  assert_invalid(launch, max_kv_len, 0);
  assert_invalid(launch, page_size, -16);
  assert_invalid(launch, page_count, 0);
  assert_invalid(launch, sm_budget, -1);
  assert_invalid(launch, softmax_scale, NAN);
  assert_invalid(launch, window, -1);
  assert_invalid(launch, chunk, -1);
  assert_invalid(launch, soft_cap, -30);
  assert_invalid(launch, soft_cap, INFINITY);
  assert_refused(launch(NULL), CUBINET_INVALID_ARGUMENT, "null");
}

TEST(pointers_must_be_set_and_aligned) {
  assert_invalid(launch, q, NULL);
  assert_invalid(launch, out, NULL);
  assert_invalid(launch, k.data, NULL);
  assert_invalid(launch, v.data, NULL);
  assert_invalid(launch, kv_lens, NULL);
  assert_invalid(launch, k.page_table, NULL);
  assert_invalid(launch, q, by_eight);
  assert_invalid(launch, out, by_eight);
  assert_invalid(launch, k.data, by_eight);
  assert_invalid(launch, v.data, by_eight);
  assert_invalid(launch, workspace, by_eight);
  assert_invalid(launch, lse, odd);
  assert_invalid(launch, kv_lens, odd);
  assert_invalid(launch, v.page_table, odd);
  assert_invalid(launch, first_keys, odd);
  assert_invalid(launch, first_positions, odd);
  assert_invalid(launch, alibi_slopes, odd);
  assert_invalid(launch, sinks, odd);
  assert_invalid(launch, page_size, 0);
}

TEST(strides_must_be_whole_and_aligned) {
  cubinet_attention_args args = usual_request();
  args.q_token_stride = args.out_token_stride = 4096;
  args.q_head_stride = args.out_head_stride = 128;
  args.k = args.v = (cubinet_cache){.page_stride = 16384, .token_stride = 1024, .head_stride = 128};
  assert_ok(match_request(&args));
  assert_field_refused(match_request, args, q_token_stride, 4100, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(match_request, args, out_head_stride, 64, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(match_request, args, k.token_stride, 0, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(match_request, args, v.page_stride, -16384, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(match_request, args, page_table_stride, 255, CUBINET_INVALID_ARGUMENT);
  args.kv_dtype = CUBINET_E4M3;
  assert_field_refused(match_request, args, v.head_stride, 136, CUBINET_INVALID_ARGUMENT);
}

TEST(scales_must_suit_the_cache) {
  assert_invalid(launch, k.scales, aligned);
  assert_invalid(launch, v.scale_mode, CUBINET_SCALE_PER_HEAD);
  cubinet_attention_args args = usual_request();
  args.kv_dtype = CUBINET_INT8;
  assert_field_refused(launch, args, k.scale_mode, 4, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, k.zero_points, aligned, CUBINET_UNSUPPORTED);
  assert_field_refused(launch, args, v.scale_token_stride, 1, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, v.scales, odd, CUBINET_INVALID_ARGUMENT);
  args.v.scale_mode = CUBINET_SCALE_PER_HEAD;
  assert_refused(launch(&args), CUBINET_INVALID_ARGUMENT, "v.scales");
  args.v.scale_mode = CUBINET_SCALE_PER_CHANNEL;
  assert_field_refused(launch, args, v.scales, by_eight, CUBINET_INVALID_ARGUMENT);
  args.kv_dtype = CUBINET_INT4;
  assert_field_refused(launch, args, k.scale_mode, CUBINET_SCALE_PER_TOKEN, CUBINET_UNSUPPORTED);
}

TEST(there_is_one_way_to_find_keys) {
  assert_invalid(launch, kv_offsets, aligned);
  assert_invalid(launch, page_table_size, 8);
  cubinet_attention_args args = usual_request();
  args.page_table_offsets = aligned;
  assert_refused(launch(&args), CUBINET_INVALID_ARGUMENT, "page_table_size");
  args.page_table_size = 100;
  assert_ok(match_request(&args));
  assert_field_refused(launch, args, page_table_rows, aligned, CUBINET_UNSUPPORTED);
  assert_field_refused(launch, args, page_table_stride, 256, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, page_size, 0, CUBINET_INVALID_ARGUMENT);

  args = usual_request();
  args.page_size = 0;
  args.k.page_table = NULL;
  args.kv_offsets = aligned;
  assert_field_refused(launch, args, page_count, 0, CUBINET_INVALID_ARGUMENT);
}

#define assert_flag_invalid(flag, text)                                                            \
  do {                                                                                             \
    cubinet_attention_args flagged = usual_request();                                              \
    flagged.flags |= CUBINET_ATTENTION_##flag;                                                     \
    assert_refused(launch(&flagged), CUBINET_INVALID_ARGUMENT, text);                              \
  } while (0)

TEST(a_setting_needs_its_option) {
  assert_invalid(launch, spans, aligned);
  assert_invalid(launch, span_count, 1);
  assert_invalid(launch, span_window, 8);
  assert_invalid(launch, span_lookahead, 8);
  assert_invalid(launch, alibi_stride, 32);
  assert_invalid(launch, sink_dtype, CUBINET_BF16);
  assert_invalid(launch, q_scales.head_stride, 1);
  assert_invalid(launch, out_scales.request_stride, 8);
  assert_invalid(launch, q_rope_head_stride, 64);
  assert_flag_invalid(SYMMETRIC_ALIBI, "alibi_slopes");
  assert_flag_invalid(OUT_SCALES_DIVIDE, "out_scales");
  assert_flag_invalid(CHUNKS_FROM_FIRST_KEY, "chunk is 0");
  assert_flag_invalid(INT64_ROWS, "page_table_rows");
}

TEST(masks_that_look_ahead_are_checked) {
  assert_invalid(launch, lookahead, -1);
  assert_invalid(launch, lookahead, 1 << 30);
  cubinet_attention_args args = usual_request();
  args.span_offsets = args.spans = aligned;
  args.span_count = 2;
  assert_ok(match_request(&args));
  assert_field_refused(launch, args, spans, NULL, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, span_count, -1, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, tree_mask, aligned, CUBINET_UNSUPPORTED);
  args = usual_request();
  args.tree_mask = aligned;
  assert_field_refused(launch, args, lookahead, 1, CUBINET_UNSUPPORTED);
  args.chunk = 64;
  args.flags |= CUBINET_ATTENTION_CHUNKS_FROM_FIRST_KEY;
  assert_refused(launch(&args), CUBINET_UNSUPPORTED, "tree_mask");
}

TEST(other_item_types_bring_their_alignment) {
  cubinet_attention_args args = usual_request();
  args.flags |= CUBINET_ATTENTION_INT64_KV_LENS;
  args.sinks = aligned;
  assert_field_refused(launch, args, kv_lens, (void *)0x1004, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, sink_dtype, CUBINET_E4M3, CUBINET_INVALID_ARGUMENT);
  args.sink_dtype = CUBINET_BF16;
  assert_field_refused(launch, args, sinks, (void *)0x1001, CUBINET_INVALID_ARGUMENT);
}

TEST(unserved_options_are_refused_by_name) {
  assert_unsupported(q_rope, aligned);
  assert_unsupported(out_dtype, CUBINET_FP16);
  assert_unsupported(out_dtype, CUBINET_INT4);
  assert_unsupported(flags, 1U << 20);
  assert_unsupported(k.zero_points, aligned);
}

TEST(queries_and_outputs_must_make_sense) {
  assert_invalid(launch, max_q_len, -1);
  assert_invalid(launch, q_count, 9);
  assert_invalid(launch, tree_mask, odd);
  assert_invalid(launch, tree_mask_stride, 1);
  assert_invalid(launch, out_scale, NAN);
  assert_invalid(launch, out_min, 1);
  assert_invalid(launch, out_shift, by_eight);
  assert_invalid(launch, out_smooth, by_eight);
  cubinet_attention_args args = usual_request();
  args.q_offsets = aligned;
  assert_refused(launch(&args), CUBINET_INVALID_ARGUMENT, "q_count");
  args.q_count = 33;
  args.tree_mask = aligned;
  assert_field_refused(launch, args, q_offsets, odd, CUBINET_INVALID_ARGUMENT);
  assert_field_refused(launch, args, tree_mask_stride, 1, CUBINET_INVALID_ARGUMENT);
}

TEST(devices_are_checked_too) {
  const cubinet_attention_args args = usual_request();
  cubinet_device device = served_device();
  assert_refused(cubinet_attention_workspace(&args, &device, NULL), CUBINET_INVALID_ARGUMENT,
                 "bytes");
  assert_refused(cubinet_attention_match(&args, &device, NULL), CUBINET_INVALID_ARGUMENT,
                 "cubinet_plan");
  device.sm_count = 0;
  assert_refused(match_on(&args, device, &(cubinet_plan){0}), CUBINET_INVALID_ARGUMENT, "sm_count");
  assert_refused(cubinet_device_model(9, &device), CUBINET_INVALID_ARGUMENT, "sm is 9");
}

TEST(an_empty_batch_needs_nothing) {
  const cubinet_attention_args args = {.size = sizeof args,
                                       .dtype = CUBINET_FP16,
                                       .q_heads = 1,
                                       .kv_heads = 1,
                                       .head_dim = 64,
                                       .max_kv_len = 1};
  assert_ok(launch(&args));
}

TEST(a_missing_driver_is_named) {
  if (dlopen("libcuda.so.1", RTLD_NOW) != NULL)
    skip();
  const cubinet_attention_args args = usual_request();
  assert_refused(launch(&args), CUBINET_NO_DRIVER, "libcuda.so.1");
  assert_refused(cubinet_preload(NULL, NULL), CUBINET_NO_DRIVER, "libcuda.so.1");
  assert_ok(cubinet_shutdown());
}
