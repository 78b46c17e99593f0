/* Shapes, memory and graphs. */
#include <string.h>

#include "scenarios/scenario.h"

SCENARIO("attention/query-groups", query_groups, OPEN_GPU) {
  static const int groups[] = {1, 5, 6, 7, 16, 24};
  AttentionSpec spec = base_spec();
  spec.kv_heads = 2;
  for (int i = 0; i < COUNT(groups); ++i) {
    spec.q_per_kv = groups[i];
    expect_mean(spec);
  }
}

SCENARIO("attention/head-dims", head_dims, OPEN_GPU) {
  static const int dims[] = {64, 80, 96, 112, 256, 512};
  AttentionSpec spec = base_spec();
  for (int i = 0; i < COUNT(dims); ++i) {
    spec.head_dim = dims[i];
    expect_mean(spec);
  }
}

SCENARIO("attention/reversed-pages", reversed_pages, OPEN_GPU) {
  static const int sizes[] = {1, 48, 256};
  AttentionSpec spec = base_spec();
  int order[32];
  spec.page_order = order;
  for (int i = 0; i < COUNT(sizes); ++i) {
    spec.page_size = sizes[i];
    const int pool = (17 + sizes[i] - 1) / sizes[i] + SPARE_PAGES;
    for (int page = 0; page < pool; ++page)
      order[page] = pool - 1 - page;
    expect_mean(spec);
  }
}

SCENARIO("attention/two-keys", two_keys, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.lengths = (int[]){2};
  expect_mean(spec);
}

/* Every case's cache is 0xff before its tokens are written. */
SCENARIO("attention/stale-cache", stale_cache, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  expect_mean(spec);
  spec.kv_dtype = CUBINET_E4M3;
  expect_mean(spec);
}

SCENARIO("attention/stale-table-entries", stale_table_entries, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.max_kv_len = 64;
  spec.page_order = (int[]){1, 2, 0, 3};
  AttentionCase test = make_case(spec);
  memcpy(test.tables.host, (int[]){1, 2, 0, -1}, test.tables.bytes);
  upload(&test.tables);
  expect_right(&test);
  make_ramp(&test, 0, 1);
  expect_right(&test);
  expect_row(&test, 0, 0, 8);
  destroy_attention_case(&test);
}

/* Neither a page outside the pool nor a length outside the table is followed. */
static void wild_ids_and_lengths_with(AttentionSpec spec) {
  AttentionCase test = make_case(spec);
  int *length = (int *)test.lengths.host, *page = (int *)test.tables.host + 1;
  const int wild[] = {-1, INT32_MIN, INT32_MAX, test.args.page_count}, own = *page;
  test.spoilt = 0;
  for (int i = 0; i <= COUNT(wild); ++i) {
    *page = i < COUNT(wild) ? wild[i] : own;
    *length = i < COUNT(wild) ? spec.lengths[0] : INT32_MAX;
    upload(&test.tables);
    upload(&test.lengths);
    expect_right(&test);
  }
  *length = -5;
  upload(&test.lengths);
  EXPECT(launch_attention_case(&test, verdict) && download(&test.out));
  expect_row(&test, 0, 0, 0);
  destroy_attention_case(&test);
}

/* The process's first call, so the kernels are loaded during the capture. */
SCENARIO("attention/graph-with-loose-bound", graph_with_loose_bound, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.batch = 4;
  spec.lengths = (int[]){17, 0, 0, 0};
  spec.max_kv_len = 131072;
  AttentionCase test = make_case(spec);
  fill_device(&test.lengths, 1);
  begin_capture();
  EXPECT(launch_attention_case(&test, verdict));
  DriverGraphExec graph = end_capture();
  expect_untouched(&test);

  upload(&test.lengths);
  make_ramp(&test, 0, 1);
  GPU_CALL(cuGraphLaunch, graph, gpu.stream);
  EXPECT(verify_attention_case(&test, 0, verdict));
  for (int request = 0; request < 4; ++request) {
    expect_row(&test, request, 0, request == 0 ? 8 : 0);
    EXPECT(request == 0 || ((const float *)test.lse.host)[request] == -INFINITY);
  }
  GPU_CALL(cuGraphExecDestroy, graph);
  destroy_attention_case(&test);
}

SCENARIO("attention/dirty-workspace", dirty_workspace, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.lengths = (int[]){32768};
  AttentionCase test = make_case(spec);
  expect_right(&test);
  make_ramp(&test, 1, 0);
  begin_capture();
  EXPECT(launch_attention_case(&test, verdict));
  DriverGraphExec graph = end_capture();
  for (int round = 0; round < 3; ++round) {
    fill_device(&test.workspace, POISON);
    fill_device(&test.out, POISON);
    if (round == 0)
      EXPECT(launch_attention_case(&test, verdict));
    else
      GPU_CALL(cuGraphLaunch, graph, gpu.stream);
    EXPECT(verify_attention_case(&test, 0, verdict));
    expect_row(&test, 0, 0, 1);
  }
  GPU_CALL(cuGraphExecDestroy, graph);
  destroy_attention_case(&test);
}

