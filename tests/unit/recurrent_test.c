/* Linear attention and its convolution: what they refuse, and how they plan. */
#include <math.h>

#include "unit/unit.h"

static void *const aligned = (void *)0x1000, *const other = (void *)0x2000,
                   *const odd = (void *)0x1002;

static cubinet_linear_attention_args usual_linear(int batch, int length) {
  return (cubinet_linear_attention_args){
      .size = sizeof(cubinet_linear_attention_args),
      .dtype = CUBINET_BF16,
      .heads = 32,
      .key_heads = 16,
      .head_dim = 128,
      .q = aligned,
      .k = aligned,
      .v = aligned,
      .out = other,
      .a = aligned,
      .b = aligned,
      .states = {.batch = batch, .tokens = batch * length, .pool = aligned, .slot_count = batch}};
}

static cubinet_plan plan_of(const cubinet_linear_attention_args *args) {
  const cubinet_device device = served_device();
  cubinet_plan plan = {.size = sizeof plan};
  assert_ok(cubinet_linear_attention_match(args, &device, &plan));
  return plan;
}

static cubinet_status match_linear(const cubinet_linear_attention_args *args) {
  const cubinet_device device = served_device();
  return cubinet_linear_attention_match(args, &device,
                                        &(cubinet_plan){.size = sizeof(cubinet_plan)});
}

static cubinet_status launch_linear(const cubinet_linear_attention_args *args) {
  return cubinet_linear_attention(args, NULL);
}

TEST(linear_attention_names_what_it_refuses) {
  cubinet_linear_attention_args args = usual_linear(4, 1);
  assert_changed(match_linear, flags, 128, UNSUPPORTED);
  assert_changed(match_linear, rule, 3, INVALID_ARGUMENT);
  assert_changed(match_linear, key_heads, 5, INVALID_ARGUMENT);
  assert_changed(match_linear, head_dim, 100, UNSUPPORTED);
  assert_changed(match_linear, head_dim, 264, UNSUPPORTED);
  assert_changed(match_linear, scale, NAN, INVALID_ARGUMENT);
  assert_changed(match_linear, d, aligned, INVALID_ARGUMENT);
  assert_changed(match_linear, dt_bias, aligned, INVALID_ARGUMENT);
  assert_changed(match_linear, q_token_stride, 2052, INVALID_ARGUMENT);
  assert_changed(match_linear, states.tokens, 5, INVALID_ARGUMENT);
  assert_changed(match_linear, states.slot_count, 0, INVALID_ARGUMENT);
  assert_changed(match_linear, states.slot_stride, INT64_MAX, INVALID_ARGUMENT);
  assert_changed(match_linear, states.first_saves, aligned, INVALID_ARGUMENT);
  assert_changed(match_linear, states.accepted, aligned, INVALID_ARGUMENT);
  assert_changed(match_linear, kernel_name, "absent", INVALID_ARGUMENT);
  assert_changed(launch_linear, out, aligned, INVALID_ARGUMENT);
  assert_changed(launch_linear, b, NULL, INVALID_ARGUMENT);
  assert_changed(launch_linear, states.pool, odd, INVALID_ARGUMENT);
}

TEST(decode_is_one_launch_without_a_workspace) {
  const cubinet_linear_attention_args args = usual_linear(64, 1);
  assert_int_equal(plan_of(&args).launch_count, 1);
  assert_int_equal(plan_of(&args).workspace_bytes, 0);
}

TEST(only_a_long_request_with_few_heads_is_cut_into_spans) {
  const int whole = served_device().sm == 90 ? 1 : 2; /* Hopper has one kernel for both jobs */
  cubinet_linear_attention_args args = usual_linear(32, 1024);
  assert_int_equal(plan_of(&args).launch_count, whole);
  args = usual_linear(1, 32768);
  args.heads = args.key_heads = 4;
  assert_int_equal(plan_of(&args).launch_count, 4);
  args.flags = CUBINET_LINEAR_ATTENTION_BATCH_INVARIANT;
  assert_int_equal(plan_of(&args).launch_count, whole);
}

TEST(a_queried_workspace_serves_smaller_batches) {
  const cubinet_device device = served_device();
  cubinet_linear_attention_args args = usual_linear(16, 1024);
  size_t bound = 0;
  args.heads = args.key_heads = 2;
  args.states.q_offsets = aligned;
  assert_ok(cubinet_linear_attention_workspace(&args, &device, &bound));
  for (args.states.batch = 1; args.states.batch <= 16; args.states.batch *= 2)
    for (args.states.tokens = 1; args.states.tokens <= 16384; args.states.tokens *= 2)
      assert_in_range(plan_of(&args).workspace_bytes, 0, bound);
}

static cubinet_status launch_conv(const cubinet_causal_conv_args *args) {
  return cubinet_causal_conv(args, NULL);
}

TEST(the_convolution_names_what_it_refuses) {
  cubinet_causal_conv_args args = {.size = sizeof args,
                                   .dtype = CUBINET_BF16,
                                   .channels = 64,
                                   .width = 4,
                                   .x = aligned,
                                   .out = other,
                                   .weights = aligned,
                                   .states = {.batch = 2, .tokens = 2}};
  assert_changed(launch_conv, channels, 60, UNSUPPORTED);
  assert_changed(launch_conv, width, 5, UNSUPPORTED);
  assert_changed(launch_conv, activation, CUBINET_ACTIVATION_RELU, UNSUPPORTED);
  assert_changed(launch_conv, state_len, 2, INVALID_ARGUMENT);
  assert_changed(launch_conv, x_stride, 68, INVALID_ARGUMENT);
  assert_changed(launch_conv, out, aligned, INVALID_ARGUMENT);
  assert_changed(launch_conv, states.slots, aligned, INVALID_ARGUMENT);
}
