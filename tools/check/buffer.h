/* Device memory with a copy on the host. */
#pragma once

#include "check/gpu.h"
#include "check/random.h"

/* New memory is all POISON, which is NaN in every floating-point format and -1 as an integer. */
enum { POISON = 0xff };

typedef struct Buffer {
  unsigned char *host;
  DriverAddress device;
  size_t bytes;
  size_t period; /* the device's bytes repeat the host's, which number this many */
  size_t guard;  /* bytes of POISON on each side */
} Buffer;

/* An input has no guards, so that a memory checker sees any read beyond it. */
Buffer create_input(size_t bytes);
Buffer create_output(size_t bytes);

/* An input too large to fill from the host. */
Buffer create_repeating(size_t bytes);

/* An input of evenly spread floats, already uploaded. */
Buffer create_floats(size_t count, double low, double high, Random *random);

/* Of the host copy; `absent` if the buffer was never created. */
static inline double float_at(const Buffer *buffer, size_t index, double absent) {
  return buffer->host != NULL ? ((const float *)buffer->host)[index] : absent;
}

void destroy_buffer(Buffer *buffer);

typedef struct DeviceRange {
  DriverAddress start;
  size_t bytes;
} DeviceRange;

/* While `is_on`, the device memory of the buffers that exist is listed. Only for a single thread.
 */
typedef struct LiveBuffers {
  bool is_on;
  int count;
  DeviceRange of[256];
} LiveBuffers;

extern LiveBuffers live_buffers;

void *device_pointer(const Buffer *buffer, size_t offset);
void upload(const Buffer *buffer);
void fill_device(const Buffer *buffer, unsigned char byte);

/* False if a guard byte has changed. */
bool download(const Buffer *buffer);

/* An output of which only the guards are ever read: it has no copy on the host. */
Buffer create_scratch(size_t bytes);
bool guards_are_intact(const Buffer *buffer);

/* Reads elements of the host copy. */
void read_values(const Buffer *buffer, cubinet_dtype dtype, size_t first, size_t count,
                 double *values);

/* One of fp32, fp16 or bf16 in the host copy; `absent` if the buffer was never created. */
double number_at(const Buffer *buffer, cubinet_dtype dtype, size_t index, double absent);
void set_number(const Buffer *buffer, cubinet_dtype dtype, size_t index, double value);

/* Codes drawn from a normal distribution. Picking among them is much faster than encoding. */
typedef struct Palette {
  cubinet_dtype dtype;
  uint16_t codes[4096];
} Palette;

void mix_palette(Palette *palette, cubinet_dtype dtype, double spread, Random *random);

/* Around `mean`, with half that spread. */
void mix_biased_palette(Palette *palette, cubinet_dtype dtype, double mean, Random *random);

/* Both write elements of the host copy. */
void set_values(const Buffer *buffer, cubinet_dtype dtype, size_t first, size_t count,
                double value);
void paint(const Buffer *buffer, const Palette *palette, size_t first, size_t count,
           Random *random);

/* An input of normal values, already uploaded. The gap after each row holds NaN, unless the matrix
 * is so large that it repeats. */
Buffer create_matrix(cubinet_dtype dtype, int rows, int width, int gap, double spread,
                     Random *random);
