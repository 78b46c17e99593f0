#include "check/sparse/select_case.h"

#include <stdlib.h>
#include <string.h>

#include "check/formats.h"
#include "check/sparse/rows.h"

enum { Q, WEIGHTS, OFFSETS, LENGTHS, FIRST_KEYS, POOL, SCALES, TABLE };
enum { WIDEST_KEY = 128 };

typedef cubinet_select_keys_args Args;

/* The keys that a query sees, and the group that is still open or -1. */
typedef struct View {
  int request, query;
  int begin, end, open_group;
} View;

static int lists_of(const Args *args) {
  return args->flags & CUBINET_SELECT_KEYS_EACH_HEAD ? args->q_heads : 1;
}

static int divided_up(int a, int b) {
  return (a + b - 1) / b;
}

static cubinet_status launch(const RowCase *test) {
  return cubinet_select_keys(&test->select_keys, gpu.stream);
}

/* Returns its scale. Without pages, a request has max_kv_len rows. */
static double read_key(const RowCase *test, int request, int key, double *values) {
  const Args *args = &test->select_keys;
  const int size = args->page_size != 0 ? args->page_size : args->max_kv_len;
  const int64_t page =
      args->page_size != 0
          ? integers(&test->inputs[TABLE])[request * args->page_table_stride + key / size]
          : request;
  const int64_t start =
      page * (args->row_format != 0 ? args->k.page_stride : (int64_t)size * args->head_dim);
  read_values(&test->inputs[POOL], args->dtype,
              (size_t)(start + (int64_t)(key % size) * args->head_dim), (size_t)args->head_dim,
              values);
  return args->row_format != 0
             ? float_at(&test->inputs[POOL], (size_t)(start / 4 + 32 * (int64_t)size + key % size),
                        0)
             : float_at(&test->inputs[SCALES], (size_t)(page * size + key % size), 1);
}

/* `size` gets the largest sum of the terms' magnitudes. */
static double expected_score(const RowCase *test, View view, int list, int unit, double *size) {
  const Args *args = &test->select_keys;
  double best = -INFINITY, k[WIDEST_KEY], q[WIDEST_KEY];
  for (int key = unit * args->block; key < (unit + 1) * args->block && key < view.end; ++key) {
    if (key < view.begin)
      continue;
    const double scale = read_key(test, view.request, key, k);
    double score = 0, magnitude = 0;
    for (int head = list; head < args->q_heads; head += lists_of(args)) {
      const size_t row = (size_t)view.query * (size_t)args->q_heads + (size_t)head;
      const double weight = scale * float_at(&test->inputs[WEIGHTS], row, 1);
      double product = 0;
      read_values(&test->inputs[Q], args->dtype, row * (size_t)args->head_dim,
                  (size_t)args->head_dim, q);
      for (int i = 0; i < args->head_dim; ++i) {
        product += q[i] * k[i];
        magnitude += fabs(weight * q[i] * k[i]);
      }
      score += weight * (args->flags & CUBINET_SELECT_KEYS_NO_RELU ? product : fmax(product, 0));
    }
    best = fmax(best, score);
    *size = fmax(*size, magnitude);
  }
  return best;
}

static int descending(const void *a, const void *b) {
  return (*(const float *)a < *(const float *)b) - (*(const float *)a > *(const float *)b);
}

static void expect_list(const Args *args, const float *scores, int first, int end, int winners,
                        int *list) {
  const int count = end - first;
  float *sorted = allocate((size_t)count + 1, sizeof *sorted);
  bool is_lost = false;
  for (int i = 0; i < count && count > winners; ++i)
    is_lost |= isnan(sorted[i] = scores[first + i]) != 0;
  for (int i = 0; i < args->selected_count; ++i)
    list[i] = is_lost ? CUBINET_SELECTED_LOST : i < count ? first + i : -1;
  if (count > winners && !is_lost) {
    qsort(sorted, (size_t)count, sizeof *sorted, descending);
    const float last = sorted[winners - 1];
    int ties = 0;
    for (int i = 0; i < winners; ++i)
      ties += sorted[i] == last;
    for (int unit = first; unit < end; ++unit)
      if (scores[unit] > last || (scores[unit] == last && ties-- > 0))
        *list++ = unit;
  }
  free(sorted);
}

