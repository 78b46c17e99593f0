/* What an operator gives to `cubinet`: its flags, and the request that they describe. */
#pragma once

#include "cli/options.h"
#include "cli/rows.h"

typedef struct Request {
  cubinet_device device;
  cubinet_plan plan;
  char text[256];      /* what the flags were taken to mean */
  const char *refusal; /* if the reason is not the library's last error */
} Request;

/* Each operator in loader/ops/list.h defines one, called NAME_matcher. */
typedef struct Matcher {
  const Flag *const *flags;
  cubinet_status (*match)(Request *request); /* fills the plan and the text */

  /* Optional: whether a kernel passes a filter of list-kernels, where the value is not simply
   * looked up in the flag's property. It is asked about flags that were not given, too. */
  bool (*passes)(const cubinet_kernel *kernel, const Flag *flag);
} Matcher;

void add_text(Request *request, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Whether the kernel has the flag's property and accepts the value. */
static inline bool serves(const cubinet_kernel *kernel, const Flag *flag, int value) {
  const cubinet_property *property = find_property(kernel, flag->property);
  return value == ANY_DTYPE || (property != NULL && property_accepts(property, value));
}

/* The same for the flag's own value, if it was given. */
static inline bool passes_filter(const cubinet_kernel *kernel, const Flag *flag) {
  return serves(kernel, flag, value_or(flag, ANY_DTYPE));
}
