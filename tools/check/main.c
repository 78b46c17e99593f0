/* cubinet-check: runs every entry of the linked library's table, or times the benchmark cases. */
#include <errno.h>
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "check/arguments.h"
#include "check/busy.h"
#include "check/gpu.h"
#include "check/operator.h"
#include "check/watchdog.h"

static const char usage[] =
    "usage: cubinet-check [--filter GLOB]... [--seed N] [--small] [--json]\n"
    "                     [--busy | --bench | --trial FILE]\n"
    "\n"
    "Launches every kernel in the table that the first GPU can run, and compares its results\n"
    "with an fp64 reference. Fails if one is wrong, or if there is a GPU and nothing ran.\n"
    "\n"
    "  --filter GLOB  only the kernels, or benchmark cases, whose names match\n"
    "  --seed N       repeats a run; by default it is $CUBINET_SEED, or else new. It is printed\n"
    "  --small        only the small cases, as on the simulated driver; for compute-sanitizer\n"
    "  --json         prints {\"device\": ..., \"results\": [...]}\n"
    "  --busy         also repeats each case while other streams load the same SMs, L2 and\n"
    "                 DRAM, and under a kernel that writes its operands late. It must give the\n"
    "                 bits that it gave on a quiet GPU\n"
    "  --bench        times the benchmark cases, each beside a kernel that only reads its bytes.\n"
    "                 A filter may also spell out a case of your own, such as\n"
    "                 decode/int8/28q4kv/d128/p16/12x3000/window1024\n"
    "  --kernel NAME  with --bench: forces this kernel\n"
    "  --trial FILE   for a GPU on which kernels are unproven: checks those, and times its own "
    "GEMMs\n"
    "                 beside the portable ones. It ends within five minutes, and writes JSON "
    "there\n"
    "  --watchdog MS  the longest that one kernel's cases may take; with --trial, 40000 by "
    "default\n";

typedef struct Options {
  const char **filters;
  int filter_count;
  uint64_t seed;
  bool bench;
  bool json;
  const char *kernel_name;
  const char *trial_file;
  int watchdog;
  Verdict absence; /* a skip, if there is no GPU */
} Options;

static _Noreturn void misused(const char *problem, const char *word) {
  if (problem != NULL)
    fprintf(stderr, "cubinet-check: %s \"%s\"\n", problem, word);
  fputs("Try cubinet-check --help.\n", stderr);
  exit(2);
}