SCENARIO("attention/workspace-of-largest-batch", workspace_of_largest_batch, OPEN_GPU) {
  int lengths[528];
  for (int i = 0; i < COUNT(lengths); ++i)
    lengths[i] = i % 50 == 0 ? 700 : 17;
  AttentionSpec spec = base_spec();
  spec.batch = COUNT(lengths);
  spec.lengths = lengths;
  AttentionCase test = make_case(spec);
  size_t bytes = 0;
  EXPECT(cubinet_attention_workspace(&test.args, NULL, &bytes) == CUBINET_OK);
  EXPECT(bytes > 0 && bytes == test.workspace.bytes);

  cubinet_attention_args args = test.args;
  --args.workspace_bytes;
  EXPECT(cubinet_attention(&args, gpu.stream) == CUBINET_WORKSPACE_TOO_SMALL);
  expect_untouched(&test);

  args = test.args;
  for (args.batch = 1; args.batch < spec.batch; args.batch += gpu.sim != NULL ? args.batch : 1)
    EXPECT(cubinet_attention(&args, gpu.stream) == CUBINET_OK);
  expect_right(&test);
  destroy_attention_case(&test);
}

/* Two requests, two heads, two tokens a page. One stride at a time is over 2^32 elements. */
static void far_strides_with(AttentionSpec spec) {
  const int64_t far = (1LL << 32) + 4096;
  spec.batch = spec.kv_heads = spec.page_size = 2;
  spec.lengths = (int[]){2, 2};
  spec.page_order = (int[]){1, 0, 2, 3};
  AttentionCase test = make_case(spec);
  expect_right(&test);
  Buffer arena = {.bytes = 4 * (size_t)far + 65536};
  GPU_CALL(cuMemAlloc_v2, &arena.device, arena.bytes);

  cubinet_attention_args args;
  const struct Tensor {
    const void **data;
    int64_t *strides[3]; /* null where there are fewer */
    int64_t row, element_bytes;
    bool is_output;
  } tensors[] = {
      {&args.k.data, {&args.k.page_stride, &args.k.token_stride, &args.k.head_stride}, 128, 2},
      {&args.v.data, {&args.v.page_stride, &args.v.token_stride, &args.v.head_stride}, 128, 2},
      {&args.q, {&args.q_token_stride, &args.q_head_stride}, 128, 2},
      {(const void **)&args.k.page_table, {&args.page_table_stride}, 1, 4},
      {(const void **)&args.out, {&args.out_token_stride, &args.out_head_stride}, 128, 2, true},
      {(const void **)&args.lse, {&args.lse_token_stride, &args.lse_head_stride}, 1, 4, true}};
  for (const struct Tensor *tensor = tensors; tensor < tensors + COUNT(tensors); ++tensor)
    for (int axis = 0; axis < 3 && tensor->strides[axis] != NULL; ++axis) {
      args = test.laid;
      const DriverAddress home = (uintptr_t)*tensor->data;
      DriverAddress near_rows[8], far_rows[8];
      for (int row = 0; row < 8; ++row) {
        near_rows[row] = home;
        far_rows[row] = arena.device;
        for (int i = 0; i < 3 && tensor->strides[i] != NULL; ++i) {
          const int64_t bytes = (row >> i & 1) * tensor->element_bytes;
          near_rows[row] += (DriverAddress)(bytes * *tensor->strides[i]);
          far_rows[row] += (DriverAddress)(bytes * (i == axis ? far : *tensor->strides[i]));
        }
      }
      *tensor->data = (void *)(uintptr_t)arena.device;
      *tensor->strides[axis] = far;

      const size_t row_bytes = (size_t)(tensor->row * tensor->element_bytes);
      fill_device(&test.out, POISON);
      fill_device(&test.lse, POISON);
      for (int row = 0; row < 8; ++row)
        GPU_CALL(cuMemcpyDtoD_v2, far_rows[row], near_rows[row], row_bytes);
      EXPECT(cubinet_attention(&args, gpu.stream) == CUBINET_OK);
      for (int row = 0; row < 8 && tensor->is_output; ++row)
        GPU_CALL(cuMemcpyDtoD_v2, near_rows[row], far_rows[row], row_bytes);
      EXPECT(verify_attention_case(&test, 0, verdict));
      for (int row = 0; row < 8; ++row)
        GPU_CALL(cuMemsetD8_v2, far_rows[row], POISON, row_bytes);
    }
  GPU_CALL(cuMemFree_v2, arena.device);
  destroy_attention_case(&test);
}

