/* cubinet-check: runs every entry of the linked library's table, or times the benchmark cases. */
#include <errno.h>
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "check/busy.h"
#include "check/gpu.h"
#include "check/operator.h"
#include "ops/list.h"

static const char usage[] =
    "usage: cubinet-check [--filter GLOB]... [--seed N] [--busy | --bench] [--json]\n"
    "\n"
    "Launches every kernel in the table that the first GPU can run, and compares its results\n"
    "with an fp64 reference. Fails if one is wrong, or if there is a GPU and nothing ran.\n"
    "\n"
    "  --filter GLOB  only the kernels, or benchmark cases, whose names match\n"
    "  --seed N       repeats a run; by default it is $CUBINET_SEED, or else new. It is printed\n"
    "  --json         prints {\"device\": ..., \"results\": [...]}\n"
    "  --busy         also repeats each case while other streams load the same SMs, L2 and\n"
    "                 DRAM, and under a kernel that writes its operands late. It must give the\n"
    "                 bits that it gave on a quiet GPU\n"
    "  --bench        times the benchmark cases, each beside a kernel that only reads its bytes.\n"
    "                 A filter may also spell out a case of your own, such as\n"
    "                 decode/int8/28q4kv/d128/p16/12x3000/window1024\n"
    "  --kernel NAME  with --bench: forces this kernel\n";

#define DECLARE(name, functions) extern const Checks name##_checks;
#define ENTRY(name, functions) {#name, &name##_checks},

OPERATORS(DECLARE)
static const struct {
  const char *name;
  const Checks *checks;
} operators[] = {OPERATORS(ENTRY)};

typedef struct Options {
  const char **filters;
  int filter_count;
  uint64_t seed;
  bool bench;
  bool json;
  const char *kernel_name;
  Verdict absence; /* a skip, if there is no GPU */
} Options;

static _Noreturn void misused(const char *problem, const char *word) {
  if (problem != NULL)
    fprintf(stderr, "cubinet-check: %s \"%s\"\n", problem, word);
  fputs("Try cubinet-check --help.\n", stderr);
  exit(2);
}

static uint64_t parse_seed(const char *text) {
  char *end = NULL;
  errno = 0;
  const uint64_t seed = strtoull(text, &end, 10);
  if (*text < '0' || *text > '9' || *end != '\0' || errno != 0)
    misused("a seed is a whole number, not", text);
  return seed;
}

static void parse_options(int argc, char **argv, Options *options) {
  static const struct option flags[] = {
      {"filter", required_argument, NULL, 'f'}, {"seed", required_argument, NULL, 's'},
      {"kernel", required_argument, NULL, 'k'}, {"bench", no_argument, NULL, 'b'},
      {"busy", no_argument, NULL, 'u'},         {"json", no_argument, NULL, 'j'},
      {"help", no_argument, NULL, 'h'},         {0}};
  for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
    if (flag == 'f')
      options->filters[options->filter_count++] = optarg;
    if (flag == 's')
      options->seed = parse_seed(optarg);
    if (flag == 'k')
      options->kernel_name = optarg;
    options->bench |= flag == 'b';
    is_busy_mode |= flag == 'u';
    options->json |= flag == 'j';
    if (flag == 'h')
      exit(fputs(usage, stdout) < 0);
    if (flag == '?')
      misused(NULL, NULL);
  }
  if (optind < argc)
    misused("unexpected argument", argv[optind]);
  if (!options->bench && options->kernel_name != NULL)
    misused("--kernel needs", "--bench");
  if (options->bench && is_busy_mode)
    misused("--busy does not go with", "--bench");
}

static bool is_selected(const Options *options, const char *name) {
  for (int i = 0; i < options->filter_count; ++i)
    if (fnmatch(options->filters[i], name, 0) == 0)
      return true;
  return options->filter_count == 0;
}

static Check *check_of(const cubinet_kernel *kernel) {
  for (int i = 0; i < COUNT(operators); ++i)
    for (const Role *role = operators[i].checks->roles; role->name != NULL; ++role)
      if (strcmp(operators[i].name, kernel->op) == 0 && strcmp(role->name, kernel->role) == 0)
        return role->check;
  give_up("%s has no check for the role %s", kernel->op, kernel->role);
}

static void check_entry(const Options *options, int index) {
  const cubinet_kernel kernel = kernel_at(index);
  Result result = {.kernel = kernel.name, .verdict = options->absence};
  Random random = random_for(options->seed, kernel.name);
  if (result.verdict.outcome == SKIPPED || cubinet_kernel_runs_on(index, &gpu.device) != CUBINET_OK)
    skip(&result.verdict, cubinet_last_error());
  else
    check_of (&kernel)(index, &random, &result.verdict);
  report(&result);
}

static void bench_case(const Options *options, const Checks *checks, const char *name) {
  Result result = {.name = name, .verdict = options->absence};
  Random random = random_for(options->seed, name);
  if (result.verdict.outcome != SKIPPED)
    checks->bench(options->kernel_name, &random, &result);
  report(&result);
}

static bool is_among(const char *name, const char *const *names) {
  while (*names != NULL && strcmp(*names, name) != 0)
    ++names;
  return *names != NULL;
}

/* Its usual cases that a filter matches, and then those that a filter spells out. */
static void bench_operator(const Options *options, const Checks *checks) {
  for (const char *const *name = checks->usual_cases; *name != NULL; ++name)
    if (is_selected(options, *name))
      bench_case(options, checks, *name);
  for (int i = 0; i < options->filter_count; ++i)
    if (checks->is_case(options->filters[i]) && !is_among(options->filters[i], checks->usual_cases))
      bench_case(options, checks, options->filters[i]);
}

int main(int argc, char **argv) {
  static Options options;
  options.filters = allocate((size_t)argc, sizeof(char *));
  const char *seed = getenv("CUBINET_SEED");
  options.seed = seed != NULL ? parse_seed(seed) : (uint64_t)time(NULL);
  parse_options(argc, argv, &options);
  live_buffers.is_on = is_busy_mode;
  const bool has_gpu = open_gpu();
  if (!has_gpu)
    skip(&options.absence, cubinet_last_error());
  if (options.bench && gpu.sim != NULL)
    skip(&options.absence, "a simulated GPU has no speed");
  if (is_busy_mode && gpu.sim != NULL)
    skip(&options.absence, "a simulated GPU runs one kernel at a time");
  begin_report(options.json, has_gpu ? gpu.device.name : NULL, options.seed);
  for (int i = 0; i < COUNT(operators) && options.bench; ++i)
    if (operators[i].checks->bench != NULL)
      bench_operator(&options, operators[i].checks);
  for (int i = 0; i < cubinet_kernel_count() && !options.bench; ++i)
    if (is_selected(&options, kernel_at(i).name))
      check_entry(&options, i);
  return end_report();
}
