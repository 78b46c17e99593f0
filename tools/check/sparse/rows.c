#include "check/sparse/rows.h"

static bool has_e8m0(const Rows *rows) {
  return rows->format == CUBINET_ROWS_V4 || rows->format == CUBINET_ROWS_V41;
}

static size_t bytes_of_channels(const Rows *rows) {
  return (size_t)(2 * rows->channels - rows->codes);
}

static Rows laid_out(Rows rows) {
  static const int facts[][4] = {[CUBINET_ROWS_MLA] = {576, 512, 128, 16},
                                 [CUBINET_ROWS_V4] = {512, 448, 64, 8},
                                 [CUBINET_ROWS_V41] = {512, 512, 32, 16},
                                 [CUBINET_ROWS_INDEX] = {128, 128, 128, 4}};
  if (rows.format != 0) {
    rows.dtype = CUBINET_BF16;
    rows.channels = facts[rows.format][0];
    rows.codes = facts[rows.format][1];
    rows.group = facts[rows.format][2];
    rows.scale_bytes = (size_t)facts[rows.format][3];
  }
  rows.page_bytes =
      ((size_t)rows.page_size * (bytes_of_channels(&rows) + rows.scale_bytes) / 64 + 1) * 64;
  return rows;
}

Rows empty_rows(Rows shape) {
  Rows rows = laid_out(shape);
  rows.pool = create_output(rows.page_bytes * (size_t)rows.page_count);
  return rows;
}

RowPlace place_of_row(const Rows *rows, int slot) {
  const size_t page = (size_t)(slot / rows->page_size) * rows->page_bytes;
  const size_t token = (size_t)(slot % rows->page_size), width = bytes_of_channels(rows);
  if (rows->format == CUBINET_ROWS_MLA)
    return (RowPlace){page + 656 * token, page + 656 * token + 512, page + 656 * token + 528};
  return (RowPlace){page + width * token,
                    page + width * (size_t)rows->page_size + rows->scale_bytes * token,
                    page + width * token + (size_t)rows->codes};
}

Rows random_rows(Rows shape, Random *random) {
  Rows rows = laid_out(shape);
  Palette codes, tails;
  mix_palette(&codes, CUBINET_E4M3, 64, random);
  mix_palette(&tails, rows.dtype, 1, random);
  rows.pool = create_input(rows.page_bytes * (size_t)rows.page_count);
  for (int slot = 0; slot < rows.page_count * rows.page_size; ++slot) {
    const RowPlace place = place_of_row(&rows, slot);
    paint(&rows.pool, &codes, place.codes, (size_t)rows.codes, random);
    paint(&rows.pool, &tails, place.tail / 2, (size_t)(rows.channels - rows.codes), random);
    for (int group = 0; group * rows.group < rows.codes; ++group)
      if (has_e8m0(&rows))
        rows.pool.host[place.scales + (size_t)group] = (uint8_t)(120 + random_below(random, 3));
      else
        set_number(&rows.pool, CUBINET_FP32, place.scales / 4 + (size_t)group,
                   (0.5 + random_fraction(random)) / 64);
  }
  upload(&rows.pool);
  return rows;
}

double scale_of_channel(const Rows *rows, int slot, int channel) {
  const size_t first = place_of_row(rows, slot).scales, group = (size_t)(channel / rows->group);
  return has_e8m0(rows) ? ldexp(1, rows->pool.host[first + group] - 127)
                        : float_at(&rows->pool, first / 4 + group, 0);
}

void read_row(const Rows *rows, int slot, double *values) {
  const RowPlace place = place_of_row(rows, slot);
  read_values(&rows->pool, CUBINET_E4M3, place.codes, (size_t)rows->codes, values);
  read_values(&rows->pool, rows->dtype, place.tail / 2, (size_t)(rows->channels - rows->codes),
              values + rows->codes);
  for (int channel = 0; channel < rows->codes; ++channel)
    values[channel] *= scale_of_channel(rows, slot, channel);
}

Buffer create_shuffled(int count, Random *random) {
  const Buffer buffer = create_input(sizeof(int) * (size_t)count);
  for (int i = 0; i < count; ++i) {
    const int other = random_below(random, i + 1);
    integers(&buffer)[i] = integers(&buffer)[other];
    integers(&buffer)[other] = i;
  }
  upload(&buffer);
  return buffer;
}
