/* One call of a quantiser, with random activations. */
#pragma once

#include "check/buffer.h"
#include "check/report.h"

typedef struct QuantizeCase {
  cubinet_quantize_args args;
  Buffer x, out, scales, global, zero_points, global_zero_point;
} QuantizeCase;

/* `shape` has no pointers, and all its strides. A global scale of 0 is none. */
void create_quantize_case(QuantizeCase *test, const cubinet_quantize_args *shape, double global,
                          Random *random);
/* Makes an int8 case asymmetric. */
void add_zero_points(QuantizeCase *test, Random *random);
void destroy_quantize_case(QuantizeCase *test);

void launch_quantize_case(const QuantizeCase *test, Verdict *verdict);

/* Waits for the stream, and checks every `step`-th row. */
void verify_quantize_case(const QuantizeCase *test, int step, Verdict *verdict);
