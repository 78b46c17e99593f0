/* Checkpoints written out from the definitions of their layouts. Each is multiplied by the identity
 * on every kernel that serves it, and must give its weights back exactly. */
#include <stdlib.h>
#include <string.h>

#include "check/formats.h"
#include "cli/rows.h"
#include "scenarios/scenario.h"

typedef double Weight(int n, int k);

/* It stays there for as long as the scenario's process. */
static void *on_device(const void *data, size_t bytes) {
  const Buffer buffer = create_input(bytes);
  memcpy(buffer.host, data, bytes);
  upload(&buffer);
  free(buffer.host);
  return device_pointer(&buffer, 0);
}

#define ON_DEVICE(array) on_device(array, sizeof(array))

static void expect_columns(cubinet_gemm_args args, int first, Weight *weight) {
  const cubinet_dtype x_dtype = args.x_dtype != 0 ? args.x_dtype : args.dtype;
  const size_t m = (size_t)args.m, n = (size_t)args.n, k = (size_t)args.k;
  Buffer x = create_input(m * k * format_bits(x_dtype) / 8), y = create_output(2 * m * n);
  set_values(&x, x_dtype, 0, m * k, 0);
  for (size_t row = 0; row < m; ++row)
    set_values(&x, x_dtype, row * k + (size_t)first + row, 1, 1);
  upload(&x);
  EXPECT(cubinet_gemm_workspace(&args, NULL, &args.workspace_bytes) == CUBINET_OK);
  Buffer workspace = create_scratch(args.workspace_bytes);
  args.x = device_pointer(&x, 0);
  args.y = device_pointer(&y, 0);
  args.workspace = device_pointer(&workspace, 0);
  EXPECT(cubinet_gemm(&args, gpu.stream) == CUBINET_OK && download(&y));
  for (int i = 0; i < args.m * args.n; ++i) {
    const double wanted = weight(i % args.n, first + i / args.n);
    double found = 0;
    read_values(&y, args.dtype, (size_t)i, 1, &found);
    if (found != wanted && !(isnan(found) && isnan(wanted))) {
      fail(verdict, "%s: channel %d, column %d is %g, not %g", args.kernel_name, i % args.n,
           first + i / args.n, found, wanted);
      end_with_failure();
    }
  }
  destroy_buffer(&x);
  destroy_buffer(&y);
  destroy_buffer(&workspace);
}

static void expect_weights(cubinet_gemm_args args, Weight *weight) {
  int served = 0;
  for (int i = 0; i < cubinet_kernel_count(); ++i) {
    const cubinet_kernel kernel = kernel_at(i);
    args.kernel_name = kernel.name;
    args.m = 1;
    if (cubinet_gemm_match(&args, NULL, &(cubinet_plan){.size = sizeof(cubinet_plan)}) !=
        CUBINET_OK)
      continue;
    ++served;
    const int most = find_property(&kernel, "m")->max;
    for (int first = 0; first < args.k; first += args.m) {
      args.m = most < args.k - first ? most : args.k - first;
      expect_columns(args, first, weight);
    }
  }
  EXPECT(served >= 4);
}

static void expect_packed(cubinet_pack_args pack, Weight *weight) {
  pack.size = sizeof pack;
  for (pack.dtype = CUBINET_FP16; pack.dtype <= CUBINET_BF16; ++pack.dtype) {
    cubinet_gemm_args args = {sizeof args, .dtype = pack.dtype, .w_dtype = pack.w_dtype,
                              .n = pack.n, .k = pack.k};
    EXPECT(cubinet_pack_query(&pack, &args.w_packing, &pack.packed_bytes) == CUBINET_OK);
    Buffer packed = create_scratch(pack.packed_bytes);
    args.w = pack.packed = device_pointer(&packed, 0);
    EXPECT(cubinet_pack(&pack, gpu.stream) == CUBINET_OK);
    expect_weights(args, weight);
    EXPECT(guards_are_intact(&packed));
    destroy_buffer(&packed);
  }
}

/* int4: 8 channels of 40 columns, in a group of 32 and one of 8. The unsigned code is k + 3n,
 * modulo
 * 16. Group 0 has the zero point n + 1 and the scale n + 1; group 1 has 2n, and a quarter of that
 * scale. */
static double int4_weight(int n, int k, int group) {
  return ((k + 3 * n) % 16 - (group == 0 ? n + 1 : 2 * n)) * (n + 1) / (group == 0 ? 1.0 : 4.0);
}

static double in_order(int n, int k) {
  return int4_weight(n, k, k / 32);
}

static double out_of_order(int n, int k) {
  return int4_weight(n, k, k % 5 == 0);
}

static double symmetric(int n, int k) {
  return ((k + 3 * n) % 16 - 8) * (n + 1) / (k < 32 ? 1.0 : 4.0);
}

