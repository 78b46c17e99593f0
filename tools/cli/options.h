/* The command line of `cubinet`. */
#ifndef CUBINET_CLI_OPTIONS_H
#define CUBINET_CLI_OPTIONS_H

#include <stdbool.h>

enum { EXIT_REFUSED = 1, EXIT_USAGE = 2 };

/* Bits, so that a flag can name the commands that take it. */
typedef enum Command { LIST = 1, MATCH = 2, EXTRACT = 4, DOCTOR = 8 } Command;

typedef enum Flag {
  FLAG_OP,
  FLAG_SM,
  FLAG_DTYPE,
  FLAG_KV_DTYPE,
  FLAG_HEAD_DIM,
  FLAG_HEAD_DIM_V,
  FLAG_PAGE_SIZE,
  FLAG_Q_PER_KV,
  FLAG_Q_LEN,
  FLAG_KV_HEADS,
  FLAG_BATCH,
  FLAG_KV_SCALES,
  FLAG_OUT_DTYPE,
  FLAG_TREE,
  FLAG_RAGGED,
  FLAG_INVARIANT,
  FLAG_LATENT,
  FLAG_OWN_V,
  FLAG_CONTEXT,
  FLAG_WEIGHT,
  FLAG_ACT_DTYPE,
  FLAG_GROUP_SIZE,
  FLAG_M,
  FLAG_N,
  FLAG_K,
  FLAG_PORTABLE,
  FLAG_SM_COUNT,
  FLAG_KERNEL,
  FLAG_OUTPUT,
  FLAG_JSON,
  FLAG_HELP,
  FLAG_COUNT
} Flag;

#define OPERATOR_NAMES "attention, cache-write, merge, gemm, pack or quantize"

/* What --kv-dtype any and --act-dtype any stand for. */
enum { ANY_DTYPE = -1 };

typedef struct Options {
  const char *operand;           /* the one word that is no flag, or null */
  const char *texts[FLAG_COUNT]; /* null if the flag was not given */
  int values[FLAG_COUNT];        /* numbers, capabilities and data types */
} Options;

/* Prints the problem and ends the process with EXIT_USAGE. */
_Noreturn void misused(const char *format, ...) __attribute__((format(printf, 1, 2)));

void parse_options(Command command, int count, char **words, Options *options);
void print_flags(Command command);

const char *flag_name(Flag flag);

/* The kernel property that a flag filters by, or null. */
const char *flag_property(Flag flag);

static inline bool has(const Options *options, Flag flag) {
  return options->texts[flag] != 0;
}

static inline int value_or(const Options *options, Flag flag, int usual) {
  return has(options, flag) ? options->values[flag] : usual;
}

#endif
