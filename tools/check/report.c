#include "check/report.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

#include "cli/json.h"

static const char *const outcome_names[] = {"passed", "failed", "skipped"};

static struct {
  bool json;
  bool has_device;
  int counts[3];
} state;

bool fail(Verdict *verdict, const char *format, ...) {
  if (verdict->outcome == FAILED)
    return false;
  verdict->outcome = FAILED;
  va_list values;
  va_start(values, format);
  vsnprintf(verdict->reason, sizeof verdict->reason, format, values);
  va_end(values);
  return false;
}

bool skip(Verdict *verdict, const char *reason) {
  if (verdict->outcome == PASSED) {
    verdict->outcome = SKIPPED;
    snprintf(verdict->reason, sizeof verdict->reason, "%s", reason);
  }
  return false;
}

void begin_report(bool json, const char *device, uint64_t seed) {
  state.json = json;
  state.has_device = device != NULL;
  if (!json) {
    printf("%s, seed %" PRIu64 "\n", device != NULL ? device : "No GPU", seed);
    return;
  }
  if (device != NULL)
    print_json_member("{", "device", device);
  else
    printf("{\"device\": null");
  printf(", \"seed\": %" PRIu64 ", \"results\": [", seed);
}

static int total(void) {
  return state.counts[PASSED] + state.counts[FAILED] + state.counts[SKIPPED];
}

static void print_object(const Result *result) {
  const Verdict *verdict = &result->verdict;
  print_json_member(total() > 0 ? ",\n  {" : "\n  {", "status", outcome_names[verdict->outcome]);
  if (result->name != NULL)
    print_json_member(", ", "case", result->name);
  if (result->kernel != NULL)
    print_json_member(", ", "kernel", result->kernel);
  if (result->us > 0)
    printf(", \"us\": %.3f, \"floor_us\": %.3f, \"bytes\": %.0f", result->us, result->floor_us,
           result->bytes);
  if (result->request != NULL)
    printf(", \"request\": %s", result->request);
  if (verdict->error > 0 && isfinite(verdict->error))
    printf(", \"error\": %.3g", verdict->error);
  if (verdict->outcome != PASSED)
    print_json_member(", ", "reason", verdict->reason);
  putchar('}');
}

static void print_line(const Result *result) {
  const Verdict *verdict = &result->verdict;
  printf("%-7s %-46s", outcome_names[verdict->outcome],
         result->name != NULL ? result->name : result->kernel);
  if (result->us > 0)
    printf(" %8.2f us  floor %7.2f", result->us, result->floor_us);
  if (result->bytes > 0)
    printf("  %4.0f GB/s", result->bytes / result->us / 1e3);
  if (verdict->error > 0)
    printf("  error %.1e", verdict->error);
  if (result->name != NULL && result->kernel != NULL)
    printf("  %s", result->kernel);
  printf("%s%s\n", verdict->outcome != PASSED ? "  " : "", verdict->reason);
}

void report(const Result *result) {
  if (state.json)
    print_object(result);
  else
    print_line(result);
  fflush(stdout);
  ++state.counts[result->verdict.outcome];
}

int end_report(void) {
  const int *counts = state.counts;
  if (state.json)
    printf("\n], \"passed\": %d, \"failed\": %d, \"skipped\": %d}\n", counts[PASSED],
           counts[FAILED], counts[SKIPPED]);
  else
    printf("%d passed, %d failed, %d skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
  fflush(stdout);
  if (total() > 0 && (!state.has_device || total() > counts[SKIPPED]))
    return counts[FAILED] > 0;
  fprintf(stderr, "%s: %s\n", program_invocation_short_name,
          total() == 0 ? "the filter matches nothing" : "there is a GPU, but nothing ran on it");
  return 1;
}
