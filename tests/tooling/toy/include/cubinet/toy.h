/* Multiplies floats by a factor, in place. */
#ifndef CUBINET_TOY_H
#define CUBINET_TOY_H

#include "cubinet/core.h"

typedef struct cubinet_toy_args {
  uint32_t size;
  int32_t count; /* a multiple of 4 */
  float *values;
  const char *kernel_name;
  float factor;
  uint32_t flags;
} cubinet_toy_args;

CUBINET_EXPORT cubinet_status cubinet_toy_match(const cubinet_toy_args *args,
                                                const cubinet_device *device, cubinet_plan *plan);
CUBINET_EXPORT cubinet_status cubinet_toy(const cubinet_toy_args *args, void *stream);

#endif
