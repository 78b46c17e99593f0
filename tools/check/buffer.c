#include "check/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "check/formats.h"

enum {
  GUARD_BYTES = 1024,
  PERIOD_BYTES = 1024 * 1021, /* whole rows, but a prime number of KB: pages differ */
};

LiveBuffers live_buffers;

static Buffer create(size_t bytes, size_t period, size_t guard) {
  Buffer buffer = {.bytes = bytes, .period = period, .guard = guard};
  buffer.host = allocate(period + 1, 1);
  memset(buffer.host, POISON, period);
  GPU_CALL(cuMemAlloc_v2, &buffer.device, bytes + 2 * guard);
  if (guard > 0)
    GPU_CALL(cuMemsetD8_v2, buffer.device, POISON, bytes + 2 * guard);
  buffer.device += guard;
  if (live_buffers.count == sizeof live_buffers.of / sizeof(DeviceRange))
    give_up("more buffers exist than can be listed");
  if (live_buffers.is_on)
    live_buffers.of[live_buffers.count++] = (DeviceRange){buffer.device, bytes};
  return buffer;
}

Buffer create_input(size_t bytes) {
  return create(bytes, bytes, 0);
}

Buffer create_output(size_t bytes) {
  return create(bytes, bytes, GUARD_BYTES);
}

Buffer create_scratch(size_t bytes) {
  return create(bytes, 0, GUARD_BYTES);
}

Buffer create_repeating(size_t bytes) {
  return create(bytes, bytes < PERIOD_BYTES ? bytes : PERIOD_BYTES, 0);
}

Buffer create_floats(size_t count, double low, double high, Random *random) {
  const Buffer buffer = create_input(count * sizeof(float));
  for (size_t i = 0; i < count; ++i)
    ((float *)buffer.host)[i] = (float)(low + (high - low) * random_fraction(random));
  upload(&buffer);
  return buffer;
}

void destroy_buffer(Buffer *buffer) {
  if (buffer->host == NULL)
    return;
  for (int i = 0; i < live_buffers.count; ++i)
    if (live_buffers.of[i].start == buffer->device)
      live_buffers.of[i] = live_buffers.of[--live_buffers.count];
  GPU_CALL(cuMemFree_v2, buffer->device - buffer->guard);
  free(buffer->host);
  *buffer = (Buffer){0};
}

void *device_pointer(const Buffer *buffer, size_t offset) {
  return buffer->host == NULL ? NULL : (void *)(uintptr_t)(buffer->device + offset);
}

void upload(const Buffer *buffer) {
  GPU_CALL(cuMemcpyHtoD_v2, buffer->device, buffer->host, buffer->period);
  for (size_t done = buffer->period; done < buffer->bytes; done *= 2) {
    const size_t left = buffer->bytes - done;
    GPU_CALL(cuMemcpyDtoD_v2, buffer->device + done, buffer->device, left < done ? left : done);
  }
}

void fill_device(const Buffer *buffer, unsigned char byte) {
  if (buffer->bytes > 0)
    GPU_CALL(cuMemsetD8_v2, buffer->device, byte, buffer->bytes);
}

bool guards_are_intact(const Buffer *buffer) {
  unsigned char guard[GUARD_BYTES];
  for (int side = 0; side < 2 && buffer->guard > 0; ++side) {
    GPU_CALL(cuMemcpyDtoH_v2, guard,
             side == 0 ? buffer->device - GUARD_BYTES : buffer->device + buffer->bytes,
             GUARD_BYTES);
    for (size_t i = 0; i < GUARD_BYTES; ++i)
      if (guard[i] != POISON)
        return false;
  }
  return true;
}

bool download(const Buffer *buffer) {
  if (buffer->host != NULL && buffer->period > 0)
    GPU_CALL(cuMemcpyDtoH_v2, buffer->host, buffer->device, buffer->period);
  return guards_are_intact(buffer);
}

