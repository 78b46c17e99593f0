/* cubinet: looks into the library's table of kernels. */
#include <stdio.h>

#include "commands.h"

static const struct CommandInfo {
  const char *name;
  Command command;
  int (*run)(const Options *options);
  const char *arguments;
  const char *summary;
  const char *details;
} commands[] = {
    {"list-kernels", LIST, list_kernels, "[FILTERS] [--json]", "Lists the kernels in the library.",
     "Filters keep the kernels that serve such a request.\n"
     "--kv-dtype any keeps every cache type, and --act-dtype any every type of activations."},
    {"match", MATCH, match_request,
     "attention|cache-write|merge|gemm|pack|quantize [FILTERS] [--json]",
     "Shows the kernel that a request gets, its launch and its workspace.",
     "Flags left out stand for sm_90, bf16, 32/8 heads of 128, pages of 16 and 8 x 4096 tokens;\n"
     "in a GEMM, for 16 rows and int4 weights of 4096 x 4096 in groups of 128.\n"
     "Exits with 1, and the reason, if no kernel serves it."},
    {"extract", EXTRACT, extract_kernel, "NAME -o FILE", "Writes a kernel's cubin out.",
     "cuobjdump -sass FILE then shows its code."},
    {"doctor", DOCTOR, run_doctor, "[--json]",
     "Checks the driver, and which kernels serve each GPU.",
     "Exits with 1, and advice, if no GPU is served."},
};

enum { COMMAND_COUNT = sizeof commands / sizeof *commands };

static int print_overview(void) {
  printf("usage: cubinet COMMAND [FLAGS]\n\nPrecompiled CUDA kernels for LLM serving.\n\n");
  for (int i = 0; i < COMMAND_COUNT; ++i)
    printf("  %s %s\n      %s\n", commands[i].name, commands[i].arguments, commands[i].summary);
  printf("\nFilters and flags of list-kernels and match:\n");
  print_flags(MATCH);
  printf("\ncubinet COMMAND --help says more, and cubinet --version prints the version.\n");
  return 0;
}

static int run(const struct CommandInfo *info, int count, char **words) {
  Options options = {0};
  parse_options(info->command, count, words, &options);
  if (!has(&options, FLAG_HELP))
    return info->run(&options);
  printf("usage: cubinet %s %s\n\n%s\n%s\n\n", info->name, info->arguments, info->summary,
         info->details);
  print_flags(info->command);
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
