/* Scenarios: ways of using the library that have broken others like it. Each runs in a process of
 * its own, which has not touched the driver, on a GPU or on the simulated driver. */
#pragma once

#include "check/attention/case.h"

typedef enum Needs {
  OPEN_GPU, /* open_gpu has been called */
  COLD_GPU, /* there is a GPU, and the scenario opens it */
  COLD_SIM, /* the same, but only the simulated driver will do */
} Needs;

typedef struct Scenario {
  const char *name;
  void (*run)(void);
  Needs needs;
} Scenario;

/* Opens a scenario's function, which registers itself before main. */
void add_scenario(Scenario scenario);
#define SCENARIO(name, function, needs)                                                            \
  static void function(void);                                                                      \
  __attribute__((constructor)) static void add_##function(void) {                                  \
    add_scenario((Scenario){name, function, needs});                                               \
  }                                                                                                \
  static void function(void)

/* Runs `body` in `copies` child processes at once, and ends this one unless all exit with 0. */
void run_in_children(void (*body)(void), int copies);

/* The running scenario's, shared with its children. */
extern Verdict *verdict;
extern Random draws;

/* A failure ends the scenario. */
_Noreturn void end_with_failure(void);

#define EXPECT(condition)                                                                          \
  do {                                                                                             \
    if (!(condition)) {                                                                            \
      fail(verdict, "line %d: %s (last error: %s)", __LINE__, #condition, cubinet_last_error());   \
      end_with_failure();                                                                          \
    }                                                                                              \
  } while (0)

/* base.c */

/* fp16, one request of 17 tokens, one head of 128, pages of 16. */
AttentionSpec base_spec(void);

/* Runs `body` on base_spec with the library's own choice, and then with each append kernel that it
 * could choose forced. */
void on_each_kernel(void (*body)(AttentionSpec));

AttentionCase make_case(AttentionSpec spec);

/* Sets q to 0 and V[t][h] to start + step * t + 32 h, whose mean is easy to state. */
void make_ramp(const AttentionCase *test, double start, double step);

/* Launches, and compares with the reference. */
void expect_right(const AttentionCase *test);

/* After a check, which downloads the output: every channel of the row is `value`. */
void expect_row(const AttentionCase *test, int token, int head, double value);

/* Runs one request on random data, then on a ramp from 0 in steps of 1. */
void expect_mean(AttentionSpec spec);

/* Neither out nor lse has been written since they were poisoned. */
void expect_untouched(const AttentionCase *test);

/* Of ragged requests, each alone, under its own tight bounds and without q_offsets, gives the
 * batch's bits. */
void expect_batch_invariance(AttentionSpec spec);

bool launches_role(const cubinet_plan *plan, const char *role);

bool error_names(const char *words);
