/* The commands of `cubinet`. Each returns the exit status. */
#pragma once

#include "cli/json.h"
#include "cli/operator.h"

int list_kernels(const char *operand);
int match_request(const char *op);
int extract_kernel(const char *name);
int run_doctor(const char *operand);

/* Accepts the flags of all operators, or only those that filter. */
void accept_operators_flags(bool only_filters);

/* Null if there is no such operator. */
const Matcher *find_matcher(const char *op);

/* With commas between them. */
extern const char *const operator_names;

/* "13.0" for 13000. */
static inline json_t *version_json(int version) {
  return json_sprintf("%d.%d", version / 1000, version % 1000 / 10);
}

/* One row of the table, the same in every command. */
json_t *kernel_json(const cubinet_kernel *kernel);
