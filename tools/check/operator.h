/* What an operator gives to cubinet-check. */
#pragma once

#include "check/random.h"
#include "check/report.h"
#include "cli/rows.h"
#include "ops/list.h"

/* Runs the table entry `index`, which the GPU can run, against the reference. */
typedef void Check(int index, Random *random, Verdict *verdict);

typedef struct Role {
  const char *name;
  Check *check;
} Role;

/* Each operator in loader/ops/list.h defines one, called NAME_checks. Lists end in null. */
typedef struct Checks {
  const Role *roles;

  /* The benchmark is optional. A case's name is its whole description. */
  const char *const *usual_cases;
  bool (*is_case)(const char *name);

  /* Checks and times the case result->name. A null kernel_name leaves the choice to the library. */
  void (*bench)(const char *kernel_name, Random *random, Result *result);
} Checks;

#define DECLARE_CHECKS(name, functions) extern const Checks name##_checks;
OPERATORS(DECLARE_CHECKS)

#define NUMBER_OPERATOR(name, functions) OPERATOR_##name,
enum { OPERATORS(NUMBER_OPERATOR) OPERATOR_COUNT };

typedef struct CheckedOperator {
  const char *name;
  const Checks *checks;
} CheckedOperator;

extern const CheckedOperator operators[OPERATOR_COUNT];

Check *check_of(const cubinet_kernel *kernel);
