/* What the CMocka suites share. They need no driver, and hold for a build of any targets. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "check/random.h"
#include "cli/rows.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* A test registers itself before main. */
void add_test(struct CMUnitTest test);
#define TEST(name)                                                                                 \
  static void name(void **state);                                                                  \
  __attribute__((constructor)) static void add_##name(void) {                                      \
    add_test((struct CMUnitTest)cmocka_unit_test(name));                                           \
  }                                                                                                \
  static void name(void **state __attribute__((unused)))

/* Seeded for each test, from its name and CUBINET_SEED. */
extern Random draws;

#define assert_contains(text, words)                                                               \
  do {                                                                                             \
    if (strstr(text, words) == NULL)                                                               \
      fail_msg("\"%s\" does not contain \"%s\"", text, words);                                     \
  } while (0)

#define assert_ok(call)                                                                            \
  do {                                                                                             \
    if ((call) != CUBINET_OK)                                                                      \
      fail_msg("%s: %s", #call, cubinet_last_error());                                             \
  } while (0)

#define assert_refused(call, status, words)                                                        \
  do {                                                                                             \
    assert_int_equal(call, status);                                                                \
    assert_contains(cubinet_last_error(), words);                                                  \
  } while (0)

/* Changes one field of `args`. */
#define assert_changed(call, field, value, status)                                                 \
  do {                                                                                             \
    __typeof__(args) changed = args;                                                               \
    changed.field = value;                                                                         \
    assert_refused(call(&changed), CUBINET_##status, #field);                                      \
  } while (0)

/* For calls that are refused before they need a driver. */
#define LAUNCHER(name)                                                                             \
  static cubinet_status name(const cubinet_##name##_args *args) {                                  \
    return cubinet_##name(args, NULL);                                                             \
  }

/* From 1 to 2^bits, with each power of two about as likely as another. */
static inline int up_to_power(int bits) {
  return 1 + random_below(&draws, 1 << random_below(&draws, bits + 1));
}

cubinet_device model_of(int sm);

/* A GPU that this build serves. */
cubinet_device served_device(void);

/* A request with a kernel, whose pointers are aligned but lead nowhere. */
cubinet_attention_args usual_request(void);

cubinet_status match_on(const cubinet_attention_args *args, cubinet_device device,
                        cubinet_plan *plan);

/* On served_device, dropping the plan. */
cubinet_status match_request(const cubinet_attention_args *args);

/* Sets the flags of the plan's rows, if the match succeeded. */
void mark_chosen(cubinet_status status, const cubinet_plan *plan, bool *chosen);

/* False for the rows that only CUBINET_UNPROVEN lets be chosen. */
bool is_of(int row, const char *operators);
