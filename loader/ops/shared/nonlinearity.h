/* The fields that name an activation. */
#pragma once

#include <math.h>

#include "common/activation/params.h"
#include "operands.h"

static inline cubinet_status check_limit(const char *name, float limit, int kind, bool is_used) {
  if (!is_used || kind < CUBINET_ACTIVATION_SILU)
    return check_unset(name, limit != 0, "this activation does not take it");
  const bool is_needed = kind == CUBINET_ACTIVATION_SITU;
  if (is_needed ? limit >= 1e-30F && limit <= 1e30F : limit >= 0)
    return CUBINET_OK;
  return FAIL(CUBINET_INVALID_ARGUMENT, "%s is %g; it must be %s", name, (double)limit,
              is_needed ? "positive and finite for this activation" : "positive, or 0 for none");
}

static inline cubinet_status check_nonlinearity(Nonlinearity given, bool is_gated) {
  TRY(check_range("activation", given.kind, 0, CUBINET_ACTIVATION_SITU));
  if (given.kind > CUBINET_ACTIVATION_SILU && !is_gated)
    return FAIL(CUBINET_INVALID_ARGUMENT, "activation is %d, which exists only in gated form",
                given.kind);
  TRY(check_limit("gate_limit", given.gate_limit, given.kind, true));
  return check_limit("up_limit", given.up_limit, given.kind, is_gated);
}

/* As kernels take it. */
static inline Nonlinearity with_limits(Nonlinearity given) {
  return (Nonlinearity){given.kind, given.gate_limit != 0 ? given.gate_limit : INFINITY,
                        given.up_limit != 0 ? given.up_limit : INFINITY};
}

#define NONLINEARITY_OF(args)                                                                      \
  ((Nonlinearity){(args)->activation, (args)->gate_limit, (args)->up_limit})