static void parse_options(int argc, char **argv, Options *options) {
  static const struct option flags[] = {{"filter", required_argument, NULL, 'f'},
                                        {"seed", required_argument, NULL, 's'},
                                        {"kernel", required_argument, NULL, 'k'},
                                        {"bench", no_argument, NULL, 'b'},
                                        {"busy", no_argument, NULL, 'u'},
                                        {"json", no_argument, NULL, 'j'},
                                        {"trial", required_argument, NULL, 't'},
                                        {"watchdog", required_argument, NULL, 'w'},
                                        {"small", no_argument, NULL, 'm'},
                                        {"help", no_argument, NULL, 'h'},
                                        {0}};
  for (int flag; (flag = getopt_long(argc, argv, "h", flags, NULL)) != -1;) {
    if (flag == 'f')
      options->filters[options->filter_count++] = optarg;
    if (flag == 's')
      options->seed = parse_seed(optarg);
    if (flag == 'k')
      options->kernel_name = optarg;
    if (flag == 't')
      options->trial_file = optarg;
    if (flag == 'w')
      options->watchdog = (int)parse_number(
          optarg, 1, INT32_MAX, "--watchdog takes milliseconds from 1 to 2^31 - 1, not");
    options->bench |= flag == 'b';
    gpu.is_slow |= flag == 'm';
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
  if (options->bench && (is_busy_mode || gpu.is_slow))
    misused("--bench does not go with", is_busy_mode ? "--busy" : "--small");
  if (options->trial_file != NULL && (options->bench || is_busy_mode))
    misused("--trial does not go with", options->bench ? "--bench" : "--busy");
}

static bool is_selected(const Options *options, const char *name) {
  for (int i = 0; i < options->filter_count; ++i)
    if (fnmatch(options->filters[i], name, 0) == 0)
      return true;
  return options->filter_count == 0;
}

static Outcome check_entry(const Options *options, int index) {
  const cubinet_kernel kernel = kernel_at(index);
  Result result = {.kernel = kernel.name, .verdict = options->absence};
  Random random = random_for(options->seed, kernel.name);
  watch(&result);
  if (result.verdict.outcome == SKIPPED || cubinet_kernel_runs_on(index, &gpu.device) != CUBINET_OK)
    skip(&result.verdict, cubinet_last_error());
  else
    check_of (&kernel)(index, &random, &result.verdict);
  stop_watching();
  report(&result);
  return result.verdict.outcome;
}

static void bench_case(const Options *options, const Checks *checks, const char *name) {
  Result result = {.name = name, .verdict = options->absence};
  Random random = random_for(options->seed, name);
  watch(&result);
  if (result.verdict.outcome != SKIPPED)
    checks->bench(options->kernel_name, &random, &result);
  stop_watching();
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

/* On a layer of Llama 8B, with the tokens that its tile is for. */
static void time_beside_portable(Options options, const cubinet_kernel *kernel) {
  const cubinet_dtype x = find_property(kernel, "act_dtype")->max;
  const cubinet_dtype w = find_property(kernel, "weight")->min;
  if (gpu.sim != NULL)
    skip(&options.absence, "a simulated GPU has no speed");
  for (int is_portable = 0; is_portable < 2; ++is_portable) {
    char name[64];
    snprintf(name, sizeof name, "%s/28672x4096/m%d%s%s",
             w == CUBINET_E4M3 ? "fp8" : cubinet_dtype_name(w),
             find_property(kernel, "tile_m")->max <= 32 ? 32 : 2048,
             x == CUBINET_NVFP4 ? "/nvfp4" : "", is_portable ? "/portable" : "");
    options.kernel_name = is_portable ? NULL : kernel->name;
    bench_case(&options, &gemm_checks, name);
  }
}

/* First the GPU's own kernels, and then as many portable ones as there is time for. */
static void run_trial(Options options) {
  enum { SECONDS = 240 };
  const double start = seconds_now();
  for (int i = 0; i < 2 * cubinet_kernel_count(); ++i) {
    const int index = i % cubinet_kernel_count();
    const cubinet_kernel kernel = kernel_at(index);
    const bool is_portable = kernel.features & CUBINET_KERNEL_PORTABLE;
    if (is_portable != (i != index) || kernel.features & CUBINET_KERNEL_PROVEN ||
        !is_selected(&options, kernel.name) ||
        cubinet_kernel_runs_on(index, &gpu.device) != CUBINET_OK)
      continue;
    if (seconds_now() - start > SECONDS)
      skip(&options.absence, "the trial's time is up");
    const Outcome outcome = check_entry(&options, index);
    if (outcome != SKIPPED)
      fprintf(stderr, "%s %s\n", outcome == PASSED ? "passed" : "failed", kernel.name);
    if (outcome == PASSED && !is_portable && strcmp(kernel.op, "gemm") == 0 &&
        find_property(&kernel, "dtype")->max == CUBINET_BF16)
      time_beside_portable(options, &kernel);
  }
}

int main(int argc, char **argv) {
  static Options options;
  options.filters = allocate((size_t)argc, sizeof(char *));
  options.seed = environment_seed((uint64_t)time(NULL));
  parse_options(argc, argv, &options);
  live_buffers.is_on = is_busy_mode;
  const bool has_gpu = open_gpu();
  if (!has_gpu)
    skip(&options.absence, cubinet_last_error());
  if (options.bench && gpu.sim != NULL)
    skip(&options.absence, "a simulated GPU has no speed");
  if (is_busy_mode && gpu.sim != NULL)
    skip(&options.absence, "a simulated GPU runs one kernel at a time");
  const bool is_trial = options.trial_file != NULL;
  if (is_trial && !has_gpu)
    give_up("%s", options.absence.reason);
  if (is_trial && freopen(options.trial_file, "w", stdout) == NULL)
    give_up("cannot write %s: %s", options.trial_file, strerror(errno));
  if ((is_trial || options.watchdog != 0) &&
      !start_watchdog(options.watchdog != 0 ? options.watchdog : 40000))
    give_up("cannot start the watchdog");
  begin_report(options.json || is_trial, has_gpu ? gpu.device.name : NULL, options.seed);
  for (int i = 0; i < OPERATOR_COUNT && options.bench; ++i)
    if (operators[i].checks->bench != NULL)
      bench_operator(&options, operators[i].checks);
  for (int i = 0; i < cubinet_kernel_count() && !options.bench && !is_trial; ++i)
    if (is_selected(&options, kernel_at(i).name))
      check_entry(&options, i);
  if (is_trial)
    run_trial(options);
  return end_report();
}