static void verify_list(const RowCase *test, View view, int list, Verdict *verdict) {
  const Args *args = &test->select_keys;
  const SelectShape *shape = test->shape;
  const int64_t row = (int64_t)view.query * lists_of(args) + list;
  const Buffer *all = shape->kind == RANDOM_KEYS ? &test->second_out : &test->inputs[Q];
  const float *scores = (const float *)all->host + row * args->scores_stride;
  const int end = divided_up(view.end, args->block);
  const int first = view.begin < view.end ? view.begin / args->block : end;
  for (int unit = 0; unit < args->scores_stride && shape->kind == RANDOM_KEYS;
       unit += shape->is_timed ? 997 : 1) {
    double size = 0;
    const double expected = unit < first || unit >= end ? NAN
                            : unit >= end - args->keep_last
                                ? INFINITY
                                : expected_score(test, view, list, unit, &size);
    if (isnan(expected)
            ? !isnan(scores[unit])
            : scores[unit] != expected && !(fabs(scores[unit] - expected) <= 2e-6 * size))
      fail(verdict, "query %d, list %d, unit %d scores %g for %g; %d heads of %d, blocks of %d",
           view.query, list, unit, scores[unit], expected, args->q_heads, args->head_dim,
           args->block);
  }
  if (args->selected == NULL)
    return;
  const bool adds_group = args->flags & CUBINET_SELECT_KEYS_OPEN_GROUP;
  int *expected = allocate((size_t)args->selected_count, sizeof *expected);
  expect_list(args, scores, first, end, (int)args->selected_count - adds_group, expected);
  if (adds_group)
    expected[args->selected_count - 1] = view.open_group;
  if (memcmp(expected, integers(&test->out) + row * args->selected_count,
             sizeof(int) * (size_t)args->selected_count) != 0)
    fail(verdict, "query %d, list %d is not the best %d of units %d to %d; scores of kind %d",
         view.query, list, (int)args->selected_count, first, end, shape->kind);
  free(expected);
}

static void verify(const RowCase *test, Verdict *verdict) {
  const Args *args = &test->select_keys;
  const int *offsets = integers(&test->inputs[OFFSETS]), group = args->tokens_per_key;
  for (int request = 0; request < args->batch; ++request)
    for (int query = offsets[request]; query < offsets[request + 1]; ++query) {
      const int tokens =
          integers(&test->inputs[LENGTHS])[request] - offsets[request + 1] + query + 1;
      const int first = args->first_keys != NULL ? integers(&test->inputs[FIRST_KEYS])[request] : 0;
      const View view = {request, query, divided_up(first, group), tokens / group,
                         tokens % group != 0 ? tokens / group : -1};
      for (int list = 0; list < lists_of(args); ++list)
        verify_list(test, view, list, verdict);
    }
}

static void make_requests(RowCase *test, const SelectShape *shape, Random *random) {
  Args *args = &test->select_keys;
  test->inputs[OFFSETS] = create_input(sizeof(int) * ((size_t)args->batch + 1));
  test->inputs[LENGTHS] = create_input(sizeof(int) * (size_t)args->batch);
  test->inputs[FIRST_KEYS] = create_input(sizeof(int) * (size_t)args->batch);
  int *offsets = integers(&test->inputs[OFFSETS]);
  offsets[0] = 0;
  for (int i = 0; i < args->batch; ++i) {
    const bool is_full = shape->is_timed || i == 0;
    const int queries = is_full ? args->max_q_len : random_below(random, args->max_q_len + 1);
    const int earlier = args->max_kv_len - queries,
              own = is_full ? earlier : random_below(random, earlier);
    offsets[i + 1] = offsets[i] + queries;
    integers(&test->inputs[LENGTHS])[i] = own + queries;
    integers(&test->inputs[FIRST_KEYS])[i] = random_below(random, own / 2);
  }
  for (int i = OFFSETS; i <= FIRST_KEYS; ++i)
    upload(&test->inputs[i]);
  args->q_count = offsets[args->batch];
  args->q_offsets = shape->is_timed ? NULL : device_pointer(&test->inputs[OFFSETS], 0);
  args->kv_lens = device_pointer(&test->inputs[LENGTHS], 0);
  args->first_keys = shape->has_first_keys ? device_pointer(&test->inputs[FIRST_KEYS], 0) : NULL;
}

static void make_table(RowCase *test, const SelectShape *shape, Random *random) {
  Args *args = &test->select_keys;
  const int tokens = args->page_size * args->tokens_per_key;
  const int pages = divided_up(args->max_kv_len, tokens);
  args->page_count = args->batch * pages;
  args->page_table_stride = shape->room != 0 ? divided_up(shape->room, tokens) : pages;
  Buffer order = create_shuffled(args->page_count, random);
  test->inputs[TABLE] = create_input(sizeof(int) * (size_t)(args->batch * args->page_table_stride));
  for (int i = 0; i < args->page_count; ++i)
    integers(&test->inputs[TABLE])[i / pages * args->page_table_stride + i % pages] =
        integers(&order)[i];
  upload(&test->inputs[TABLE]);
  destroy_buffer(&order);
  args->k.page_table = device_pointer(&test->inputs[TABLE], 0);
}

