#include "check/sparse/latent.h"

#include "check/attention/reference.h"
#include "check/case_names.h"
#include "check/formats.h"
#include "check/rows/case.h"
#include "check/sparse/rows.h"

enum { Q, LISTS, LENGTHS, SINKS, POOL, TABLE, SECOND_POOL, SECOND_TABLE };
enum { VALUES = 512, MOST_VERIFIED_ROWS = 300 };

/* Every request has `pages` of each cache, which is all of it that the lists can reach. */
typedef struct Shape {
  const char *kernel_name;
  Rows caches[2]; /* the second has no pages unless there is a window */
  int heads, batch, q_len, pages;
  int count; /* of a list; 0 for dense attention */
  int window;
  bool has_slots, has_sinks, is_timed;
} Shape;

static cubinet_status launch(const RowCase *test) {
  return cubinet_attention(&test->attention, gpu.stream);
}

static Rows cache_of(const RowCase *test, int number) {
  Rows rows = ((const Shape *)test->shape)->caches[number];
  rows.pool = test->inputs[number == 0 ? POOL : SECOND_POOL];
  return rows;
}

static int slot_of(const RowCase *test, int cache, int request, int position) {
  const Shape *shape = test->shape;
  const int size = shape->caches[cache].page_size;
  const int *table = integers(&test->inputs[cache == 0 ? TABLE : SECOND_TABLE]);
  return table[request * shape->pages + position / size] * size + position % size;
}

/* A code is scaled in fp32, and then rounded to bf16. */
static void add_key(const Rows *rows, int slot, double *k, double *v, ReferenceKeys *keys) {
  double *key = k + (size_t)keys->length * keys->head_dim;
  read_row(rows, slot, key);
  for (int i = 0; i < rows->codes; ++i)
    key[i] = decode_value(CUBINET_BF16, encode_value(CUBINET_BF16, (float)key[i]));
  memcpy(v + (size_t)keys->length++ * VALUES, key, sizeof(double[VALUES]));
}

static ReferenceKeys gather_keys(const RowCase *test, int query, double *k, double *v) {
  const Shape *shape = test->shape;
  const int request = query / shape->q_len, listed = shape->window != 0;
  const int end =
      integers(&test->inputs[LENGTHS])[request] - shape->q_len + query % shape->q_len + 1;
  const Rows own = cache_of(test, 0), other = cache_of(test, listed);
  ReferenceKeys keys = {k, v, 0, (size_t)own.channels, VALUES};
  for (int key = 0; key < end; ++key)
    if (shape->count == 0 || key >= end - shape->window)
      add_key(&own, slot_of(test, 0, request, key), k, v, &keys);
  const int limit = shape->has_slots ? other.page_count * other.page_size
                    : listed         ? shape->pages * other.page_size
                                     : end;
  for (int i = 0; i < shape->count; ++i) {
    const int entry = integers(&test->inputs[LISTS])[query * shape->count + i];
    if (entry >= 0 && entry < limit)
      add_key(&other, shape->has_slots ? entry : slot_of(test, listed, request, entry), k, v,
              &keys);
  }
  return keys;
}

