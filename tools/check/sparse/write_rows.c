/* The cases that write_rows must pass. */
#include <string.h>

#include "check/formats.h"
#include "check/rows/case.h"
#include "check/sparse/rows.h"

enum { X, X_ROPE, SLOTS };

static Rows rows_of(const RowCase *test) {
  return *(const Rows *)test->shape;
}

static cubinet_status launch(const RowCase *test) {
  return cubinet_write_rows(&test->write_rows, gpu.stream);
}

static int64_t slot_of(const RowCase *test, int token) {
  return test->write_rows.flags & CUBINET_WRITE_ROWS_INT64_SLOTS
             ? ((const int64_t *)test->inputs[SLOTS].host)[token]
             : integers(&test->inputs[SLOTS])[token];
}

static bool is_scale_right(const RowCase *test, const double *group, double scale) {
  const Rows rows = rows_of(test);
  double least = 0x1p-100;
  for (int i = 0; i < rows.group; ++i)
    least = fmax(least, fabs(group[i]) / 448);
  if (rows.group == 128 && !(test->write_rows.flags & CUBINET_WRITE_ROWS_POWERS_OF_TWO))
    return fabs(scale / least - 1) < 1e-6;
  return scale == exp2(round(log2(scale))) && scale / least > 1 - 1e-6 && scale / least < 2 + 1e-6;
}

/* A code may be the other neighbour only at a tie. */
static bool is_row_right(const RowCase *test, int token, int slot) {
  const cubinet_write_rows_args *args = &test->write_rows;
  const Rows rows = rows_of(test);
  const size_t kept = (size_t)(args->x_rope != NULL ? rows.codes : rows.channels);
  double given[WIDEST_ROW], stored[WIDEST_ROW];
  read_values(&test->inputs[X], args->dtype, (size_t)(token * args->x_stride), kept, given);
  if (args->x_rope != NULL)
    read_values(&test->inputs[X_ROPE], args->dtype, (size_t)(token * args->x_rope_stride),
                (size_t)rows.channels - kept, given + kept);
  read_row(&rows, slot, stored);
  bool right = true;
  for (int i = 0; i < rows.channels; ++i) {
    const cubinet_dtype type = i < rows.codes ? CUBINET_E4M3 : CUBINET_BF16;
    const double scale = i < rows.codes ? scale_of_channel(&rows, slot, i) : 1;
    const double nearest = decode_value(type, encode_value(type, given[i] / scale)) * scale;
    right &= fabs(stored[i] - given[i]) <= fabs(nearest - given[i]) + 1e-6 * fabs(given[i]);
    if (i < rows.codes && i % rows.group == 0)
      right &= is_scale_right(test, given + i, scale);
  }
  return right;
}

static void verify(const RowCase *test, Verdict *verdict) {
  const Rows rows = rows_of(test);
  for (int token = 0; token < test->write_rows.m; ++token) {
    const int64_t slot = slot_of(test, token);
    if (slot < 0 || slot >= (int64_t)rows.page_count * rows.page_size)
      continue;
    if (!is_row_right(test, token, (int)slot))
      fail(verdict, "row %d is wrong in format %d with flags 0x%x", token, rows.format,
           test->write_rows.flags);
    const RowPlace place = place_of_row(&rows, (int)slot);
    memset(rows.pool.host + place.codes, POISON, (size_t)rows.codes);
    memset(rows.pool.host + place.scales, POISON, rows.scale_bytes);
    memset(rows.pool.host + place.tail, POISON, 2 * (size_t)(rows.channels - rows.codes));
  }
  for (size_t i = 0; i < rows.pool.bytes; ++i)
    if (rows.pool.host[i] != POISON)
      fail(verdict, "byte %zu, which is in no slot, was written in format %d", i, rows.format);
}

/* The slots -1 and one past the end are among them, and in 64 bits one that would wrap around. */
static Buffer create_slots(int count, bool is_wide, Random *random) {
  Buffer order = create_shuffled(count, random);
  const Buffer slots = create_input((size_t)count * (is_wide ? 8 : 4));
  for (int i = 0; i < count; ++i)
    if (is_wide)
      ((int64_t *)slots.host)[i] = integers(&order)[i] - 1 + (i == 0 ? INT64_C(1) << 32 : 0);
    else
      integers(&slots)[i] = integers(&order)[i] - 1;
  upload(&slots);
  destroy_buffer(&order);
  return slots;
}

static void run(const cubinet_kernel *kernel, int format, uint32_t flags, Random *random,
                Verdict *verdict) {
  const Rows rows =
      empty_rows((Rows){format, .page_size = 1 + random_below(random, 9), .page_count = 3});
  const cubinet_dtype dtype = find_property(kernel, "dtype")->max;
  const bool has_rope = rows.codes < rows.channels && one_in(random, 2);
  const int slots = rows.page_count * rows.page_size + 2, m = slots - random_below(random, 3);
  const int width = has_rope ? rows.codes : rows.channels, gap = 8 * random_below(random, 2);
  RowCase test = {.launch = launch, .verify = verify, .shape = &rows, .out = rows.pool};
  test.inputs[X] = create_matrix(dtype, m, width, gap, exp2(random_below(random, 17) - 8), random);
  set_values(&test.inputs[X], dtype, 0, (size_t)rows.group, 0);
  upload(&test.inputs[X]);
  if (has_rope)
    test.inputs[X_ROPE] = create_matrix(dtype, m, 64, gap, 1, random);
  test.inputs[SLOTS] = create_slots(slots, flags & CUBINET_WRITE_ROWS_INT64_SLOTS, random);
  test.write_rows = (cubinet_write_rows_args){.size = sizeof test.write_rows,
                                              .flags = flags,
                                              .dtype = dtype,
                                              .row_format = format,
                                              .m = m,
                                              .page_size = rows.page_size,
                                              .x = device_pointer(&test.inputs[X], 0),
                                              .x_stride = width + gap,
                                              .x_rope = device_pointer(&test.inputs[X_ROPE], 0),
                                              .x_rope_stride = has_rope ? 64 + gap : 0,
                                              .slots = device_pointer(&test.inputs[SLOTS], 0),
                                              .cache = device_pointer(&rows.pool, 0),
                                              .page_stride = (int64_t)rows.page_bytes,
                                              .page_count = rows.page_count,
                                              .kernel_name = kernel->name};
  run_row_case(&test, verdict);
  destroy_row_case(&test);
}

static void check_write_rows(int index, Random *random, Verdict *verdict) {
  const cubinet_kernel kernel = kernel_at(index);
  for (int format = CUBINET_ROWS_MLA; format <= CUBINET_ROWS_INDEX; ++format)
    for (uint32_t flags = 0; flags < 2 * CUBINET_WRITE_ROWS_POWERS_OF_TWO; ++flags)
      run(&kernel, format, flags, random, verdict);
}

const Checks write_rows_checks = {(const Role[]){{"write_rows", check_write_rows}, {NULL}}};
