/* What must hold for every request, tried on seeded random ones. */
#include <stdbool.h>
#include <stdio.h>

#include "check/random.h"
#include "unit/unit.h"

enum { DRAWS = 40000 };

#define PICK(...)                                                                                  \
  ((const int64_t[]){__VA_ARGS__}[random_below(&draws, COUNT(((const int64_t[]){__VA_ARGS__})))])

/* Mostly `usual`, sometimes a value at the edge of a type. */
static int64_t or_wild(int64_t usual, bool is_wide) {
  if (random_below(&draws, 40) != 0)
    return usual;
  const int64_t top = is_wide ? INT64_MAX : INT32_MAX;
  return PICK(-1, 0, 7, top, top - 15, top / 2, top / 2 + 1, top / 2 + 2, -top - 1, 65535, 65536);
}

static int32_t field(int64_t usual) {
  return (int32_t)or_wild(usual, false);
}

static cubinet_attention_args random_request(void) {
  cubinet_attention_args args = usual_request();
  args.flags = (uint32_t)PICK(0, CUBINET_ATTENTION_PORTABLE, CUBINET_ATTENTION_CAUSAL,
                              CUBINET_ATTENTION_BATCH_INVARIANT);
  args.dtype = field(PICK(CUBINET_FP16, CUBINET_BF16));
  args.kv_dtype = field(PICK(0, 0, CUBINET_INT8, CUBINET_E4M3, CUBINET_INT4));
  if (args.kv_dtype >= CUBINET_INT8 && one_in(&draws, 3))
    args.k.scale_mode = args.v.scale_mode = CUBINET_SCALE_PER_TOKEN;
  args.batch = field(1 + random_below(&draws, (int)PICK(2, 64, 100000)));
  const int64_t kv_heads = PICK(1, 2, 3, 8, 32, 1000);
  args.kv_heads = field(kv_heads);
  args.q_heads = field(kv_heads * (1 + random_below(&draws, (int)PICK(8, 20, 130))));
  args.head_dim =
      field(PICK(64, 128, 192, 256, 512, 576, 8 + 8 * (int64_t)random_below(&draws, 72)));
  args.head_dim_v = field(PICK(0, 0, 0, 64, 128));
  if (one_in(&draws, 6)) {
    args.flags |= CUBINET_ATTENTION_LATENT;
    args.kv_heads = field(1);
    args.q_heads = field(1 + random_below(&draws, (int)PICK(16, 130)));
    args.head_dim = field(PICK(576, 576, 576, 192));
    args.head_dim_v = field(PICK(512, 512, 512, 128));
    args.v = (cubinet_cache){0};
  }
  args.max_q_len = field(PICK(1, 1, 2, 4, 12, 1 + random_below(&draws, 100000)));
  if (one_in(&draws, 3)) {
    args.q_offsets = args.kv_lens;
    args.q_count = or_wild(100000, true);
  }
  args.window = field(PICK(0, 0, 128, 4096));
  args.chunk = field(PICK(0, 0, 8192));
  args.max_kv_len = field(1 + random_below(&draws, (int)PICK(100, 5000, 2000000)));
  args.page_size = field(PICK(0, 1, 16, 64, 544));
  args.page_count = field(1000);
  args.sm_budget = field(PICK(0, 0, 1, 20));
  args.page_table_stride = or_wild(0, true);
  args.k.page_stride = or_wild(0, true);
  args.out_token_stride = or_wild(0, true);
  return args;
}

static cubinet_device random_device(void) {
  const cubinet_kernel kernel = kernel_at(random_below(&draws, cubinet_kernel_count()));
  const int own = kernel_capability(&kernel);
  cubinet_device device = model_of((int)PICK(own, own, own, PICK(75, 86, 87, 103, 110, 121)));
  device.sm_count = (int)PICK(device.sm_count, 1, 7, 4096);
  if (device.sm >= 80 && random_below(&draws, 8) == 0)
    device.shared_bytes_per_block = (int)PICK(16 << 10, 48 << 10, 64 << 10);
  return device;
}

static void assert_names_a_field(const char *message) {
  static const char *const fields[] = {
      "dtype",     "batch",      "_heads",    "head_dim", "q_per_kv",  "max_kv_len",
      "page_size", "page_count", "sm_budget", "_stride",  "on sm_",    "shared memory",
      "window",    "chunk",      "q_len",     "q_count",  "scale_mode"};
  for (int i = 0; i < COUNT(fields); ++i)
    if (strstr(message, fields[i]) != NULL)
      return;
  fail_msg("\"%s\" names no field", message);
}

static void assert_serves(const cubinet_kernel *kernel, const char *name, int value) {
  const cubinet_property *property = find_property(kernel, name);
  assert_true(property_accepts(property, value));
}

static void assert_fits(const cubinet_attention_args *args, const cubinet_device *device,
                        const cubinet_plan *plan) {
  assert_in_range(plan->launch_count, args->batch > 0, CUBINET_MAX_LAUNCHES);
  assert_in_range(plan->workspace_bytes, plan->launch_count > 1, 1ULL << 43);
  for (int i = 0; i < plan->launch_count; ++i) {
    const cubinet_launch *launch = &plan->launches[i];
    assert_ok(cubinet_kernel_runs_on(launch->kernel, device));
    assert_in_range(kernel_at(launch->kernel).shared_bytes, 0, device->shared_bytes_per_block);
    assert_in_range(launch->grid[0], 1, INT32_MAX);
    assert_in_range(launch->grid[1], 1, 65535);
    assert_in_range(launch->grid[2], 1, 65535);
  }
  if (plan->launch_count == 0)
    return;
  const cubinet_kernel kernel = kernel_at(plan->launches[plan->main_launch].kernel);
  assert_serves(&kernel, "head_dim", args->head_dim);
  assert_serves(&kernel, "dtype", args->dtype);
  assert_serves(&kernel, "kv_dtype", args->kv_dtype != 0 ? args->kv_dtype : args->dtype);
  assert_serves(&kernel, "q_per_kv", args->q_heads / args->kv_heads);
  assert_true(!(args->flags & CUBINET_ATTENTION_PORTABLE) ||
              (kernel.features & CUBINET_KERNEL_PORTABLE));
}

