#include "check/buffer.h"
#include "check/operator.h"
#include "cubinet/toy.h"

static void check_scale(int index, Random *random, Verdict *verdict) {
  enum { SCALED = 516 };
  Buffer values = create_floats(SCALED + 1, 1, 2, random);
  float before[SCALED + 1];
  memcpy(before, values.host, sizeof before);
  const cubinet_toy_args args = {sizeof args, SCALED, device_pointer(&values, 0),
                                 kernel_at(index).name, 4};
  if (cubinet_toy(&args, gpu.stream) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
  download(&values);
  for (size_t i = 0; i <= SCALED; ++i)
    if (float_at(&values, i, 0) != before[i] * (i < SCALED ? args.factor : 1))
      fail(verdict, "value %zu is wrong", i);
  destroy_buffer(&values);
}

const Checks toy_checks = {(const Role[]){{"scale", check_scale}, {NULL}}};
