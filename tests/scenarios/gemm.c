/* Linear layers as a runtime uses them, and misuses them. */
#include <stdlib.h>
#include <string.h>

#include "check/gemm/case.h"
#include "scenarios/scenario.h"

static GemmCase make_layer(GemmSpec spec) {
  GemmCase test;
  EXPECT(create_gemm_case(&test, &spec, &draws, verdict));
  return test;
}

static GemmSpec int4_spec(void) {
  return (GemmSpec){CUBINET_FP16, 0, CUBINET_INT4, 3, 72, 256, CUBINET_LAYOUT_GPTQ, 128};
}

static void expect_verified(const GemmCase *test) {
  verify_gemm_case(test, verdict);
  EXPECT(verdict->outcome == PASSED);
}

/* The caller frees it. */
static uint16_t *read_result(const GemmCase *test) {
  uint16_t *y = allocate(test->y.bytes, 1);
  GPU_CALL(cuMemcpyDtoH_v2, y, test->y.device, test->y.bytes);
  return y;
}

/* Shards that leave partial tiles and groups, with the library's own choice. */
SCENARIO("gemm/shards", shards, OPEN_GPU) {
  static const int shapes[][2] = {{464, 232}, {64, 10944}, {128, 64}}, tokens[] = {1, 7, 33};
  for (int i = 0; i < 2 * COUNT(shapes) * COUNT(tokens); ++i) {
    const int *shape = shapes[i / 2 % COUNT(shapes)];
    GemmSpec spec = i % 2 == 0 ? int4_spec() : (GemmSpec){CUBINET_FP16, CUBINET_E4M3, CUBINET_E4M3};
    spec.m = tokens[i / 2 / COUNT(shapes)];
    spec.n = shape[0];
    spec.k = shape[1];
    run_gemm_case(&spec, &draws, verdict);
  }
}

/* Sums in 16 bits would stop growing at 2048. */
SCENARIO("gemm/long-sums", long_sums_keep_growing, OPEN_GPU) {
  for (int m = 1; m <= 32; m *= 4) {
    GemmCase test = make_layer((GemmSpec){CUBINET_FP16, 0, CUBINET_INT4, m, 16, 10944});
    fill_device(&test.codes, 0x11);
    set_values(&test.scales, CUBINET_FP16, 0, 16, 1);
    set_values(&test.x, CUBINET_FP16, 0, (size_t)m * 10944, 1);
    upload(&test.scales);
    upload(&test.x);
    EXPECT(cubinet_pack(&test.pack, gpu.stream) == CUBINET_OK);
    launch_gemm_case(&test, verdict);
    uint16_t *y = read_result(&test);
    for (int i = 0; i < 16 * m; ++i)
      EXPECT(y[i] == 0x7158); /* 10944 */
    free(y);
    destroy_gemm_case(&test);
  }
}

/* All terms have one sign and full significands, so truncation would add up. */
SCENARIO("gemm/very-long-sums", very_long_sums, OPEN_GPU) {
  enum { K = 1 << 19 };
  GemmCase test = make_layer((GemmSpec){CUBINET_FP16, 0, CUBINET_INT8, 17, 8, K, .sm_budget = 1});
  memset(test.codes.host, 0x55, test.codes.period);
  Palette palette;
  mix_biased_palette(&palette, CUBINET_FP16, 1, &draws);
  paint(&test.x, &palette, 0, test.x.period / 2, &draws);
  upload(&test.codes);
  upload(&test.x);
  EXPECT(cubinet_pack(&test.pack, gpu.stream) == CUBINET_OK);
  launch_gemm_case(&test, verdict);
  expect_verified(&test);
  test.args.k_parts = 2;
  EXPECT(cubinet_gemm(&test.args, gpu.stream) == CUBINET_UNSUPPORTED && error_names("k_parts"));
  destroy_gemm_case(&test);
}

static void expect_all(const GemmCase *test, uint16_t mask, uint16_t least) {
  uint16_t *y = read_result(test);
  for (size_t i = 0; i < test->y.bytes / 2; ++i)
    EXPECT((y[i] & mask) >= least);
  free(y);
}

SCENARIO("gemm/refusals", refusals_touch_nothing, OPEN_GPU) {
  GemmSpec spec = int4_spec();
  spec.k_parts = 2;
  spec.portable = true;
  GemmCase test = make_layer(spec);
  cubinet_gemm_args args = test.args;
  args.workspace_bytes -= 1;
  EXPECT(cubinet_gemm(&args, gpu.stream) == CUBINET_WORKSPACE_TOO_SMALL);
  args = test.args;
  args.n = 64;
  EXPECT(cubinet_gemm(&args, gpu.stream) == CUBINET_INVALID_ARGUMENT && error_names("72 x 256"));
  args = test.args;
  args.w_packing += UINT64_C(1) << 59;
  EXPECT(cubinet_gemm(&args, gpu.stream) == CUBINET_INVALID_ARGUMENT &&
         error_names("stands for layout version"));
  expect_all(&test, 0xffff, 0xffff);
  destroy_gemm_case(&test);
}

