/* cubinet: looks into the library's table of kernels. */
#include <stdio.h>

#include "cli/commands.h"

static const struct Command {
  const char *name;
  int (*run)(const char *operand);
  const Flag *const *flags;
  bool takes_operand;
  const char *arguments;
  const char *summary;
  const char *details;
} commands[] = {
    {"list-kernels", list_kernels, FLAGS(&op_flag, &sm_flag, &json_flag), false,
     "[FILTERS] [--json]", "Lists the kernels in the library.",
     "Filters keep the kernels that serve such a request.\n"
     "--kv-dtype any keeps every KV cache type, and --act-dtype any every type of activations."},
    {"match", match_request, FLAGS(&op_flag, &sm_flag, &sm_count_flag, &kernel_flag, &json_flag),
     true, "OPERATOR [FILTERS] [--json]",
     "Shows the kernel that a request gets, its launch and its workspace.",
     "Flags left out stand for sm_90, bf16, 32/8 heads of 128, pages of 16 and 8 x 4096 tokens;\n"
     "in a GEMM, for 16 rows and int4 weights of 4096 x 4096 in groups of 128.\n"
     "Exits with 1, and the reason, if no kernel serves it."},
    {"extract", extract_kernel, FLAGS(&output_flag), true, "NAME -o FILE",
     "Writes a kernel's cubin out.", "cuobjdump -sass FILE then shows its code."},
    {"doctor", run_doctor, FLAGS(&json_flag), false, "[--json]",
     "Checks the driver, and which kernels serve each GPU.",
     "Exits with 1, and advice, if no GPU is served."},
};

enum { COMMAND_COUNT = sizeof commands / sizeof *commands };

static void accept_flags(const struct Command *command) {
  for (const Flag *const *flag = command->flags; *flag != NULL; ++flag)
    accept_flag(*flag);
  if (command->run == list_kernels || command->run == match_request)
    accept_operators_flags(command->run == list_kernels);
  accept_flag(&help_flag);
}

static int print_overview(void) {
  printf("usage: cubinet COMMAND [FLAGS]\n\nPrecompiled CUDA kernels for LLM serving.\n\n");
  for (int i = 0; i < COMMAND_COUNT; ++i)
    printf("  %s %s\n      %s\n", commands[i].name, commands[i].arguments, commands[i].summary);
  printf("\nOperators: %s\n\nFilters and flags of list-kernels and match:\n", operator_names);
  accept_flags(&commands[1]);
  print_flags();
  printf("\ncubinet COMMAND --help says more, and cubinet --version prints the version.\n");
  return 0;
}

static int run(const struct Command *command, int count, char **words) {
  accept_flags(command);
  const char *operand = parse_options(count, words, command->takes_operand);
  if (!has(&help_flag))
    return command->run(operand);
  printf("usage: cubinet %s %s\n\n%s\n%s\n\n", command->name, command->arguments, command->summary,
         command->details);
  print_flags();
  return 0;
}

static int dispatch(int argc, char **argv) {
  if (argc < 2)
    misused("a command is needed: list-kernels, match, extract or doctor");
  const char *name = argv[1];
  if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0)
    return print_overview();
  if (strcmp(name, "--version") == 0)
    return printf("cubinet %s\n", cubinet_version()) < 0;
  for (int i = 0; i < COMMAND_COUNT; ++i)
    if (strcmp(name, commands[i].name) == 0)
      return run(&commands[i], argc - 2, argv + 2);
  misused("there is no command \"%s\"; try list-kernels, match, extract or doctor", name);
}

int main(int argc, char **argv) {
  const int status = dispatch(argc, argv);
  if (fflush(stdout) == 0 && !ferror(stdout))
    return status;
  perror("cubinet: cannot write the output");
  return EXIT_REFUSED;
}
