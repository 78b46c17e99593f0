#include "check/report.h"

#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "cli/json.h"

static const char *const outcome_names[] = {"passed", "failed", "skipped"};

static struct {
  json_t *json; /* null for lines */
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
  state.has_device = device != NULL;
  if (json)
    state.json = json_pack("{s:s?, s:o, s:[]}", "device", device, "seed",
                           seed <= INT64_MAX ? json_integer((json_int_t)seed)
                                             : json_sprintf("%" PRIu64, seed),
                           "results");
  else
    printf("%s, seed %" PRIu64 "\n", device != NULL ? device : "No GPU", seed);
}

static int total(void) {
  return state.counts[PASSED] + state.counts[FAILED] + state.counts[SKIPPED];
}

static json_t *result_json(const Result *result) {
  const Verdict *verdict = &result->verdict;
  json_t *object =
      json_pack("{s:s, s:s*, s:s*, s:O*, s:o*, s:o*}", "status", outcome_names[verdict->outcome],
                "case", result->name, "kernel", result->kernel, "request", result->request, "error",
                verdict->error > 0 ? json_real(verdict->error) : NULL, "reason",
                verdict->outcome != PASSED ? json_message(verdict->reason) : NULL);
  if (result->us > 0)
    json_object_update_new(object, json_pack("{s:f, s:f, s:I}", "us", result->us, "floor_us",
                                             result->floor_us, "bytes", (json_int_t)result->bytes));
  return object;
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
  if (state.json != NULL)
    json_array_append_new(json_object_get(state.json, "results"), result_json(result));
  else
    print_line(result);
  json_decref(result->request);
  fflush(stdout);
  ++state.counts[result->verdict.outcome];
}

int end_report(void) {
  const int *counts = state.counts;
  for (int i = 0; i < COUNT(outcome_names) && state.json != NULL; ++i)
    json_object_set_new(state.json, outcome_names[i], json_integer(counts[i]));
  if (state.json != NULL)
    print_json(state.json);
  else
    printf("%d passed, %d failed, %d skipped\n", counts[PASSED], counts[FAILED], counts[SKIPPED]);
  fflush(stdout);
  if (total() > 0 && (!state.has_device || total() > counts[SKIPPED]))
    return counts[FAILED] > 0;
  fprintf(stderr, "%s: %s\n", program_invocation_short_name,
          total() == 0 ? "the filter matches nothing" : "there is a GPU, but nothing ran on it");
  return 1;
}