static double with_addends(int n, int k) {
  return symmetric(n, k) + (k < 32 ? -n : n);
}

/* clang-format off */
static const uint32_t gptq_codes[5 * 8] = {
    0x76543210, 0xa9876543, 0xdcba9876, 0x0fedcba9, 0x3210fedc, 0x6543210f, 0x98765432, 0xcba98765,
    0xfedcba98, 0x210fedcb, 0x543210fe, 0x87654321, 0xba987654, 0xedcba987, 0x10fedcba, 0x43210fed,
    0x76543210, 0xa9876543, 0xdcba9876, 0x0fedcba9, 0x3210fedc, 0x6543210f, 0x98765432, 0xcba98765,
    0xfedcba98, 0x210fedcb, 0x543210fe, 0x87654321, 0xba987654, 0xedcba987, 0x10fedcba, 0x43210fed,
    0x76543210, 0xa9876543, 0xdcba9876, 0x0fedcba9, 0x3210fedc, 0x6543210f, 0x98765432, 0xcba98765};
static const uint32_t awq_codes[40] = {
    0x5f932c60, 0x60a43d71, 0x71b54e82, 0x82c65f93, 0x93d760a4, 0xa4e871b5, 0xb5f982c6, 0xc60a93d7,
    0xd71ba4e8, 0xe82cb5f9, 0xf93dc60a, 0x0a4ed71b, 0x1b5fe82c, 0x2c60f93d, 0x3d710a4e, 0x4e821b5f,
    0x5f932c60, 0x60a43d71, 0x71b54e82, 0x82c65f93, 0x93d760a4, 0xa4e871b5, 0xb5f982c6, 0xc60a93d7,
    0xd71ba4e8, 0xe82cb5f9, 0xf93dc60a, 0x0a4ed71b, 0x1b5fe82c, 0x2c60f93d, 0x3d710a4e, 0x4e821b5f,
    0x5f932c60, 0x60a43d71, 0x71b54e82, 0x82c65f93, 0x93d760a4, 0xa4e871b5, 0xb5f982c6, 0xc60a93d7};
static const uint32_t compressed_codes[8 * 5] = {
    0x76543210, 0xfedcba98, 0x76543210, 0xfedcba98, 0x76543210,
    0xa9876543, 0x210fedcb, 0xa9876543, 0x210fedcb, 0xa9876543,
    0xdcba9876, 0x543210fe, 0xdcba9876, 0x543210fe, 0xdcba9876,
    0x0fedcba9, 0x87654321, 0x0fedcba9, 0x87654321, 0x0fedcba9,
    0x3210fedc, 0xba987654, 0x3210fedc, 0xba987654, 0x3210fedc,
    0x6543210f, 0xedcba987, 0x6543210f, 0xedcba987, 0x6543210f,
    0x98765432, 0x10fedcba, 0x98765432, 0x10fedcba, 0x98765432,
    0xcba98765, 0x43210fed, 0xcba98765, 0x43210fed, 0xcba98765};
static const uint32_t signed_codes[8 * 5] = {
    0xfedcba98, 0x76543210, 0xfedcba98, 0x76543210, 0xfedcba98,
    0x210fedcb, 0xa9876543, 0x210fedcb, 0xa9876543, 0x210fedcb,
    0x543210fe, 0xdcba9876, 0x543210fe, 0xdcba9876, 0x543210fe,
    0x87654321, 0x0fedcba9, 0x87654321, 0x0fedcba9, 0x87654321,
    0xba987654, 0x3210fedc, 0xba987654, 0x3210fedc, 0xba987654,
    0xedcba987, 0x6543210f, 0xedcba987, 0x6543210f, 0xedcba987,
    0x10fedcba, 0x98765432, 0x10fedcba, 0x98765432, 0x10fedcba,
    0x43210fed, 0xcba98765, 0x43210fed, 0xcba98765, 0x43210fed};
static const uint16_t fp16_scales[2 * 8] = {
    0x3c00, 0x4000, 0x4200, 0x4400, 0x4500, 0x4600, 0x4700, 0x4800,
    0x3400, 0x3800, 0x3a00, 0x3c00, 0x3d00, 0x3e00, 0x3f00, 0x4000};
/* clang-format on */

static cubinet_pack_args int4_layer(int layout, const uint32_t *codes) {
  return (cubinet_pack_args){.w_dtype = CUBINET_INT4,
                             .layout = layout,
                             .n = 8,
                             .k = 40,
                             .group_size = 32,
                             .scale_dtype = CUBINET_FP16,
                             .codes = on_device(codes, sizeof gptq_codes),
                             .scales = ON_DEVICE(fp16_scales)};
}

