/* The KV cache of an attention case, in any of the layouts that runtimes use. */
#include <stdlib.h>
#include <string.h>

#include "check/attention/case.h"
#include "check/formats.h"

double code_spread(const AttentionSpec *spec) {
  if (spec->kv_dtype == CUBINET_E4M3)
    return spec->small_codes ? 0.01 : 100;
  return spec->kv_dtype == CUBINET_INT8 ? 40 : spec->kv_dtype == CUBINET_INT4 ? 3 : 1;
}

/* Whether what is asked for lies in a V of its own. */
static bool in_own_v(const AttentionCase *test, bool values) {
  return values && !test->spec.latent;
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
  int *table = (int *)(test->tables.host + (in_own_v(test, values) && test->spec.layout == ONE_POOL
                                                ? test->tables.bytes / 2
                                                : 0));
  return table +
         place_of(test, request) * (by_offset(&test->spec) ? 1 : test->laid.page_table_stride);
}

static bool page_is_seen(const AttentionSpec *spec, int request, int entry) {
  for (int key = entry * spec->page_size;
       key < spec->lengths[request] && key / spec->page_size == entry; ++key)
    if (key_is_seen(spec, request, key))
      return true;
  return false;
}

static bool is_borrowed(const AttentionSpec *spec, int request, int entry, bool in_last_table) {
  const Prefix prefix = spec->prefixes != NULL ? spec->prefixes[request] : (Prefix){0};
  return entry < prefix.tokens / spec->page_size &&
         !(in_last_table && prefix.gap != 0 && entry == prefix.gap / spec->page_size);
}

