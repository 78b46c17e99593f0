/* The kernel table as the command-line programs read it, through the public interface. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "cubinet/cubinet.h"

/* `index` is below cubinet_kernel_count(). */
static inline cubinet_kernel kernel_at(int index) {
  cubinet_kernel kernel = {.size = sizeof kernel};
  cubinet_kernel_query(index, &kernel);
  return kernel;
}

static inline cubinet_kernel main_kernel(const cubinet_plan *plan) {
  return kernel_at(plan->launches[plan->main_launch].kernel);
}

/* 90 for the target "90a". */
static inline int kernel_capability(const cubinet_kernel *kernel) {
  return (int)strtol(kernel->target, NULL, 10);
}

/* Null if the kernel has none of that name. */
static inline const cubinet_property *find_property(const cubinet_kernel *kernel,
                                                    const char *name) {
  for (int i = 0; i < kernel->property_count; ++i)
    if (strcmp(kernel->properties[i].name, name) == 0)
      return &kernel->properties[i];
  return NULL;
}

static inline bool property_accepts(const cubinet_property *property, int value) {
  return value >= property->min && value <= property->max &&
         (property->multiple == 0 || value % property->multiple == 0);
}
