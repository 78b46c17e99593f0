/* The command line of `cubinet`. */
#pragma once

#include <stdint.h>

#include "cli/spellings.h"

enum { EXIT_REFUSED = 1, EXIT_USAGE = 2, MOST_FLAGS = 128 };

typedef struct Flag {
  const char *name;
  const char *value;        /* its name in the help; null for a switch */
  const Spelling *spelling; /* null for a switch, or free text */
  const char *help;
  bool filters;         /* list-kernels takes it too */
  const char *property; /* the kernels' property that it filters by, if any */
} Flag;

/* Lists of flags end in null. */
#define FLAGS(...)                                                                                 \
  (const Flag *const[]) {                                                                          \
    __VA_ARGS__, NULL                                                                              \
  }

extern const Flag op_flag, sm_flag, sm_count_flag, kernel_flag, dtype_flag, portable_flag,
    invariant_flag, output_flag, json_flag, help_flag, m_flag, n_flag;

enum { USUAL_M = 16, USUAL_SIDE = 4096 };

/* The flags that the command takes, and what was given for each. */
typedef struct Option {
  const Flag *flag;
  const char *text; /* null if it was not given */
  int value;        /* a number, a capability or a data type */
} Option;

extern Option options[MOST_FLAGS + 1];

/* Prints the problem and ends the process with EXIT_USAGE. */
_Noreturn void misused(const char *format, ...) __attribute__((format(printf, 1, 2)));

void accept_flag(const Flag *flag);
void print_flags(void);

/* Returns the one word that is no flag, or null. */
const char *parse_options(int count, char **words, bool takes_operand);

/* Null if the flag was not given. */
const char *text_of(const Flag *flag);

int value_or(const Flag *flag, int usual);

static inline bool has(const Flag *flag) {
  return text_of(flag) != NULL;
}

/* `bit`, if the switch was given. */
static inline uint32_t bit_of(const Flag *flag, uint32_t bit) {
  return has(flag) ? bit : 0;
}
