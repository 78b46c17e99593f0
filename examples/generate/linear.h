/* Loads linear layers. Those that share an input, such as Q, K and V, become one GEMM if they can.
 */
#pragma once

#include "tensors.h"

enum { MOST_PARTS = 3, SCALE_BLOCK = 128 };

typedef struct Part {
  char name[96];
  int n;
  bool is_router;
} Part;

/* Layers whose results lie side by side. */
typedef struct Parts {
  const Part *of;
  int count;
  int k;
} Parts;

typedef struct Linear {
  cubinet_gemm_args gemms[MOST_PARTS]; /* with their weights, for adjacent columns */
  int count;
  int n;
} Linear;

/* The bytes of a GEMM's weights, and of their separate scales. */
typedef struct Sizes {
  size_t w, scales;
} Sizes;

static int divided_up(int count, int by) {
  return (count + by - 1) / by;
}

static int width_of(Parts parts) {
  int n = 0;
  for (int i = 0; i < parts.count; ++i)
    n += parts.of[i].n;
  return n;
}

/* A quantised checkpoint may leave any layer as it was, and nearly always leaves the head and the
 * routers. */
static Method method_of(const Part *part) {
  if (entries == NULL)
    return strcmp(part->name, "lm_head") == 0 || part->is_router ? UNQUANTISED : config.method;
  const cubinet_dtype plain = stored_type(part->name, "weight");
  return plain == 0 || (plain == CUBINET_E4M3 && config.method == FP8) ? config.method
                                                                       : UNQUANTISED;
}

/* Each part has a tensor of [n][columns]. */
static void *stack_rows(Parts parts, const char *name, cubinet_dtype dtype, int columns) {
  const size_t row_bytes = (size_t)columns * item_bytes(dtype);
  char *stack = device_memory((size_t)width_of(parts) * row_bytes), *next = stack;
  for (const Part *part = parts.of; part < parts.of + parts.count; ++part) {
    const Tensor tensor = find_tensor(part->name, name, dtype, part->n, columns);
    upload_to(next, dtype, &tensor);
    next += (size_t)part->n * row_bytes;
  }
  return stack;
}

/* Each part has a tensor of [rows][n / per_item]. */
static void *join_columns(Parts parts, const char *name, cubinet_dtype dtype, int rows,
                          int per_item) {
  const size_t row_bytes = (size_t)divided_up(width_of(parts), per_item) * item_bytes(dtype);
  char *joined = host_memory((size_t)rows * row_bytes), *next = joined;
  for (const Part *part = parts.of; part < parts.of + parts.count; ++part) {
    const size_t columns = (size_t)divided_up(part->n, per_item);
    const Tensor tensor = find_tensor(part->name, name, dtype, rows, (int)columns);
    for (size_t row = 0; row < (size_t)rows; ++row)
      convert(next + row * row_bytes, dtype, &tensor, row * columns, columns);
    next += columns * item_bytes(dtype);
  }
  void *on_device = to_device(joined, (size_t)rows * row_bytes);
  free(joined);
  return on_device;
}

/* GPTQ's g_idx; null unless the columns' groups are out of order. */
static const char *order_of(const Part *part, int k) {
  if (entry_of(part->name, "g_idx") == NULL || config.group_size == 0)
    return NULL;
  const char *groups = find_tensor(part->name, "g_idx", WORDS, 1, k).data;
  for (int i = 0; i < k; ++i)
    if (memcmp(groups + sizeof(int32_t) * (size_t)i, &(int32_t){i / config.group_size},
               sizeof(int32_t)) != 0)
      return groups;
  return NULL;
}

static Sizes load_integers(cubinet_gemm_args *gemm, Parts parts) {
  const int k = parts.k, per_word = 32 / config.bits;
  const int groups = config.group_size != 0 ? divided_up(k, config.group_size) : 1;
  const cubinet_dtype stored = stored_type(parts.of->name, "scales");
  const cubinet_dtype scale_dtype = stored == CUBINET_FP16 || stored == CUBINET_FP32 ? stored
                                    : entries != NULL                                ? CUBINET_BF16
                                                                                     : config.dtype;
  const char *order = order_of(parts.of, k);
  cubinet_pack_args pack = {
      .size = sizeof pack,
      .dtype = config.dtype,
      .w_dtype = config.bits == 4 ? CUBINET_INT4 : CUBINET_INT8,
      .layout = config.layout,
      .n = gemm->n,
      .k = k,
      .group_size = config.group_size,
      .scale_dtype = scale_dtype,
      .codes = config.method == AWQ
                   ? join_columns(parts, "qweight", WORDS, k, per_word)
                   : join_columns(parts, "qweight", WORDS, divided_up(k, per_word), 1),
      .group_index = order != NULL ? to_device(order, sizeof(int32_t) * (size_t)k) : NULL};
  pack.scales = join_columns(parts, "scales", scale_dtype, groups, 1);
  pack.zeros = join_columns(parts, "qzeros", WORDS, groups, per_word);
  size_t bytes = 0;
  require(cubinet->pack_query(&pack, &gemm->w_packing, &bytes));
  gemm->w = pack.packed = device_memory(pack.packed_bytes = bytes);
  gemm->w_dtype = pack.w_dtype;
  require(cubinet->pack(&pack, NULL));
  synchronise();
  const void *const sources[] = {pack.codes, pack.scales, pack.zeros, pack.group_index};
  for (int i = 0; i < 4; ++i)
    free_on_device(sources[i]);
  return (Sizes){bytes};
}

