#include "check/operator.h"

#include "check/gpu.h"

#define ENTRY(name, functions) {#name, &name##_checks},
const CheckedOperator operators[OPERATOR_COUNT] = {OPERATORS(ENTRY)};

Check *check_of(const cubinet_kernel *kernel) {
  for (int i = 0; i < OPERATOR_COUNT; ++i)
    for (const Role *role = operators[i].checks->roles; role->name != NULL; ++role)
      if (strcmp(operators[i].name, kernel->op) == 0 && strcmp(role->name, kernel->role) == 0)
        return role->check;
  give_up("%s has no check for the role %s", kernel->op, kernel->role);
}