static void verify_row(const RowCase *test, const ReferenceKeys *keys, size_t row,
                       Verdict *verdict) {
  const Shape *shape = test->shape;
  const cubinet_dtype dtype = test->attention.dtype;
  const double sink = float_at(&test->inputs[SINKS], row % (size_t)shape->heads, 0);
  double q[WIDEST_ROW], actual[VALUES], expected[VALUES], difference = 0, norm = 0;
  read_values(&test->inputs[Q], dtype, row * keys->head_dim, keys->head_dim, q);
  read_values(&test->out, dtype, row * VALUES, VALUES, actual);
  const double lse = reference_attention(&(ReferenceQuery){q, 1 / sqrt((double)keys->head_dim),
                                                           .sink = shape->has_sinks ? &sink : NULL},
                                         keys, expected);
  for (int i = 0; i < VALUES; ++i) {
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  const double error = difference == 0 ? 0 : sqrt(difference / norm);
  const double sum = float_at(&test->second_out, row, lse);
  verdict->error = fmax(verdict->error, error);
  if (!(error <= row_tolerance(dtype)) || !(sum == lse || fabs(sum - lse) <= 1e-2))
    fail(verdict, "row %zu: error %.2g and lse %g for %g, in format %d, %d heads, window %d", row,
         error, sum, lse, shape->caches[0].format, shape->heads, shape->window);
}

static void verify(const RowCase *test, Verdict *verdict) {
  const Shape *shape = test->shape;
  const int queries = shape->batch * shape->q_len;
  const size_t room = (size_t)shape->count + (size_t)test->attention.max_kv_len;
  double *k = allocate(room * WIDEST_ROW, sizeof *k), *v = allocate(room * VALUES, sizeof *v);
  const int step = shape->is_timed ? queries * shape->heads / MOST_VERIFIED_ROWS + 1 : 1;
  for (int query = queries - 1; query >= 0; query -= step) {
    const ReferenceKeys keys = gather_keys(test, query, k, v);
    for (int head = 0; head < shape->heads; ++head)
      verify_row(test, &keys, (size_t)query * (size_t)shape->heads + (size_t)head, verdict);
  }
  free(k);
  free(v);
}

/* A timed list is full, and has a key from each of `count` equal stretches. The others also have
 * repeats, holes and entries out of reach, and the first query's is empty. */
static Buffer create_lists(const Shape *shape, Random *random) {
  const int pages = shape->pages * (shape->has_slots ? shape->batch : 1);
  const int reach = pages * shape->caches[shape->window != 0].page_size;
  const int stretch = (reach - shape->q_len + 1) / shape->count;
  const Buffer lists =
      create_input(sizeof(int) * (size_t)(shape->batch * shape->q_len * shape->count));
  for (int i = 0; i < shape->batch * shape->q_len * shape->count; ++i)
    integers(&lists)[i] = shape->is_timed
                              ? i % shape->count * stretch + random_below(random, stretch)
                          : i < shape->count || one_in(random, 8) ? -1
                          : one_in(random, 16)                    ? INT32_MAX
                                                                  : random_below(random, reach + 1);
  upload(&lists);
  return lists;
}

static void make_caches(RowCase *test, Shape *shape, Random *random) {
  for (int i = 0; i <= (shape->window != 0); ++i) {
    shape->caches[i].page_count = shape->batch * shape->pages;
    shape->caches[i] = random_rows(shape->caches[i], random);
    test->inputs[i == 0 ? POOL : SECOND_POOL] = shape->caches[i].pool;
    test->inputs[i == 0 ? TABLE : SECOND_TABLE] =
        create_shuffled(shape->caches[i].page_count, random);
  }
  const int room = shape->pages * shape->caches[0].page_size;
  test->inputs[LENGTHS] = create_input(sizeof(int) * (size_t)shape->batch);
  for (int i = 0; i < shape->batch; ++i)
    integers(&test->inputs[LENGTHS])[i] =
        room - (shape->is_timed ? 0 : random_below(random, room / 2));
  upload(&test->inputs[LENGTHS]);
}

static cubinet_attention_args describe(const RowCase *test, const Shape *shape) {
  const Rows *own = &shape->caches[0], *second = &shape->caches[1];
  const size_t unit = own->format != 0 ? 1 : 2;
  const bool has_second_table = shape->window != 0 && !shape->has_slots;
  return (cubinet_attention_args){
      .size = sizeof(cubinet_attention_args),
      .flags = CUBINET_ATTENTION_LATENT |
               (shape->has_slots ? CUBINET_ATTENTION_SELECTED_SLOTS : 0U) |
               (shape->has_slots && shape->window == 0 ? 0U : CUBINET_ATTENTION_CAUSAL),
      .dtype = own->dtype,
      .kv_dtype = own->format != 0 ? CUBINET_E4M3 : own->dtype,
      .batch = shape->batch,
      .q_heads = shape->heads,
      .kv_heads = 1,
      .head_dim = own->channels,
      .head_dim_v = VALUES,
      .max_q_len = shape->q_len,
      .max_kv_len = shape->pages * own->page_size,
      .page_size = own->page_size,
      .page_count = own->page_count,
      .q = device_pointer(&test->inputs[Q], 0),
      .out = device_pointer(&test->out, 0),
      .lse = device_pointer(&test->second_out, 0),
      .k = {device_pointer(&test->inputs[POOL], 0), (int64_t)(own->page_bytes / unit),
            own->format != 0 ? 0 : own->channels, own->format != 0 ? 0 : own->channels,
            .page_table = device_pointer(&test->inputs[TABLE], 0)},
      .kv_lens = device_pointer(&test->inputs[LENGTHS], 0),
      .kernel_name = shape->kernel_name,
      .sinks = device_pointer(&test->inputs[SINKS], 0),
      .window = shape->window,
      .selected = device_pointer(&test->inputs[LISTS], 0),
      .selected_count = shape->count,
      .second_cache = device_pointer(&test->inputs[SECOND_POOL], 0),
      .second_page_stride = (int64_t)(second->page_bytes / unit),
      .second_page_table = has_second_table ? device_pointer(&test->inputs[SECOND_TABLE], 0) : NULL,
      .second_page_table_stride = has_second_table ? shape->pages : 0,
      .second_page_size = second->page_size,
      .second_page_count = second->page_count,
      .row_format = own->format};
}

static cubinet_status create(RowCase *test, RowShape given, Random *random, cubinet_plan *plan) {
  Shape *shape = given.more;
  const int rows = shape->batch * shape->q_len * shape->heads;
  *test = (RowCase){.launch = launch, .verify = verify, .shape = shape};
  make_caches(test, shape, random);
  test->inputs[Q] = create_matrix(shape->caches[0].dtype, rows, shape->caches[0].channels, 0,
                                  shape->is_timed ? 1 : 3, random);
  if (shape->count != 0)
    test->inputs[LISTS] = create_lists(shape, random);
  if (shape->has_sinks)
    test->inputs[SINKS] = create_floats((size_t)shape->heads, -4, 8, random);
  test->out = create_output(2 * (size_t)rows * VALUES);
  if (!shape->is_timed)
    test->second_out = create_output(sizeof(float) * (size_t)rows);
  test->attention = describe(test, shape);
  const cubinet_status status = cubinet_attention_match(&test->attention, &gpu.device, plan);
  test->workspace = create_scratch(plan->workspace_bytes);
  test->attention.workspace = device_pointer(&test->workspace, 0);
  test->attention.workspace_bytes = plan->workspace_bytes;
  return status;
}

static void run(Shape shape, Random *random, Verdict *verdict) {
  if (shape.window != 0) {
    shape.caches[1] = shape.caches[0];
    shape.caches[1].page_size = 1 + random_below(random, 20);
  }
  RowCase test;
  if (create(&test, (RowShape){.more = &shape}, random, &(cubinet_plan){sizeof(cubinet_plan)}) ==
      CUBINET_OK)
    run_row_case(&test, verdict);
  else
    fail(verdict, "%s", cubinet_last_error());
  destroy_row_case(&test);
}

void check_sparse_latent(int index, Random *random, Verdict *verdict) {
  const cubinet_kernel kernel = kernel_at(index);
  const cubinet_dtype dtype = find_property(&kernel, "dtype")->max;
  const int tile = find_property(&kernel, "tile_rows")->max;
  for (int format = 0; format <= (dtype == CUBINET_BF16 ? CUBINET_ROWS_V41 : 0); ++format)
    for (int way = format == 0; way < 5; ++way) {
      const bool has_window = way >= 3;
      run((Shape){kernel.name,
                  {{format, dtype, way == 4 ? 576 : 512, .page_size = way % 2 ? 16 : 13}},
                  .heads = way == 1 ? tile + 3 : 1 + random_below(random, tile),
                  .batch = 2,
                  .q_len = way == 2 ? 1 : 2,
                  .pages = 5,
                  .count = way == 0   ? 0
                           : way == 2 ? 600
                                      : 1 + random_below(random, 90),
                  .window = has_window ? 1 + random_below(random, 60) : 0,
                  .has_slots = way == 2 || way == 3,
                  .has_sinks = one_in(random, 2)},
          random, verdict);
    }
}

/* Unless the name ends in a context, a request has just the keys of its list. */
static bool parse(const char *name, Shape *shape) {
  enum { LISTED = 2048, PAGE = 64 };
  *shape = (Shape){.batch = 1, .q_len = 1, .count = LISTED, .is_timed = true};
  if (!take_word(&name, "sparse-mla/"))
    return false;
  const bool decodes = take_word(&name, "decode/");
  if (!decodes && !take_word(&name, "prefill/"))
    return false;
  const bool is_fp8 = take_word(&name, "fp8/h");
  int context = LISTED;
  shape->caches[0] = (Rows){is_fp8 ? CUBINET_ROWS_MLA : 0, CUBINET_BF16, WIDEST_ROW, PAGE};
  if (!(is_fp8 || take_word(&name, "bf16/h")) || !take_number(&name, 1, 1024, &shape->heads, "/") ||
      !(decodes ? take_word(&name, "b") && take_number(&name, 1, 4096, &shape->batch, "")
                : take_number(&name, 1, 1 << 16, &shape->q_len, "")))
    return false;
  if (take_word(&name, "x") && !take_number(&name, 1, 1 << 20, &context, ""))
    return false;
  shape->pages = (context + PAGE - 1) / PAGE;
  return *name == '\0' && context >= LISTED + shape->q_len - 1;
}

bool is_sparse_latent_case(const char *name) {
  return parse(name, &(Shape){0});
}

void bench_sparse_latent(const char *kernel_name, Random *random, Result *result) {
  Shape shape;
  parse(result->name, &shape);
  shape.kernel_name = kernel_name;
  result->request =
      json_pack("{s:i, s:i, s:i, s:i, s:i, s:b}", "heads", shape.heads, "batch", shape.batch,
                "q_len", shape.q_len, "context", shape.pages * shape.caches[0].page_size,
                "selected", shape.count, "fp8", shape.caches[0].format != 0);
  time_row_case(create, (RowShape){.more = &shape}, random, result);
}