TEST(a_request_gets_a_kernel_that_fits_or_a_reason) {
  int served = 0;
  for (int i = 0; i < DRAWS; ++i) {
    const cubinet_attention_args args = random_request();
    const cubinet_device device = random_device();
    cubinet_plan plan;
    if (match_on(&args, device, &plan) == CUBINET_OK) {
      assert_fits(&args, &device, &plan);
      ++served;
    } else {
      assert_names_a_field(cubinet_last_error());
    }
  }
  assert_in_range(served, DRAWS / 10, DRAWS - DRAWS / 10);
}

/* A latent cache becomes DeepSeek V4's. */
static cubinet_attention_args with_lists(cubinet_attention_args args) {
  static const int32_t unread;
  args.selected = &unread;
  args.selected_count = 1 + random_below(&draws, 3000);
  if (args.flags & CUBINET_ATTENTION_LATENT)
    args.head_dim = args.head_dim_v = 512;
  return args;
}

TEST(every_row_of_attention_layers_is_chosen_for_some_request) {
  bool *chosen = calloc((size_t)cubinet_kernel_count(), sizeof *chosen);
  for (int i = 0; i < 2000 * cubinet_kernel_count(); ++i) {
    const cubinet_attention_args args = random_request();
    cubinet_plan plan;
    const cubinet_device device = random_device();
    const cubinet_cache_write_args write = {.size = sizeof write,
                                            .dtype = args.dtype,
                                            .kv_heads = 1,
                                            .head_dim = args.head_dim,
                                            .batch = 1,
                                            .max_kv_len = 1};
    const cubinet_merge_args merge = {sizeof merge, .dtype = args.dtype,       .part_count = 2,
                                      .q_heads = 1, .head_dim = args.head_dim, .q_count = 1};
    mark_chosen(match_on(&args, device, &plan), &plan, chosen);
    if (i % 16 == 0) {
      const cubinet_attention_args sparse = with_lists(args);
      mark_chosen(match_on(&sparse, device, &plan), &plan, chosen);
    }
    mark_chosen(cubinet_cache_write_match(&write, &device, &plan), &plan, chosen);
    mark_chosen(cubinet_merge_match(&merge, &device, &plan), &plan, chosen);
  }
  for (int i = 0; i < cubinet_kernel_count(); ++i)
    if (!chosen[i] && is_of(i, "attention cache_write merge"))
      fail_msg("%s is never chosen", kernel_at(i).name);
  free(chosen);
}

TEST(a_workspace_serves_all_smaller_calls) {
  for (int i = 0; i < DRAWS; ++i) {
    cubinet_attention_args args = i % 4 == 0 ? with_lists(random_request()) : random_request();
    const cubinet_device device = random_device();
    cubinet_plan large, small;
    if (match_on(&args, device, &large) != CUBINET_OK || args.batch == 0)
      continue;
    args.batch = 1 + random_below(&draws, args.batch);
    if (args.max_q_len > 0)
      args.max_q_len =
          1 + random_below(&draws, one_in(&draws, 2) || args.max_q_len < 8 ? args.max_q_len : 8);
    args.max_kv_len = 1 + random_below(&draws, args.max_kv_len);
    args.sm_budget = 1 + random_below(&draws, args.sm_budget > 0 ? args.sm_budget : 200);
    /* With fewer queries it may go to decode, which has a limit of its own, and may not fit a GPU
     * with less shared memory than any real one. */
    if (match_on(&args, device, &small) == CUBINET_OK)
      assert_true(small.workspace_bytes <= large.workspace_bytes);
    else if (device.shared_bytes_per_block >= 99 << 10 ||
             strstr(cubinet_last_error(), "bytes of shared memory") == NULL)
      assert_contains(cubinet_last_error(), "too many tokens");
  }
}

TEST(huge_sizes_are_refused_and_never_wrap) {
  cubinet_attention_args args = usual_request();
  int32_t *const sizes[] = {&args.batch,      &args.q_heads,   &args.kv_heads,   &args.head_dim,
                            &args.head_dim_v, &args.max_q_len, &args.max_kv_len, &args.page_size};
  for (int i = 0; i < COUNT(sizes); ++i)
    for (int32_t below = 0; below <= 64; ++below) {
      args = usual_request();
      *sizes[i] = INT32_MAX - below;
      assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "it must be from");
    }
  args = usual_request();
  args.batch = args.max_kv_len = 1 << 30;
  assert_refused(match_request(&args), CUBINET_UNSUPPORTED, "too many tokens");

  /* Times the extent of 8, or as bytes, each of these would wrap to a small number. */
  const int64_t strides[] = {INT64_MAX - 15, INT64_MIN, 1LL << 62, (1LL << 61) + 4096, 1LL << 58};
  for (int i = 0; i < COUNT(strides); ++i) {
    args = usual_request();
    args.q_head_stride = 128;
    args.q_token_stride = strides[i];
    assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "q_token_stride");
    args = usual_request();
    args.page_table_stride = strides[i];
    assert_refused(match_request(&args), CUBINET_INVALID_ARGUMENT, "page_table_stride");
  }
}
