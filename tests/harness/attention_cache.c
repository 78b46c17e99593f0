/* The KV cache of an attention case, in any of the layouts that runtimes use. */
#include <stdlib.h>
#include <string.h>

#include "harness/attention_case.h"
#include "reference/formats.h"

double code_spread(const AttentionSpec *spec) {
  if (spec->kv_dtype == CUBINET_E4M3)
    return spec->small_codes ? 0.01 : 100;
  return spec->kv_dtype == CUBINET_INT8 ? 40 : 1;
}

static bool by_offset(const AttentionSpec *spec) {
  return spec->addressing >= BY_OFFSET;
}

static bool is_packed(const AttentionSpec *spec) {
  return by_offset(spec) && spec->page_size == 0;
}

static int pages_of(const AttentionSpec *spec, int length) {
  return (length + spec->page_size - 1) / spec->page_size;
}

static void shuffle(int *items, int count, Random *random) {
  for (int i = 0; i < count; ++i) {
    const int other = random_below(random, i + 1);
    items[i] = items[other];
    items[other] = i;
  }
}

/* Rows are shuffled, with one to spare. Offsets start at 1, and some leave room unused. */
static void make_places(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  test->places = create_input(sizeof(int) * ((size_t)spec->batch + 1));
  int *places = (int *)test->places.host, size = spec->batch + 1;
  if (by_offset(spec)) {
    places[0] = 1;
    for (int i = 0; i < spec->batch; ++i)
      places[i + 1] = places[i] + (spec->addressing == BY_OFFSET ? i % 2 : 0) +
                      (is_packed(spec) ? spec->lengths[i] : pages_of(spec, spec->lengths[i]));
    size = places[spec->batch];
  } else {
    shuffle(places, size, random);
  }
  upload(&test->places);
  *(is_packed(spec)   ? &args->kv_offsets
    : by_offset(spec) ? &args->page_table_offsets
                      : &args->page_table_rows) = device_pointer(&test->places, 0);
  if (spec->page_size > 0)
    args->page_table_size = size;
  else
    args->page_count = size;
}

/* A request's row, or its offset. */
static int place_of(const AttentionCase *test, int request) {
  return test->places.host != NULL ? ((const int *)test->places.host)[request] : request;
}

static int *table_entries(const AttentionCase *test, bool values, int request) {
  int *table = (int *)(test->tables.host +
                       (values && test->spec.layout == ONE_POOL ? test->tables.bytes / 2 : 0));
  return table +
         place_of(test, request) * (by_offset(&test->spec) ? 1 : test->laid.page_table_stride);
}

static bool page_is_seen(const AttentionSpec *spec, int request, int entry) {
  const ReferenceMask mask = request_mask(spec, request);
  for (int key = entry * spec->page_size;
       key < spec->lengths[request] && key / spec->page_size == entry; ++key)
    if (reference_sees(&mask, key))
      return true;
  return false;
}

/* An entry that no visible key is on names a page of NaN, or none at all. */
static void make_tables(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int tables = spec->layout == ONE_POOL ? 2 : 1;
  args->page_count = spec->timed ? 0 : SPARE_PAGES;
  for (int request = 0; request < spec->batch; ++request)
    args->page_count += tables * pages_of(spec, spec->lengths[request]);
  int *ids = allocate((size_t)args->page_count, sizeof *ids);
  shuffle(ids, args->page_count, random);
  if (spec->page_order != NULL)
    memcpy(ids, spec->page_order, (size_t)args->page_count * sizeof *ids);

  int64_t entries = spec->addressing == BY_REQUEST ? spec->batch : args->page_table_size;
  if (!by_offset(spec)) {
    args->page_table_stride = pages_of(spec, args->max_kv_len) + (spec->padded ? 3 : 0);
    entries *= args->page_table_stride;
  }
  test->tables = create_input(sizeof(int) * (size_t)(tables * entries));
  const int unused[] = {ids[args->page_count - 1], -1, INT32_MAX};
  for (int64_t i = 0; i < tables * entries; ++i)
    ((int *)test->tables.host)[i] = unused[i % 3];
  for (int row = 0, taken = 0; row < tables * spec->batch; ++row) {
    const int request = row % spec->batch;
    for (int i = 0; i < pages_of(spec, spec->lengths[request]); ++i, ++taken)
      if (page_is_seen(spec, request, i))
        table_entries(test, row >= spec->batch, request)[i] = ids[taken];
  }
  upload(&test->tables);
  free(ids);
  args->k.page_table = device_pointer(&test->tables, 0);
  if (tables == 2)
    args->v.page_table = device_pointer(&test->tables, test->tables.bytes / 2);
}

