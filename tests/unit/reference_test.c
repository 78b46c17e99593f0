/* The references that everything else is judged by, against values worked out by hand. */
#include <math.h>

#include "check/attention/reference.h"
#include "check/formats.h"
#include "unit/unit.h"

TEST(formats_decode_known_codes) {
  assert_true(decode_value(CUBINET_FP16, 0x3c00) == 1 &&
              decode_value(CUBINET_FP16, 0xfbff) == -65504);
  assert_true(decode_value(CUBINET_FP16, 1) == 0x1p-24 &&
              isinf(decode_value(CUBINET_FP16, 0x7c00)));
  assert_true(decode_value(CUBINET_BF16, 0xc049) == -3.140625 &&
              isnan(decode_value(CUBINET_BF16, 0xffff)));
  assert_true(decode_value(CUBINET_E4M3, 0x7e) == 448 && decode_value(CUBINET_E4M3, 1) == 0x1p-9);
  assert_true(decode_value(CUBINET_E4M3, 0x78) == 256 && isnan(decode_value(CUBINET_E4M3, 0xff)));
  assert_true(decode_value(CUBINET_INT8, 0x81) == -127);
}

TEST(formats_round_to_even_and_saturate) {
  for (cubinet_dtype dtype = CUBINET_FP16; dtype <= CUBINET_E4M3; ++dtype)
    for (uint16_t code = 0;
         isfinite(decode_value(dtype, code + 1)) && decode_value(dtype, code + 1) > 0; ++code) {
      const double low = decode_value(dtype, code), high = decode_value(dtype, code + 1);
      assert_int_equal(encode_value(dtype, high), code + 1);
      assert_int_equal(encode_value(dtype, (low + high) / 2), code + code % 2);
    }
  assert_int_equal(encode_value(CUBINET_E4M3, -1e6), 0xfe);
  assert_int_equal(encode_value(CUBINET_INT8, -1e6), 0x81);
}

TEST(attention_weighs_by_softmax) {
  const double q[] = {2, 0}, k[] = {log(3), 5, 0, 7}, v[] = {1, 0, 5, 4};
  double out[2];
  const ReferenceQuery query = {q, 0.5};
  const double lse = reference_attention(&query, &(ReferenceKeys){k, v, 2, 2, 2}, out);
  assert_true(fabs(out[0] - 2) < 1e-12 && fabs(out[1] - 1) < 1e-12 && fabs(lse - log(4)) < 1e-12);
  assert_true(reference_attention(&query, &(ReferenceKeys){k, v, 0, 2, 2}, out) == -INFINITY);
  assert_true(out[0] == 0 && out[1] == 0);
}

/* Over eight keys with equal scores, but for the first, and V[t] = t. */
static void assert_mean(ReferenceQuery query, double first_score, double expected) {
  const double k[8] = {first_score}, v[8] = {0, 1, 2, 3, 4, 5, 6, 7};
  double out = 0;
  query.q = &(double){1};
  query.scale = 1;
  reference_attention(&query, &(ReferenceKeys){k, v, 8, 1, 1}, &out);
  assert_true(fabs(out - expected) < 1e-9);
}

TEST(attention_options_follow_their_formulas) {
  assert_mean((ReferenceQuery){.mask = {.position = 2}}, 0, 3.5);
  assert_mean((ReferenceQuery){.mask = {.position = 2, .causal = true}}, 0, 1);
  assert_mean((ReferenceQuery){.mask = {.position = 6, .window = 4}}, 0, 4.5);
  assert_mean((ReferenceQuery){.mask = {.position = 4, .chunk = 3}}, 0, 3.5);
  assert_mean((ReferenceQuery){.mask = {.position = 7, .first_key = 6}}, 0, 6.5);
  assert_mean((ReferenceQuery){.sink = &(double){0}}, 0, 28.0 / 9);
  assert_mean((ReferenceQuery){.mask = {1, true}, .soft_cap = 1}, 100, 1 / (1 + M_E));
  assert_mean((ReferenceQuery){.mask = {1, true}, .slope = log(3)}, 0, 0.75);
}
