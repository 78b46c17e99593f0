/* The cases that every quantiser must pass. */
#include "check/busy.h"
#include "check/operator.h"
#include "check/quantize/case.h"
#include "cli/rows.h"

static void queue_case(const void *test, Verdict *verdict) {
  launch_quantize_case(test, verdict);
}

void check_quantize(int index, Random *random, Verdict *verdict) {
  static const struct {
    int m, k;
  } shapes[] = {{1, 16}, {3, 128}, {9, 144}, {130, 80}, {7, 1040}, {5, 232}, {33, 512}};
  const cubinet_kernel kernel = kernel_at(index);
  for (int i = 0; i < 3 * COUNT(shapes); ++i) {
    const int m = shapes[i / 3].m, turn = i % 3;
    cubinet_quantize_args args = {.size = sizeof args,
                                  .dtype = find_property(&kernel, "dtype")->max,
                                  .out_dtype = find_property(&kernel, "act_dtype")->max,
                                  .m = m,
                                  .k = shapes[i / 3].k,
                                  .kernel_name = kernel.name};
    double global = 0;
    if (args.out_dtype == CUBINET_NVFP4) {
      args.k &= -16;
      args.scale_layout = (turn + i / 3) % 3;
      args.flags = turn == 2 ? CUBINET_QUANTIZE_GLOBAL_DIVIDES : 0;
      global = turn == 0 ? 0 : turn == 1 ? 1.3e-3 : 700;
    } else {
      args.flags = turn == 2 ? CUBINET_QUANTIZE_POWERS_OF_TWO : 0;
      args.scales = turn == 1 ? (cubinet_block_scales){NULL, 1, m + 1}
                              : (cubinet_block_scales){NULL, (args.k + 127) / 128, 1};
    }
    args.x_stride = args.k + 8 * random_below(random, 2);
    args.out_stride = args.k + 16 * random_below(random, 2);
    QuantizeCase test;
    create_quantize_case(&test, &args, global, random);
    check_when_busy(&(Call){"quantize", queue_case, &test, {&test.out, &test.scales}}, verdict);
    launch_quantize_case(&test, verdict);
    verify_quantize_case(&test, 1, verdict);
    destroy_quantize_case(&test);
  }
}