/* An entry that no visible key is on names a page of NaN, or none at all. */
static void make_tables(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int tables = spec->layout == ONE_POOL ? 2 : 1;
  args->page_count = spec->timed ? 0 : SPARE_PAGES;
  for (int row = 0; row < tables * spec->batch; ++row)
    for (int i = 0; i < pages_of(spec, spec->lengths[row % spec->batch]); ++i)
      args->page_count += !is_borrowed(spec, row % spec->batch, i, row / spec->batch == tables - 1);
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
    const bool values = row >= spec->batch;
    int *own = table_entries(test, values, request);
    for (int i = 0; i < pages_of(spec, spec->lengths[request]); ++i) {
      const int page = is_borrowed(spec, request, i, values == tables - 1)
                           ? table_entries(test, values, spec->prefixes[request].source)[i]
                           : ids[taken++];
      if (page_is_seen(spec, request, i))
        own[i] = page;
    }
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

static int64_t pages_in_pool(const AttentionCase *test) {
  const cubinet_attention_args *args = &test->laid;
  return is_packed(&test->spec) ? 1 : args->page_count > 0 ? args->page_count : args->batch;
}

static int64_t tokens_in_page(const AttentionCase *test) {
  const cubinet_attention_args *args = &test->laid;
  return is_packed(&test->spec) ? args->page_count
         : args->page_size > 0  ? args->page_size
                                : args->max_kv_len;
}

/* Returns the elements in the pool. */
static size_t lay_out_pool(AttentionCase *test) {
  const AttentionSpec *spec = &test->spec;
  cubinet_attention_args *args = &test->laid;
  const int64_t pages = pages_in_pool(test), tokens = tokens_in_page(test);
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

int64_t cache_slot(const AttentionCase *test, bool values, int request, int token) {
  const AttentionSpec *spec = &test->spec;
  if (spec->page_size > 0)
    return (int64_t)table_entries(test, values, request)[token / spec->page_size] *
               spec->page_size +
           token % spec->page_size;
  return place_of(test, request) * (is_packed(spec) ? 1 : tokens_in_page(test)) + token;
}

size_t cache_row(const AttentionCase *test, bool values, int request, int token, int kv_head) {
  values = in_own_v(test, values);
  const cubinet_cache *cache = values ? &test->laid.v : &test->laid.k;
  const int64_t slot = cache_slot(test, values, request, token), tokens = tokens_in_page(test);
  return (values ? test->v_offset : 0) +
         (size_t)(slot / tokens * cache->page_stride + slot % tokens * cache->token_stride +
                  kv_head * cache->head_stride);
}

static void paint_request(const AttentionCase *test, int request, const Palette palettes[2],
                          Random *random) {
  const AttentionSpec *spec = &test->spec;
  for (int token = 0; token < spec->lengths[request]; ++token)
    for (int i = 0; i < 2 * spec->kv_heads && key_is_seen(spec, request, token);
         i += 1 + spec->latent)
      paint(&test->pool, &palettes[i % 2 || spec->latent],
            cache_row(test, i % 2, request, token, i / 2),
            (size_t)(i % 2 ? spec->head_dim_v : spec->head_dim), random);
}

static void make_pool(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  const size_t bits = format_bits(spec->kv_dtype), bytes = lay_out_pool(test) * bits / 8;
  Palette palettes[2]; /* of K and of V */
  mix_palette(&palettes[0], spec->kv_dtype, code_spread(spec), random);
  palettes[1] = palettes[0];
  if (spec->biased)
    mix_biased_palette(&palettes[1], spec->kv_dtype, code_spread(spec), random);
  test->pool = spec->timed ? create_repeating(bytes) : create_input(bytes);
  if (spec->timed)
    paint(&test->pool, palettes, 0, test->pool.period * 8 / bits, random);
  for (int request = 0; request < spec->batch && !spec->timed; ++request)
    paint_request(test, request, palettes, random);
  upload(&test->pool);
  test->laid.k.data = device_pointer(&test->pool, 0);
  test->laid.v.data = device_pointer(&test->pool, test->v_offset * bits / 8);
}

static int channels_of(const AttentionCase *test, bool values) {
  return values ? test->spec.head_dim_v : test->spec.head_dim;
}

/* V's scales and zero points are in the second half of their buffers. */
size_t scale_index(const AttentionCase *test, bool values, int request, int token, int kv_head,
                   int channel) {
  values = in_own_v(test, values);
  const cubinet_cache *cache = values ? &test->laid.v : &test->laid.k;
  int64_t index = cache->scale_mode == CUBINET_SCALE_PER_TENSOR ? 0 : kv_head;
  if (cache->scale_mode == CUBINET_SCALE_PER_CHANNEL)
    index = index * channels_of(test, values) + channel;
  if (cache->scale_mode == CUBINET_SCALE_PER_TOKEN) {
    const int64_t slot = cache_slot(test, values, request, token), tokens = tokens_in_page(test);
    index = slot / tokens * cache->scale_page_stride + slot % tokens * cache->scale_token_stride +
            kv_head * cache->scale_head_stride;
  }
  return (size_t)index + (values ? test->scales.bytes / 2 / sizeof(float) : 0);
}

double zero_point(const AttentionCase *test, bool values, int kv_head, int channel) {
  const size_t first = in_own_v(test, values) ? test->zero_points.bytes / 2 / sizeof(float) : 0;
  return float_at(&test->zero_points,
                  first + (size_t)(kv_head * channels_of(test, values) + channel), 0);
}

/* Those of V span a factor of 2^8, some are zero, and those of unseen tokens are NaN. */
static void paint_token_scales(const AttentionCase *test, bool values, Random *random) {
  const AttentionSpec *spec = &test->spec;
  memset(test->scales.host + (values ? test->scales.bytes / 2 : 0), POISON, test->scales.bytes / 2);
  for (int request = 0; request < spec->batch; ++request)
    for (int token = 0; token < spec->lengths[request]; ++token)
      for (int head = 0; head < spec->kv_heads && key_is_seen(spec, request, token); ++head) {
        const double size =
            values ? exp2(8 * random_fraction(random) - 7) : 0.5 + random_fraction(random);
        ((float *)test->scales.host)[scale_index(test, values, request, token, head, 0)] =
            one_in(random, 40) ? 0 : (float)(size / code_spread(spec));
      }
  upload(&test->scales);
}

static size_t channel_count(const AttentionSpec *spec) {
  return (size_t)spec->kv_heads * (size_t)(spec->head_dim + spec->head_dim_v);
}

/* Padded scales of tokens are head-major. */
static void make_scales(AttentionCase *test, Random *random) {
  static const int modes[SCALES_COUNT] = {[PER_HEAD] = CUBINET_SCALE_PER_HEAD,
                                          [PER_CHANNEL] = CUBINET_SCALE_PER_CHANNEL,
                                          [PER_TOKEN] = CUBINET_SCALE_PER_TOKEN};
  const AttentionSpec *spec = &test->spec;
  const int64_t tokens = tokens_in_page(test), heads = spec->kv_heads;
  const bool k_per_head = spec->k_per_head && !spec->latent;
  const size_t count = spec->scales == PER_CHANNEL ? channel_count(spec)
                       : spec->scales == PER_TOKEN ? (size_t)(pages_in_pool(test) * tokens * heads)
                       : spec->scales == PER_HEAD || k_per_head ? (size_t)heads
                                                                : 1;
  test->scales = create_floats(2 * count, 0.5 / code_spread(spec), 1.5 / code_spread(spec), random);
  for (int values = 0; values < 2; ++values) {
    cubinet_cache *cache = values ? &test->laid.v : &test->laid.k;
    cache->scales = device_pointer(&test->scales, values ? test->scales.bytes / 2 : 0);
    cache->scale_mode = modes[!values && k_per_head ? PER_HEAD : spec->scales];
    if (cache->scale_mode != CUBINET_SCALE_PER_TOKEN)
      continue;
    cache->scale_page_stride = tokens * heads;
    cache->scale_token_stride = spec->padded ? 1 : heads;
    cache->scale_head_stride = spec->padded ? tokens : 1;
    if (!spec->timed)
      paint_token_scales(test, values, random);
  }
}

static void make_zero_points(AttentionCase *test, Random *random) {
  const size_t count = channel_count(&test->spec);
  test->zero_points = create_floats(2 * count, -2, 2, random);
  float *of_values = (float *)test->zero_points.host + count;
  for (size_t i = 0; i < count && test->spec.biased; ++i)
    of_values[i] = (float)code_spread(&test->spec) + of_values[i] / 200;
  upload(&test->zero_points);
  test->laid.k.zero_points = device_pointer(&test->zero_points, 0);
  test->laid.v.zero_points = device_pointer(&test->zero_points, test->zero_points.bytes / 2);
}

void make_attention_cache(AttentionCase *test, Random *random) {
  const AttentionSpec *spec = &test->spec;
  if (spec->addressing != BY_REQUEST)
    make_places(test, random);
  if (spec->page_size > 0)
    make_tables(test, random);
  make_pool(test, random);
  if (format_bits(spec->kv_dtype) < 16 && spec->scales != NO_SCALES)
    make_scales(test, random);
  if (spec->kv_dtype == CUBINET_INT4 && !spec->symmetric)
    make_zero_points(test, random);
  if (spec->latent)
    test->laid.v = (cubinet_cache){0};
}