static void set_strides(cubinet_cache *cache, int64_t page, int64_t token, int64_t head) {
  cache->page_stride = page;
  cache->token_stride = token;
  cache->head_stride = head;
}

/* Returns the elements in the pool. */
static size_t lay_out_pool(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int64_t pages = is_packed(spec) ? 1 : args->page_count > 0 ? args->page_count : args->batch;
  const int64_t tokens = is_packed(spec)       ? args->page_count
                         : args->page_size > 0 ? args->page_size
                                               : args->max_kv_len;
  const int64_t heads = args->kv_heads, rows = tokens * heads;
  const int64_t key = args->head_dim, both = key + args->head_dim_v;
  const int64_t shared = spec->layout == JOINT_ROWS ? both : key > both - key ? key : both - key;
  for (int values = 0; values < 2; ++values) {
    cubinet_cache *cache = values ? &args->v : &args->k;
    const int64_t own = values ? args->head_dim_v : key;
    if (spec->layout <= INTERLEAVED)
      set_strides(cache, rows * (spec->layout == TOKEN_MAJOR ? own : both), heads * own, own);
    else if (spec->layout == HEAD_MAJOR)
      set_strides(cache, rows * both, own, tokens * own);
    else
      set_strides(cache, rows * shared, shared, tokens * shared);
  }
  const int64_t v_offsets[LAYOUT_COUNT] = {pages * rows * key, rows * key, rows * key, key, 0};
  test->v_offset = (size_t)v_offsets[spec->layout];
  return (size_t)(pages * rows * (spec->layout == ONE_POOL ? shared : both));
}

size_t cache_row(const AttentionCase *test, bool values, int request, int token, int kv_head) {
  const AttentionSpec *spec = &test->spec;
  const cubinet_cache *cache = values ? &test->laid.v : &test->laid.k;
  int page = is_packed(spec) ? 0 : place_of(test, request);
  if (spec->page_size > 0) {
    page = table_entries(test, values, request)[token / spec->page_size];
    token %= spec->page_size;
  }
  if (is_packed(spec))
    token += place_of(test, request);
  return (values ? test->v_offset : 0) +
         (size_t)(page * cache->page_stride + token * cache->token_stride +
                  kv_head * cache->head_stride);
}

static void paint_request(const AttentionCase *test, int request, const Palette *palette,
                          Random *random) {
  const AttentionSpec *spec = &test->spec;
  const ReferenceMask mask = request_mask(spec, request);
  for (int token = 0; token < spec->lengths[request]; ++token)
    for (int i = 0; i < 2 * spec->kv_heads && reference_sees(&mask, token); ++i)
      paint(&test->pool, palette, cache_row(test, i % 2, request, token, i / 2),
            (size_t)(i % 2 ? spec->head_dim_v : spec->head_dim), random);
}

static void make_pool(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  const size_t size = format_bytes(spec->kv_dtype), bytes = size * lay_out_pool(test);
  Palette palette;
  mix_palette(&palette, spec->kv_dtype, code_spread(spec), random);
  test->pool = spec->timed ? create_repeating(bytes) : create_input(bytes);
  if (spec->timed)
    paint(&test->pool, &palette, 0, test->pool.period / size, random);
  for (int request = 0; request < spec->batch && !spec->timed; ++request)
    paint_request(test, request, &palette, random);
  upload(&test->pool);
  test->laid.k.data = device_pointer(&test->pool, 0);
  test->laid.v.data = device_pointer(&test->pool, test->v_offset * size);
}

/* K's scales, then V's. */
static void make_scales(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  const size_t count = spec->scales == PER_HEAD ? (size_t)spec->kv_heads : 1;
  test->scales = create_input(2 * count * sizeof(float));
  for (size_t i = 0; i < 2 * count; ++i)
    ((float *)test->scales.host)[i] = (float)((0.5 + random_fraction(random)) / code_spread(spec));
  upload(&test->scales);
  test->laid.k.scales = device_pointer(&test->scales, 0);
  test->laid.v.scales = device_pointer(&test->scales, count * sizeof(float));
  test->laid.k.scale_mode = test->laid.v.scale_mode =
      spec->scales == PER_HEAD ? CUBINET_SCALE_PER_HEAD : CUBINET_SCALE_PER_TENSOR;
}

void make_attention_cache(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  if (spec->addressing != BY_REQUEST)
    make_places(test, random);
  if (spec->page_size > 0)
    make_tables(test, random);
  make_pool(test, random);
  if (format_bytes(spec->kv_dtype) == 1 && spec->scales != NO_SCALES)
    make_scales(test, random);
}