/* The offset of the page is 2^32 elements, which a 32-bit product turns into page 0. */
static void far_page_with(AttentionSpec spec) {
  enum { PAGE = 262144, PAGE_BYTES = 16384 * 2, USED_BYTES = 2 * 16 * 128 * 2 };
  spec.lengths = (int[]){16};
  spec.layout = HEAD_MAJOR;
  spec.page_order = (int[]){0, 1, 2};
  AttentionCase test = make_case(spec);
  make_ramp(&test, 1, 0);
  DriverAddress pool = 0;
  GPU_CALL(cuMemAlloc_v2, &pool, (PAGE + 1ULL) * PAGE_BYTES);
  GPU_CALL(cuMemsetD8_v2, pool, 0, PAGE_BYTES);
  GPU_CALL(cuMemcpyDtoD_v2, pool + 1ULL * PAGE * PAGE_BYTES, test.pool.device, USED_BYTES);
  GPU_CALL(cuMemcpyHtoD_v2, test.tables.device, &(int){PAGE}, sizeof(int));
  test.args.k.data = (void *)(uintptr_t)pool;
  test.args.v.data = (void *)(uintptr_t)(pool + USED_BYTES / 2);
  test.args.k.page_stride = test.args.v.page_stride = PAGE_BYTES / 2;
  test.args.page_count = PAGE + 1;
  expect_right(&test);
  expect_row(&test, 0, 0, 1);
  GPU_CALL(cuMemFree_v2, pool);
  destroy_attention_case(&test);
}

SCENARIO("attention/wild-ids-and-lengths", wild_ids_and_lengths, OPEN_GPU) {
  on_each_kernel(wild_ids_and_lengths_with);
}

SCENARIO("attention/far-strides", far_strides, OPEN_GPU) {
  on_each_kernel(far_strides_with);
}

SCENARIO("attention/far-page", far_page, OPEN_GPU) {
  on_each_kernel(far_page_with);
}

/* Calls that differ only in their pointers, as layers do, taking turns with calls of more shapes
 * than the library remembers. */
SCENARIO("attention/layers", layers, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.kv_dtype = CUBINET_E4M3;
  spec.scales = PER_TENSOR;
  spec.layout = ONE_POOL;
  spec.lengths = (int[]){600};
  spec.sinks = true;
  AttentionCase tests[60]; /* in pairs; more than a thread keeps plans for */
  for (int i = 0; i < COUNT(tests); ++i) {
    spec.window = i / 2 * 20;
    tests[i] = make_case(spec);
    tests[i].args.kv_lens = tests[0].args.kv_lens;
  }
  for (int i = 0; i < 3 * COUNT(tests); ++i)
    expect_right(&tests[i < COUNT(tests) ? i % 4 : i % COUNT(tests)]);

  tests[59].args.out = device_pointer(&tests[59].out, 8);
  tests[58].args.q = NULL;
  for (int i = 58; i < COUNT(tests); ++i)
    EXPECT(cubinet_attention(&tests[i].args, gpu.stream) == CUBINET_INVALID_ARGUMENT);
  for (int i = 0; i < COUNT(tests); ++i)
    destroy_attention_case(&tests[i]);
}

SCENARIO("attention/refusals-launch-nothing", refusals_launch_nothing, OPEN_GPU) {
  AttentionSpec spec = base_spec();
  spec.max_kv_len = 4096;
  AttentionCase test = make_case(spec);
  const long launches = gpu.sim != NULL ? gpu.sim->counts().launches : 0;
#define EXPECT_REFUSAL(field, value, status)                                                       \
  do {                                                                                             \
    cubinet_attention_args args = test.args;                                                       \
    args.field = value;                                                                            \
    EXPECT(cubinet_attention(&args, gpu.stream) == (status) && error_names(#field));               \
  } while (0)
  EXPECT_REFUSAL(head_dim, 7, CUBINET_UNSUPPORTED);
  EXPECT_REFUSAL(kv_heads, 3, CUBINET_INVALID_ARGUMENT);
  EXPECT_REFUSAL(k.data, NULL, CUBINET_INVALID_ARGUMENT);
  EXPECT_REFUSAL(q, device_pointer(&test.q, 2), CUBINET_INVALID_ARGUMENT);
  EXPECT_REFUSAL(workspace, NULL, CUBINET_INVALID_ARGUMENT);
  EXPECT_REFUSAL(workspace_bytes, 16, CUBINET_WORKSPACE_TOO_SMALL);
  EXPECT_REFUSAL(page_table_stride, 2, CUBINET_INVALID_ARGUMENT);
  EXPECT_REFUSAL(kernel_name, "no_such_kernel", CUBINET_INVALID_ARGUMENT);
  EXPECT_REFUSAL(out_dtype, CUBINET_INT4, CUBINET_UNSUPPORTED);
  EXPECT(gpu.sim == NULL || gpu.sim->counts().launches == launches);
  expect_untouched(&test);
  destroy_attention_case(&test);
  expect_mean(base_spec());
}
