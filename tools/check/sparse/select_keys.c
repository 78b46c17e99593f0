/* The cases that select_keys must pass, and its benchmark. */
#include "check/case_names.h"
#include "check/sparse/select_case.h"

static void run(SelectShape shape, Random *random, Verdict *verdict) {
  RowCase test;
  if (create_select_case(&test, (RowShape){.more = &shape}, random,
                         &(cubinet_plan){sizeof(cubinet_plan)}) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
  else
    run_row_case(&test, verdict);
  if (shape.kind == RANDOM_KEYS && verdict->outcome != FAILED)
    check_lists_without_scores(&test, verdict);
  destroy_row_case(&test);
}

static void check_score(int index, Random *random, Verdict *verdict) {
  enum { EACH = CUBINET_SELECT_KEYS_EACH_HEAD | CUBINET_SELECT_KEYS_NO_RELU };
  const cubinet_select_keys_args shapes[] = {
      {.q_heads = 64, .head_dim = 128, .page_size = 64, .max_kv_len = 300, .selected_count = 40},
      {.q_heads = 33, .head_dim = 128, .page_size = 5, .max_kv_len = 90, .selected_count = 60},
      {.q_heads = 7, .head_dim = 128, .max_kv_len = 2501, .selected_count = 9, .keep_last = 3},
      {.q_heads = 33, .head_dim = 128, .page_size = 48, .max_kv_len = 9000, .selected_count = 60},
      {.q_heads = 1, .head_dim = 16, .max_kv_len = 2500, .selected_count = 1},
      {.q_heads = 9, .head_dim = 80, .max_kv_len = 70, .selected_count = 9, .keep_last = 3},
      {.flags = EACH,
       .q_heads = 4,
       .head_dim = 64,
       .page_size = 128,
       .max_kv_len = 1400,
       .block = 128,
       .keep_last = 1,
       .selected_count = 4},
      {.flags = EACH,
       .q_heads = 7,
       .head_dim = 32,
       .page_size = 3,
       .max_kv_len = 50,
       .selected_count = 8},
      {.q_heads = 5,
       .head_dim = 48,
       .page_size = 16,
       .max_kv_len = 600,
       .block = 48,
       .selected_count = 3},
      {.flags = CUBINET_SELECT_KEYS_OPEN_GROUP,
       .q_heads = 16,
       .head_dim = 128,
       .page_size = 16,
       .max_kv_len = 333,
       .tokens_per_key = 4,
       .selected_count = 20}};
  const cubinet_kernel kernel = kernel_at(index);
  const cubinet_dtype dtype = find_property(&kernel, "dtype")->max;
  const int least_dim = find_property(&kernel, "head_dim")->min;
  const int page_multiple = find_property(&kernel, "page_keys")->multiple > 1 ? 16 : 1;
  for (int i = 0; i < COUNT(shapes); ++i) {
    if (shapes[i].page_size % page_multiple != 0 || shapes[i].head_dim < least_dim ||
        shapes[i].block > find_property(&kernel, "block")->max ||
        (shapes[i].flags == EACH && find_property(&kernel, "each_head")->max == 0))
      continue;
    SelectShape shape = {shapes[i], .has_weights = i % 3 != 2, .has_first_keys = one_in(random, 2)};
    shape.args.dtype = dtype;
    shape.args.batch = 3;
    shape.args.max_q_len = 1 + (i + 2) % 6;
    shape.args.row_format =
        dtype == CUBINET_E4M3 && shapes[i].head_dim == 128 && shapes[i].page_size != 0
            ? CUBINET_ROWS_INDEX
            : 0;
    shape.args.kernel_name = kernel.name;
    run(shape, random, verdict);
  }
  /* So many queries with so much room that their scores do not fit the workspace. */
  const int queries = gpu.device.sm_count * find_property(&kernel, "queries")->max + 9;
  run((SelectShape){{.dtype = dtype,
                     .batch = 1,
                     .q_heads = 2,
                     .head_dim = least_dim,
                     .max_q_len = queries,
                     .max_kv_len = queries + 30,
                     .page_size = 64,
                     .selected_count = 32,
                     .kernel_name = kernel.name},
                    .room = (1 << 26) / queries + 1},
      random, verdict);
}

static void check_top(int index, Random *random, Verdict *verdict) {
  static const int sizes[][2] = {{20, 1},       {1025, 1024},   {3000, 2048},
                                 {20000, 2048}, {20000, 19000}, {150000, 512}};
  for (ScoreKind kind = DISTINCT_SCORES; kind <= ONE_NAN; ++kind)
    for (int i = 0; i < COUNT(sizes); ++i)
      run((SelectShape){{.batch = i < 3 ? 2 : 1,
                         .max_q_len = i < 3 ? 2 : 1,
                         .max_kv_len = sizes[i][0],
                         .selected_count = sizes[i][1],
                         .kernel_name = kernel_at(index).name},
                        kind,
                        .has_first_keys = i % 2 == 0},
          random, verdict);
}

/* indexer/logits/BxN is the scores alone, and indexer/topK/BxN the choice among given ones. */
static bool parse(const char *name, SelectShape *shape) {
  *shape = (SelectShape){{.max_q_len = 1}, DISTINCT_SCORES, .is_timed = true};
  int count = 0;
  if (take_word(&name, "indexer/logits/"))
    *shape = (SelectShape){{.dtype = CUBINET_E4M3,
                            .q_heads = 64,
                            .head_dim = 128,
                            .max_q_len = 1,
                            .row_format = CUBINET_ROWS_INDEX,
                            .page_size = 64},
                           .has_weights = true,
                           .is_timed = true};
  else if (!take_word(&name, "indexer/top") || !take_number(&name, 1, 1 << 20, &count, "/"))
    return false;
  shape->args.selected_count = count;
  return take_number(&name, 1, 1024, &shape->args.batch, "x") &&
         take_number(&name, 1, 1 << 20, &shape->args.max_kv_len, "") && *name == '\0';
}

static bool is_case(const char *name) {
  return parse(name, &(SelectShape){0});
}

static void bench(const char *kernel_name, Random *random, Result *result) {
  SelectShape shape;
  parse(result->name, &shape);
  shape.args.kernel_name = kernel_name;
  result->request = json_pack("{s:i, s:i, s:i}", "batch", shape.args.batch, "context",
                              shape.args.max_kv_len, "selected", (int)shape.args.selected_count);
  time_row_case(create_select_case, (RowShape){.more = &shape}, random, result);
}

const Checks select_keys_checks = {
    (const Role[]){{"score", check_score}, {"top", check_top}, {NULL}},
    (const char *const[]){"indexer/logits/32x32768", "indexer/logits/1x131072",
                          "indexer/top2048/32x32768", "indexer/top2048/1x131072", NULL},
    is_case, bench};
