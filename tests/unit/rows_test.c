/* norm, activation, gather and sample on the host: refusals, and that every size is served. */
#include <math.h>
#include <stdlib.h>

#include "check/random.h"
#include "unit/unit.h"

static void *const aligned = (void *)0x1000, *const other = (void *)0x2000,
                   *const odd = (void *)0x1002;

LAUNCHER(norm)
LAUNCHER(activation)
LAUNCHER(gather)
LAUNCHER(sample)

TEST(a_norm_ignores_no_field) {
  cubinet_norm_args args = {sizeof args, .dtype = CUBINET_BF16, .m = 3,
                            .n = 384,    .x = aligned,          .out = other};
  assert_changed(norm, flags, 256, UNSUPPORTED);
  assert_changed(norm, out_dtype, CUBINET_FP16, UNSUPPORTED);
  assert_changed(norm, weight_dtype, CUBINET_FP16, UNSUPPORTED);
  assert_changed(norm, m, -1, INVALID_ARGUMENT);
  assert_changed(norm, n, 388, UNSUPPORTED);
  assert_changed(norm, group_size, 256, INVALID_ARGUMENT);
  assert_changed(norm, group_size, 24, UNSUPPORTED);
  assert_changed(norm, epsilon, NAN, INVALID_ARGUMENT);
  assert_changed(norm, x_stride, 376, INVALID_ARGUMENT);
  assert_changed(norm, gate_stride, 384, INVALID_ARGUMENT);
  assert_changed(norm, bias, aligned, INVALID_ARGUMENT);
  assert_changed(norm, sum, aligned, INVALID_ARGUMENT);
  assert_changed(norm, weights, odd, INVALID_ARGUMENT);
  assert_changed(norm, scales, (cubinet_block_scales){aligned}, INVALID_ARGUMENT);
  assert_changed(norm, global_scale, aligned, INVALID_ARGUMENT);
}

TEST(an_activation_ignores_no_field) {
  cubinet_activation_args args = {sizeof args,
                                  .dtype = CUBINET_FP16,
                                  .m = 3,
                                  .n = 64,
                                  .x = aligned,
                                  .out = other,
                                  .activation = CUBINET_ACTIVATION_SILU};
  assert_changed(activation, activation, 9, INVALID_ARGUMENT);
  assert_changed(activation, gate_limit, -1, INVALID_ARGUMENT);
  assert_changed(activation, up_limit, 7, INVALID_ARGUMENT);
  assert_changed(activation, up_stride, 64, INVALID_ARGUMENT);
  args.flags = CUBINET_ACTIVATION_INTERLEAVED;
  assert_changed(activation, up, aligned, INVALID_ARGUMENT);
  assert_changed(activation, x_stride, 64, INVALID_ARGUMENT);
  assert_changed(activation, out, aligned, INVALID_ARGUMENT);
}

TEST(a_gather_needs_a_table) {
  cubinet_gather_args args = {
      sizeof args,     CUBINET_GATHER_INT64_IDS, CUBINET_BF16,     .m = 3,      .n = 64,
      .table_rows = 9, .ids = aligned,           .table = aligned, .out = other};
  assert_changed(gather, table_rows, 0, INVALID_ARGUMENT);
  assert_changed(gather, table_stride, 68, INVALID_ARGUMENT);
  assert_changed(gather, ids, (void *)0x1004, INVALID_ARGUMENT);
  assert_changed(gather, scale, INFINITY, INVALID_ARGUMENT);
  assert_changed(gather, first_id, -1, INVALID_ARGUMENT);
}

TEST(sampling_ignores_no_field) {
  cubinet_sample_args args = {sizeof args, .dtype = CUBINET_FP32, .m = 3,
                              .n = 1001,   .logits = aligned,     .tokens = other};
  assert_changed(sample, dtype, 0, INVALID_ARGUMENT);
  assert_changed(sample, dtype, CUBINET_E4M3, INVALID_ARGUMENT);
  assert_changed(sample, n, (1 << 24) + 1, INVALID_ARGUMENT);
  assert_changed(sample, logits_stride, 1000, INVALID_ARGUMENT);
  assert_changed(sample, logits, odd, INVALID_ARGUMENT);
  assert_changed(sample, top_p, aligned, INVALID_ARGUMENT);
  assert_changed(sample, seeds, aligned, INVALID_ARGUMENT);
  args.temperatures = aligned;
  assert_changed(sample, seeds, NULL, INVALID_ARGUMENT);
}

static void mark_served(cubinet_status status, const cubinet_plan *plan, bool *chosen) {
  assert_ok(status);
  for (const cubinet_launch *launch = plan->launches; launch < plan->launches + plan->launch_count;
       ++launch) {
    assert_in_range(launch->grid[0], 1, INT32_MAX);
    assert_in_range(launch->grid[1], 1, UINT16_MAX);
    assert_in_range(launch->threads, 32, kernel_at(launch->kernel).threads);
    assert_int_equal(launch->threads % 32, 0);
  }
  mark_chosen(status, plan, chosen);
}

TEST(every_size_of_rows_is_served_and_every_kernel_chosen) {
  bool *chosen = calloc((size_t)cubinet_kernel_count(), sizeof *chosen);
  for (int draw = 0; draw < 40 * cubinet_kernel_count(); ++draw) {
    const cubinet_kernel any = kernel_at(random_below(&draws, cubinet_kernel_count()));
    const cubinet_device device = model_of(kernel_capability(&any));
    const cubinet_dtype dtype = CUBINET_FP16 + draw % 2;
    const int m = 1 + random_below(&draws, 1 << draw % 19),
              n = 8 + 8 * random_below(&draws, 1 << draw % 13);
    const cubinet_dtype out_dtype = one_in(&draws, 2) ? CUBINET_E4M3 : 0;
    const cubinet_norm_args to_norm = {sizeof to_norm, 0, dtype, out_dtype, .m = m, .n = n};
    const cubinet_activation_args to_activate = {sizeof to_activate, 0, dtype, out_dtype, m, n};
    const cubinet_gather_args to_gather = {sizeof to_gather,       0, dtype, m, n,
                                           .table_rows = INT32_MAX};
    const cubinet_sample_args to_sample = {
        sizeof to_sample, 0, one_in(&draws, 3) ? CUBINET_FP32 : dtype, m, 512 * n - draw % 2};
    cubinet_plan plan = {.size = sizeof plan};
    mark_served(cubinet_norm_match(&to_norm, &device, &plan), &plan, chosen);
    mark_served(cubinet_activation_match(&to_activate, &device, &plan), &plan, chosen);
    mark_served(cubinet_gather_match(&to_gather, &device, &plan), &plan, chosen);
    mark_served(cubinet_sample_match(&to_sample, &device, &plan), &plan, chosen);
  }
  for (int i = 0; i < cubinet_kernel_count(); ++i)
    if (!chosen[i] && is_of(i, "norm activation gather sample"))
      fail_msg("%s is never chosen", kernel_at(i).name);
  free(chosen);
}
