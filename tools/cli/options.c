#include "cli/options.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const Flag op_flag = {"op", "OP", NULL, "an operator; or a role, such as decode, append or latent"},
           sm_flag = {"sm", "SM", &capabilities, "a compute capability, such as 90, sm_90 or 9.0"},
           sm_count_flag = {"sm-count", "N", &positives,
                            "SMs of the GPU; by default a typical number"},
           kernel_flag = {"kernel", "NAME", NULL, "asks whether this kernel serves the request"},
           dtype_flag = {"dtype", "TYPE",
                         &dtypes, "of the queries or rows, or a GEMM's output: fp16 or bf16",
                         true,    "dtype"},
           portable_flag = {"portable", .help = "only kernels that every target has", true},
           invariant_flag = {"invariant", .help = "batch-invariant"},
           output_flag = {"output", "FILE", NULL,
                          "where to write; also -o, and - for standard output"},
           json_flag = {"json", .help = "prints JSON"}, help_flag = {"help", .help = "prints this"},
           m_flag = {"m", "N", &positives, "rows of a matrix, one for each token", true, "m"},
           n_flag = {"n",  "N", &positives, "columns of a matrix; of a GEMM, the output's",
                     true, "n"};

Option options[MOST_FLAGS + 1];

void misused(const char *format, ...) {
  va_list values;
  va_start(values, format);
  fputs("cubinet: ", stderr);
  vfprintf(stderr, format, values);
  fputs("\nTry cubinet --help.\n", stderr);
  va_end(values);
  exit(EXIT_USAGE);
}

/* The first free place, if there is none of that name. */
static Option *find_option(const char *name) {
  Option *option = options;
  while (option->flag != NULL && !is_spelled(name, option->flag->name))
    ++option;
  return option;
}

void accept_flag(const Flag *flag) {
  Option *option = find_option(flag->name);
  if (option == options + MOST_FLAGS)
    abort();
  option->flag = flag;
}

const char *text_of(const Flag *flag) {
  return find_option(flag->name)->text;
}

int value_or(const Flag *flag, int usual) {
  return has(flag) ? find_option(flag->name)->value : usual;
}

static Option *option_of(const char *word, int length) {
  char name[32] = "";
  if (word[1] == '-')
    snprintf(name, sizeof name, "%.*s", length - 2, word + 2);
  Option *option = find_option(strcmp(word, "-h") == 0   ? "help"
                               : strcmp(word, "-o") == 0 ? "output"
                                                         : name);
  if (option->flag == NULL)
    misused("this command has no flag %.*s", length, word);
  return option;
}

static void set_option(Option *option, const char *text) {
  const Flag *flag = option->flag;
  if (flag->value == NULL && text != NULL)
    misused("--%s takes no value", flag->name);
  if (flag->value != NULL && text == NULL)
    misused("--%s needs a value", flag->name);
  if (flag->spelling != NULL && !parse_value(flag->spelling, text, &option->value))
    misused("--%s is \"%s\"; it takes %s", flag->name, text, flag->spelling->expected);
  option->text = text != NULL ? text : "";
}

const char *parse_options(int count, char **words, bool takes_operand) {
  const char *operand = NULL;
  for (int i = 0; i < count; ++i) {
    const char *word = words[i];
    if (word[0] != '-') {
      if (operand != NULL || !takes_operand)
        misused("unexpected argument \"%s\"", word);
      operand = word;
      continue;
    }
    const int length = (int)strcspn(word, "=");
    Option *option = option_of(word, length);
    const bool takes_next = word[length] == '\0' && option->flag->value != NULL && i + 1 < count;
    set_option(option, takes_next ? words[++i] : word[length] ? word + length + 1 : NULL);
  }
  return operand;
}

void print_flags(void) {
  for (const Option *option = options; option->flag != NULL; ++option) {
    const Flag *flag = option->flag;
    const int width = printf("  --%s %s", flag->name, flag->value != NULL ? flag->value : "");
    printf("%*s%s\n", 22 - width, "", flag->help);
  }
}