/* Group 1 starts with a zero point of 0, so in v1 it has borrowed from the next. */
SCENARIO("weights/gptq", gptq, OPEN_GPU) {
  static const uint32_t less_one[] = {0x76543210, 0xdb97530f},
                        as_they_are[] = {0x87654321, 0xeca86420};
  cubinet_pack_args pack = int4_layer(CUBINET_LAYOUT_GPTQ, gptq_codes);
  pack.zeros = ON_DEVICE(less_one);
  expect_packed(pack, in_order);
  pack.layout = CUBINET_LAYOUT_GPTQ_V2;
  pack.zeros = ON_DEVICE(as_they_are);
  expect_packed(pack, in_order);
  static const int32_t groups[40] = {
      [0] = 1, [5] = 1, [10] = 1, [15] = 1, [20] = 1, [25] = 1, [30] = 1, [35] = 1};
  pack.group_index = ON_DEVICE(groups);
  expect_packed(pack, out_of_order);
}

SCENARIO("weights/awq", awq, OPEN_GPU) {
  static const uint32_t zeros[] = {0x86427531, 0xea62c840};
  cubinet_pack_args pack = int4_layer(CUBINET_LAYOUT_AWQ, awq_codes);
  pack.zeros = ON_DEVICE(zeros);
  expect_packed(pack, in_order);
}

SCENARIO("weights/compressed-tensors", compressed_tensors, OPEN_GPU) {
  static const uint32_t zeros[] = {0x87654321, 0xeca86420};
  static const uint16_t bf16_scales[8][2] = {{0x3f80, 0x3e80}, {0x4000, 0x3f00}, {0x4040, 0x3f40},
                                             {0x4080, 0x3f80}, {0x40a0, 0x3fa0}, {0x40c0, 0x3fc0},
                                             {0x40e0, 0x3fe0}, {0x4100, 0x4000}};
  cubinet_pack_args pack = int4_layer(CUBINET_LAYOUT_COMPRESSED_TENSORS, compressed_codes);
  pack.scale_dtype = CUBINET_BF16;
  pack.scales = ON_DEVICE(bf16_scales);
  expect_packed(pack, symmetric);
  pack.zeros = ON_DEVICE(zeros);
  expect_packed(pack, in_order);
}

SCENARIO("weights/plain-int4", plain_int4, OPEN_GPU) {
  static const float scales[2][8] = {{1, 2, 3, 4, 5, 6, 7, 8},
                                     {0.25F, 0.5F, 0.75F, 1, 1.25F, 1.5F, 1.75F, 2}};
  static const float addends[2][8] = {{0, -1, -2, -3, -4, -5, -6, -7}, {0, 1, 2, 3, 4, 5, 6, 7}};
  cubinet_pack_args pack = int4_layer(CUBINET_LAYOUT_PLAIN, signed_codes);
  expect_packed(pack, symmetric);
  pack.flags = CUBINET_PACK_FP32_SCALES;
  pack.scale_dtype = 0;
  pack.scales = ON_DEVICE(scales);
  pack.zeros = ON_DEVICE(addends);
  expect_packed(pack, with_addends);
}

/* int8: 2 channels of 8 columns, with the scales 1 and 2. */
static const int8_t int8_codes[2][8] = {{-128, -1, 0, 1, 2, 64, 100, 127},
                                        {3, -3, 17, -17, 85, -86, 126, -127}};

static double int8_weight(int n, int k) {
  return int8_codes[n][k] * (n + 1);
}

static double int8_off_centre(int n, int k) {
  return (int8_codes[n][k] + (n == 0 ? -1 : 2)) * (n + 1);
}

SCENARIO("weights/int8", int8_layouts, OPEN_GPU) {
  static const uint32_t by_column[] = {0x81807f00, 0x6f917d83, 0xffe4c082, 0x01fe2ad5};
  static const uint32_t by_channel[] = {0x81807f00, 0xffe4c082, 0x6f917d83, 0x01fe2ad5};
  static const uint32_t points[] = {0x7e81}, less_one[] = {0x7d80};
  cubinet_pack_args pack = {.w_dtype = CUBINET_INT8,
                            .n = 2,
                            .k = 8,
                            .scale_dtype = CUBINET_FP16,
                            .codes = ON_DEVICE(int8_codes),
                            .scales = on_device(fp16_scales, 4)};
  expect_packed(pack, int8_weight);
  pack.layout = CUBINET_LAYOUT_COMPRESSED_TENSORS;
  pack.codes = ON_DEVICE(by_channel);
  expect_packed(pack, int8_weight);
  pack.layout = CUBINET_LAYOUT_GPTQ_V2;
  pack.codes = ON_DEVICE(by_column);
  pack.zeros = ON_DEVICE(points);
  expect_packed(pack, int8_off_centre);
  pack.layout = CUBINET_LAYOUT_GPTQ;
  pack.zeros = ON_DEVICE(less_one);
  expect_packed(pack, int8_off_centre);
}

