/* cubinet-unit */
#include <inttypes.h>

#include "check/arguments.h"
#include "unit/unit.h"

cubinet_device model_of(int sm) {
  cubinet_device device = {.size = sizeof device};
  assert_ok(cubinet_device_model(sm, &device));
  return device;
}

cubinet_device served_device(void) {
  const cubinet_kernel kernel = kernel_at(0);
  return model_of(kernel_capability(&kernel));
}

cubinet_attention_args usual_request(void) {
  static _Alignas(16) int32_t nowhere[4];
  return (cubinet_attention_args){.size = sizeof(cubinet_attention_args),
                                  .dtype = CUBINET_BF16,
                                  .batch = 8,
                                  .q_heads = 32,
                                  .kv_heads = 8,
                                  .head_dim = 128,
                                  .max_kv_len = 4096,
                                  .page_size = 16,
                                  .page_count = 2048,
                                  .q = nowhere,
                                  .out = nowhere,
                                  .k = {.data = nowhere, .page_table = nowhere},
                                  .v.data = nowhere,
                                  .kv_lens = nowhere,
                                  .workspace = nowhere};
}

cubinet_status match_on(const cubinet_attention_args *args, cubinet_device device,
                        cubinet_plan *plan) {
  plan->size = sizeof *plan;
  return cubinet_attention_match(args, &device, plan);
}

cubinet_status match_request(const cubinet_attention_args *args) {
  return match_on(args, served_device(), &(cubinet_plan){0});
}

void mark_chosen(cubinet_status status, const cubinet_plan *plan, bool *chosen) {
  for (int launch = 0; status == CUBINET_OK && launch < plan->launch_count; ++launch)
    chosen[plan->launches[launch].kernel] = true;
}

bool is_of(int row, const char *operators) {
  const char *op = kernel_at(row).op, *found = strstr(operators, op);
  const cubinet_kernel kernel = kernel_at(row);
  const bool needs_consent =
      kernel_capability(&kernel) >= 100 && !(kernel.features & CUBINET_KERNEL_PORTABLE);
  return !needs_consent && found != NULL && (found == operators || found[-1] == ' ');
}

static struct CMUnitTest tests[500];
static size_t test_count;
static uint64_t seed;
Random draws;

static int seed_draws(void **name) {
  draws = random_for(seed, *name);
  return 0;
}

void add_test(struct CMUnitTest test) {
  assert_true(test_count < COUNT(tests));
  test.setup_func = seed_draws;
  test.initial_state = (void *)test.name;
  tests[test_count++] = test;
}

int main(void) {
  seed = environment_seed(1);
  printf("Seed %" PRIu64 "\n", seed);
  return _cmocka_run_group_tests("unit", tests, test_count, NULL, NULL) > 0;
}