static const float *decoded_codes(cubinet_dtype dtype) {
  static float *tables[CUBINET_INT4 + 1];
  if (tables[dtype] == NULL) {
    const size_t codes = (size_t)1 << format_bits(dtype);
    tables[dtype] = allocate(codes, sizeof(float));
    for (size_t code = 0; code < codes; ++code)
      tables[dtype][code] = (float)decode_value(dtype, (uint16_t)code);
  }
  return tables[dtype];
}

void read_values(const Buffer *buffer, cubinet_dtype dtype, size_t first, size_t count,
                 double *values) {
  const float *decoded = decoded_codes(dtype);
  const size_t bits = format_bits(dtype), period = 8 * buffer->period;
  for (size_t i = 0, at = first * bits % period; i < count; ++i) {
    const unsigned char *byte = buffer->host + at / 8;
    values[i] = decoded[bits == 16  ? byte[0] | byte[1] << 8
                        : bits == 8 ? *byte
                                    : *byte >> at % 8 & 15];
    at = at + bits == period ? 0 : at + bits;
  }
}

double number_at(const Buffer *buffer, cubinet_dtype dtype, size_t index, double absent) {
  double value = absent;
  if (buffer->host != NULL && dtype == CUBINET_FP32)
    value = float_at(buffer, index % (buffer->period / sizeof(float)), absent);
  else if (buffer->host != NULL)
    read_values(buffer, dtype, index, 1, &value);
  return value;
}

void set_number(const Buffer *buffer, cubinet_dtype dtype, size_t index, double value) {
  if (dtype == CUBINET_FP32)
    ((float *)buffer->host)[index] = (float)value;
  else
    set_values(buffer, dtype, index, 1, value);
}

static void mix_around(Palette *palette, cubinet_dtype dtype, double mean, double spread,
                       Random *random) {
  palette->dtype = dtype;
  /* In opposite pairs: a mean that is off by chance would make all long averages alike. */
  for (size_t i = 0; i < sizeof palette->codes / sizeof *palette->codes; i += 2) {
    const double value = spread * random_normal(random);
    palette->codes[i] = encode_value(dtype, mean + value);
    palette->codes[i + 1] = encode_value(dtype, mean - value);
  }
}

void mix_palette(Palette *palette, cubinet_dtype dtype, double spread, Random *random) {
  mix_around(palette, dtype, 0, spread, random);
}

void mix_biased_palette(Palette *palette, cubinet_dtype dtype, double mean, Random *random) {
  mix_around(palette, dtype, mean, mean / 2, random);
}

static void set_code(const Buffer *buffer, size_t bits, size_t index, uint16_t code) {
  unsigned char *byte = buffer->host + index * bits / 8;
  if (bits == 4)
    code = (uint16_t)(index % 2 ? (*byte & 15) | code << 4 : (*byte & 0xf0) | code);
  byte[0] = (unsigned char)code;
  if (bits == 16)
    byte[1] = (unsigned char)(code >> 8);
}

void set_values(const Buffer *buffer, cubinet_dtype dtype, size_t first, size_t count,
                double value) {
  const uint16_t code = encode_value(dtype, value);
  for (size_t i = first; i < first + count; ++i)
    set_code(buffer, format_bits(dtype), i, code);
}

void paint(const Buffer *buffer, const Palette *palette, size_t first, size_t count,
           Random *random) {
  const size_t bits = format_bits(palette->dtype);
  for (size_t i = first; i < first + count; ++i)
    set_code(buffer, bits, i,
             palette->codes[random_below(random, sizeof palette->codes / sizeof *palette->codes)]);
}

Buffer create_matrix(cubinet_dtype dtype, int rows, int width, int gap, double spread,
                     Random *random) {
  const size_t bytes = format_bits(dtype) / 8, stride = (size_t)width + (size_t)gap;
  const Buffer matrix = create_repeating(((size_t)rows * stride - (size_t)gap) * bytes);
  Palette palette;
  mix_palette(&palette, dtype, spread, random);
  if (matrix.period < matrix.bytes)
    paint(&matrix, &palette, 0, matrix.period / bytes, random);
  for (size_t row = 0; row < (size_t)rows && matrix.period == matrix.bytes; ++row)
    paint(&matrix, &palette, row * stride, (size_t)width, random);
  upload(&matrix);
  return matrix;
}