/* FP4: column k has the code k, modulo 16. */
static double e2m1_at(int k) {
  static const double sizes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return k % 16 < 8 ? sizes[k % 8] : -sizes[k % 8];
}

static cubinet_pack_args fp4_layer(cubinet_dtype w_dtype, int n, int k) {
  const size_t count = (size_t)n * (size_t)k / 16;
  uint64_t *codes = allocate(count, sizeof *codes);
  for (size_t i = 0; i < count; ++i)
    codes[i] = 0xfedcba9876543210;
  const cubinet_pack_args pack = {
      .w_dtype = w_dtype, .n = n, .k = k, .codes = on_device(codes, count * sizeof *codes)};
  free(codes);
  return pack;
}

/* The codes in order, with 0 in place of the two NaNs. */
static uint8_t finite_e4m3(int index) {
  return index % 128 == 127 ? 0 : (uint8_t)index;
}

static double nvfp4_weight(int n, int k) {
  return e2m1_at(k) * decode_value(CUBINET_E4M3, finite_e4m3(n));
}

static double mxfp4_weight(int n, int k) {
  return ldexp(e2m1_at(k), k < 32 ? n - 12 : n / 2 - 6);
}

SCENARIO("weights/every-fp4-code", every_fp4_code, OPEN_GPU) {
  uint8_t scales[256], powers[24][2];
  for (int n = 0; n < COUNT(scales); ++n)
    scales[n] = finite_e4m3(n);
  for (int n = 0; n < COUNT(powers); ++n) {
    powers[n][0] = (uint8_t)(127 + n - 12);
    powers[n][1] = (uint8_t)(127 + n / 2 - 6);
  }
  cubinet_pack_args pack = fp4_layer(CUBINET_NVFP4, COUNT(scales), 16);
  pack.scales = ON_DEVICE(scales);
  expect_packed(pack, nvfp4_weight);
  pack = fp4_layer(CUBINET_MXFP4, COUNT(powers), 64);
  pack.scales = ON_DEVICE(powers);
  expect_packed(pack, mxfp4_weight);
}

static double three_blocks(int n, int k) {
  const int block = k / 16;
  return e2m1_at(k) / 4 *
         (n == 9 && block == 4     ? 1
          : n == 70 && block == 1  ? 2
          : n == 129 && block == 2 ? 4
                                   : 0);
}

/* 130 rows of 5 blocks, under a global scale of a quarter. */
SCENARIO("weights/nvfp4-scale-layouts", nvfp4_scale_layouts, OPEN_GPU) {
  static const uint8_t linear[130 * 5] = {[49] = 0x38, [351] = 0x40, [647] = 0x48};
  static const uint8_t by_8[136 * 8] = {[100] = 0x38, [537] = 0x40, [1030] = 0x48};
  static const uint8_t by_128[256 * 8] = {[656] = 0x38, [105] = 0x40, [1042] = 0x48};
  static const float quarter[] = {0.25F}, four[] = {4};
  cubinet_pack_args pack = fp4_layer(CUBINET_NVFP4, 130, 80);
  pack.scales = ON_DEVICE(linear);
  pack.global_scale = ON_DEVICE(quarter);
  expect_packed(pack, three_blocks);
  pack.scale_layout = CUBINET_SCALE_LAYOUT_8X4;
  pack.scales = ON_DEVICE(by_8);
  expect_packed(pack, three_blocks);
  pack.scale_layout = CUBINET_SCALE_LAYOUT_128X4;
  pack.scales = ON_DEVICE(by_128);
  pack.flags = CUBINET_PACK_GLOBAL_DIVIDES;
  pack.global_scale = ON_DEVICE(four);
  expect_packed(pack, three_blocks);
}

/* Two more channels have one of the NaNs each, which reaches all their results. */
static double e4m3_weight(int n, int k) {
  return n < 16 ? decode_value(CUBINET_E4M3, finite_e4m3(16 * n + k)) : NAN;
}

SCENARIO("weights/every-e4m3-code", every_e4m3_code, OPEN_GPU) {
  static const float one[] = {1};
  uint8_t codes[18 * 16] = {[16 * 16 + 5] = 0x7f, [17 * 16 + 10] = 0xff};
  for (int i = 0; i < 256; ++i)
    codes[i] = finite_e4m3(i);
  cubinet_gemm_args args = {sizeof args, .w_dtype = CUBINET_E4M3, .n = 18,
                            .k = 16,     .w = ON_DEVICE(codes),   .w_scales.data = ON_DEVICE(one)};
  for (args.dtype = CUBINET_FP16; args.dtype <= CUBINET_BF16; ++args.dtype) {
    cubinet_gemm_args both = args;
    both.x_dtype = CUBINET_E4M3;
    both.x_scales = args.w_scales;
    expect_weights(args, e4m3_weight);
    expect_weights(both, e4m3_weight);
  }
}