static const char *fp8_scale_name(const Part *part) {
  return config.has_scale_blocks || entry_of(part->name, "weight_scale_inv") != NULL
             ? "weight_scale_inv"
             : "weight_scale";
}

/* Otherwise it has a scale for each row, or for the whole. */
static bool has_scale_blocks(const Part *part) {
  const json_t *shape = json_object_get(entry_of(part->name, fp8_scale_name(part)), "shape");
  return config.has_scale_blocks || json_integer_value(json_array_get(shape, 1)) > 1;
}

/* Activations stay in 16 bits, so the checkpoint's input scales have no use. */
static Sizes load_fp8(cubinet_gemm_args *gemm, Parts parts) {
  const bool in_blocks = has_scale_blocks(parts.of);
  const int rows_each = in_blocks ? SCALE_BLOCK : 1,
            columns = in_blocks ? divided_up(parts.k, SCALE_BLOCK) : 1;
  const size_t bytes = sizeof(float) * (size_t)divided_up(gemm->n, rows_each) * (size_t)columns;
  float *scales = host_memory(bytes), *next = scales;
  for (const Part *part = parts.of; part < parts.of + parts.count; ++part) {
    const int rows = divided_up(part->n, rows_each);
    const bool is_single = !in_blocks && stored_count(part->name, fp8_scale_name(part)) == 1;
    const Tensor own =
        find_tensor(part->name, fp8_scale_name(part), CUBINET_FP32, is_single ? 1 : rows, columns);
    for (size_t i = 0; i < (size_t)rows * (size_t)columns; ++i)
      *next++ = float_at(&own, i % own.count);
  }
  gemm->flags |= in_blocks ? 0U : CUBINET_GEMM_ROW_SCALES;
  gemm->w_dtype = CUBINET_E4M3;
  gemm->w = stack_rows(parts, "weight", CUBINET_E4M3, parts.k);
  gemm->w_scales = (cubinet_block_scales){to_device(scales, bytes), columns, in_blocks};
  free(scales);
  return (Sizes){(size_t)gemm->n * (size_t)parts.k, bytes};
}

static cubinet_gemm_args plain_gemm(int n, int k) {
  return (cubinet_gemm_args){.size = sizeof(cubinet_gemm_args),
                             .flags = CUBINET_DEPENDENT_LAUNCH,
                             .dtype = config.dtype,
                             .w_dtype = config.dtype,
                             .n = n,
                             .k = k};
}

static Sizes load_matrix(cubinet_gemm_args *gemm, Parts parts) {
  const Method method = method_of(parts.of);
  *gemm = plain_gemm(width_of(parts), parts.k);
  if (method != UNQUANTISED)
    return (method == FP8 ? load_fp8 : load_integers)(gemm, parts);
  gemm->w = stack_rows(parts, "weight", config.dtype, parts.k);
  return (Sizes){sizeof(uint16_t) * (size_t)gemm->n * (size_t)parts.k};
}

static cubinet_gemm_args load_gemm(Parts parts, bool has_bias) {
  cubinet_gemm_args gemm;
  load_matrix(&gemm, parts);
  if (has_bias)
    gemm.bias = stack_rows(parts, "bias", config.dtype, 1);
  return gemm;
}

static bool can_join(const Part *first, const Part *second, int k) {
  const Method method = method_of(first);
  if (method != method_of(second))
    return false;
  if (method == FP8)
    return has_scale_blocks(first) == has_scale_blocks(second) &&
           (!has_scale_blocks(first) || first->n % SCALE_BLOCK == 0);
  const char *order = order_of(first, k), *other = order_of(second, k);
  return first->n % 8 == 0 &&
         (order == NULL || other == NULL ? order == other
                                         : memcmp(order, other, sizeof(int32_t) * (size_t)k) == 0);
}

static Linear load_linear(Parts parts, bool has_bias) {
  Linear linear = {.n = width_of(parts)};
  for (int first = 0, end = 1; first < parts.count; ++end)
    if (end == parts.count || !can_join(&parts.of[end - 1], &parts.of[end], parts.k)) {
      linear.gemms[linear.count++] =
          load_gemm((Parts){parts.of + first, end - first, parts.k}, has_bias);
      first = end;
    }
  return linear;
}