static void make_keys(RowCase *test, const SelectShape *shape, Random *random) {
  Args *args = &test->select_keys;
  if (args->page_size != 0)
    make_table(test, shape, random);
  const int size = args->page_size != 0 ? args->page_size : args->max_kv_len;
  const int keys = size * (args->page_size != 0 ? args->page_count : args->batch);
  if (args->row_format != 0) {
    const Rows rows = random_rows(
        (Rows){args->row_format, .page_size = size, .page_count = args->page_count}, random);
    test->inputs[POOL] = rows.pool;
    args->k.page_stride = (int64_t)rows.page_bytes;
  } else {
    test->inputs[POOL] = create_matrix(args->dtype, keys, args->head_dim, 0, 1, random);
  }
  if (args->row_format == 0 && args->dtype == CUBINET_E4M3) {
    test->inputs[SCALES] = create_floats((size_t)keys, 0.5, 1.5, random);
    args->k.scales = device_pointer(&test->inputs[SCALES], 0);
    args->k.scale_mode = CUBINET_SCALE_PER_TOKEN;
  }
  const int rows = (int)args->q_count * args->q_heads;
  test->inputs[Q] = create_matrix(args->dtype, rows, args->head_dim, 0, 1, random);
  if (shape->has_weights)
    test->inputs[WEIGHTS] = create_floats((size_t)rows, -0.5, 1, random);
  args->k.data = device_pointer(&test->inputs[POOL], 0);
  args->q = device_pointer(&test->inputs[Q], 0);
  args->weights = device_pointer(&test->inputs[WEIGHTS], 0);
}

static Buffer create_scores(ScoreKind kind, size_t count, Random *random) {
  static const float few[] = {-INFINITY, -1, -0.0F, 0, 0, -0.0F, 1e-40F, INFINITY};
  const Buffer scores = create_input(sizeof(float) * count);
  for (size_t i = 0; i < count; ++i)
    ((float *)scores.host)[i] = kind == FEW_SCORES     ? few[random_below(random, COUNT(few))]
                                : kind == CLOSE_SCORES ? (float)(1 + 1e-5 * random_fraction(random))
                                : kind == ONE_NAN && i == 7 ? -NAN
                                                            : (float)random_normal(random);
  upload(&scores);
  return scores;
}

static cubinet_status make_workspace(RowCase *test, cubinet_plan *plan) {
  const cubinet_status status = cubinet_select_keys_match(&test->select_keys, &gpu.device, plan);
  destroy_buffer(&test->workspace);
  test->workspace = create_scratch(plan->workspace_bytes);
  test->select_keys.workspace = device_pointer(&test->workspace, 0);
  test->select_keys.workspace_bytes = plan->workspace_bytes;
  return status;
}

cubinet_status create_select_case(RowCase *test, RowShape given, Random *random,
                                  cubinet_plan *plan) {
  const SelectShape *shape = given.more;
  *test = (RowCase){.select_keys = shape->args, .launch = launch, .verify = verify, .shape = shape};
  Args *args = &test->select_keys;
  args->size = sizeof *args;
  args->block += args->block == 0;
  args->tokens_per_key += args->tokens_per_key == 0;
  make_requests(test, shape, random);
  args->scores_stride = divided_up(args->max_kv_len / args->tokens_per_key, args->block);
  const size_t rows = (size_t)(args->q_count * lists_of(args));
  const size_t scores = rows * (size_t)args->scores_stride;
  if (shape->kind == RANDOM_KEYS) {
    make_keys(test, shape, random);
    test->second_out = create_output(sizeof(float) * scores);
  } else {
    test->inputs[Q] = create_scores(shape->kind, scores, random);
  }
  args->scores =
      device_pointer(shape->kind == RANDOM_KEYS ? &test->second_out : &test->inputs[Q], 0);
  if (args->selected_count != 0)
    test->out = create_output(sizeof(int) * rows * (size_t)args->selected_count);
  args->selected = device_pointer(&test->out, 0);
  return make_workspace(test, plan);
}

void check_lists_without_scores(RowCase *test, Verdict *verdict) {
  const SelectShape *shape = test->shape;
  Args *args = &test->select_keys;
  args->scores = NULL;
  args->scores_stride = 0;
  args->max_kv_len = shape->room != 0 ? shape->room : args->max_kv_len;
  unsigned char *before = memcpy(allocate(test->out.bytes, 1), test->out.host, test->out.bytes);
  fill_device(&test->out, 0x7e);
  if (make_workspace(test, &(cubinet_plan){sizeof(cubinet_plan)}) != CUBINET_OK ||
      launch(test) != CUBINET_OK)
    fail(verdict, "%s", cubinet_last_error());
  GPU_CALL(cuStreamSynchronize, gpu.stream);
  if (!download(&test->out) || !guards_are_intact(&test->workspace) ||
      memcmp(before, test->out.host, test->out.bytes) != 0)
    fail(verdict, "the lists differ without scores, with room for %d tokens", args->max_kv_len);
  free(before);
}