/* The host cannot see into the buffer without waiting, so the kernels look. */
SCENARIO("gemm/another-layers-buffer", another_layers_buffer, OPEN_GPU) {
  GemmSpec wider = int4_spec();
  wider.n = 128;
  GemmCase other = make_layer(wider);
  for (int m = 1; m <= 64; m *= 4) {
    GemmSpec spec = int4_spec();
    spec.m = m;
    GemmCase test = make_layer(spec);
    EXPECT(cubinet_gemm_validate(&test.args, gpu.stream) == CUBINET_OK);
    test.args.w = other.args.w;
    EXPECT(cubinet_gemm_validate(&test.args, gpu.stream) == CUBINET_INVALID_ARGUMENT &&
           error_names("128 x 256"));
    fill_device(&test.y, 0);
    launch_gemm_case(&test, verdict);
    expect_all(&test, 0x7fff, 0x7c01); /* NaN */
    destroy_gemm_case(&test);
  }
  destroy_gemm_case(&other);
}

SCENARIO("gemm/bad-group-index", bad_group_index, OPEN_GPU) {
  GemmSpec spec = int4_spec();
  spec.shuffled = true;
  GemmCase test = make_layer(spec);
  int32_t *groups = (int32_t *)test.group_index.host;
  const int32_t own = groups[5];
  groups[5] = 2;
  upload(&test.group_index);
  EXPECT(cubinet_pack(&test.pack, gpu.stream) == CUBINET_INVALID_ARGUMENT &&
         error_names("group_index[5]"));
  groups[5] = 1 - own;
  upload(&test.group_index);
  EXPECT(cubinet_pack(&test.pack, gpu.stream) == CUBINET_UNSUPPORTED && error_names("group 0"));
  groups[5] = own;
  launch_gemm_case(&test, verdict);
  expect_verified(&test);
  destroy_gemm_case(&test);
}

SCENARIO("gemm/moved-buffer", moved_buffer, OPEN_GPU) {
  GemmSpec spec = int4_spec();
  spec.shuffled = true;
  GemmCase test = make_layer(spec);
  Buffer moved = create_scratch(test.packed.bytes);
  GPU_CALL(cuMemcpyDtoD_v2, moved.device, test.packed.device, moved.bytes);
  fill_device(&test.packed, POISON);
  test.args.w = device_pointer(&moved, 0);
  launch_gemm_case(&test, verdict);
  expect_verified(&test);
  destroy_buffer(&moved);
  destroy_gemm_case(&test);
}

/* With all three launches, and on Hopper with a cluster. */
SCENARIO("gemm/graph", graph_replay, OPEN_GPU) {
  GemmSpec spec = int4_spec();
  spec.m = 40;
  spec.input_scales = true;
  spec.k_parts = 2;
  GemmCase test = make_layer(spec);
  begin_capture();
  launch_gemm_case(&test, verdict);
  DriverGraphExec graph = end_capture();
  for (int replay = 0; replay < 2; ++replay) {
    set_values(&test.x, CUBINET_FP16, 0, 1000, replay - 0.25);
    upload(&test.x);
    GPU_CALL(cuGraphLaunch, graph, gpu.stream);
    expect_verified(&test);
  }
  GPU_CALL(cuGraphExecDestroy, graph);
  destroy_gemm_case(&test);
}

/* The second layer of each pair reuses the first one's plan, with tensor maps of its own. */
SCENARIO("gemm/layers", layers, OPEN_GPU) {
  for (int turn = 0; turn < 4; ++turn) {
    const bool is_fp8 = turn % 2 != 0;
    const GemmSpec spec = {CUBINET_BF16,
                           is_fp8 ? CUBINET_E4M3 : 0,
                           is_fp8 ? CUBINET_E4M3 : CUBINET_INT4,
                           .m = turn < 2 ? 3 : 300,
                           .n = 1024,
                           .k = 512,
                           .bias = true,
                           .input_scales = !is_fp8};
    GemmCase tests[2];
    for (int i = 0; i < COUNT(tests); ++i)
      EXPECT(create_gemm_case(&tests[i], &spec, &draws, verdict));
    for (int i = 0; i < COUNT(tests); ++i) {
      launch_gemm_case(&tests[i], verdict);
      verify_gemm_case(&tests[i], verdict);
      destroy_gemm_case(&tests[i]);
    }
  }
  EXPECT(verdict->outcome == PASSED);
}
