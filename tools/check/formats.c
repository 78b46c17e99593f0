#include "check/formats.h"

#include <math.h>

typedef struct FloatFormat {
  int exponent_bits;
  int fraction_bits;
  int largest_code; /* of a finite magnitude */
} FloatFormat;

static FloatFormat float_format(cubinet_dtype dtype) {
  if (dtype == CUBINET_FP16)
    return (FloatFormat){5, 10, 0x7bff};
  return dtype == CUBINET_BF16 ? (FloatFormat){8, 7, 0x7f7f} : (FloatFormat){4, 3, 0x7e};
}

static int lowest_exponent(FloatFormat format) {
  return 2 - (1 << (format.exponent_bits - 1));
}

static int sign_bit(FloatFormat format) {
  return 1 << (format.exponent_bits + format.fraction_bits);
}

size_t format_bits(cubinet_dtype dtype) {
  return dtype == CUBINET_FP16 || dtype == CUBINET_BF16 ? 16 : dtype == CUBINET_INT4 ? 4 : 8;
}

double decode_value(cubinet_dtype dtype, uint16_t code) {
  if (dtype == CUBINET_INT8)
    return code < 128 ? code : code - 256;
  if (dtype == CUBINET_INT4)
    return code < 8 ? code : code - 16;
  const FloatFormat format = float_format(dtype);
  const int magnitude = code & (sign_bit(format) - 1);
  const double sign = code & sign_bit(format) ? -1 : 1;
  if (magnitude > format.largest_code)
    return dtype != CUBINET_E4M3 && magnitude == format.largest_code + 1 ? sign * INFINITY : NAN;
  const int binade = magnitude >> format.fraction_bits;
  const int above_subnormal = binade > 0 ? binade - 1 : 0;
  const int units = magnitude - (above_subnormal << format.fraction_bits);
  return sign * ldexp(units, lowest_exponent(format) + above_subnormal - format.fraction_bits);
}

uint16_t encode_value(cubinet_dtype dtype, double value) {
  if (dtype == CUBINET_INT8)
    return (uint16_t)((int)fmax(-127, fmin(127, nearbyint(value))) & 0xff);
  if (dtype == CUBINET_INT4)
    return (uint16_t)((int)fmax(-8, fmin(7, nearbyint(value))) & 0xf);
  const FloatFormat format = float_format(dtype);
  const int lowest = lowest_exponent(format);
  const int exponent = fabs(value) < ldexp(1, lowest) ? lowest : ilogb(value);
  const int units = (int)nearbyint(ldexp(fabs(value), format.fraction_bits - exponent));
  const int magnitude = ((exponent - lowest) << format.fraction_bits) + units;
  return (uint16_t)((signbit(value) ? sign_bit(format) : 0) |
                    (magnitude < format.largest_code ? magnitude : format.largest_code));
}

double next_value(cubinet_dtype dtype, double value, int direction) {
  if (dtype == CUBINET_INT8 || dtype == CUBINET_INT4)
    return value + direction;
  if (value == 0)
    return direction * decode_value(dtype, 1);
  const uint16_t code = encode_value(dtype, value);
  const double next =
      decode_value(dtype, (uint16_t)(code + ((value > 0) == (direction > 0) ? 1 : -1)));
  return isfinite(next) ? next : value;
}
