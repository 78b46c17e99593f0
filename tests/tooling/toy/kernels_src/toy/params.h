/* The contract between loader/ops/toy.c and the kernel. */
#pragma once

#include "common/traits.h"

#define TOY_ROLE(X) X(count, RANGE)
DECLARE_ROLE(Toy, TOY_ROLE);

typedef struct ToyParams {
  float *values;
  int count;
  float factor;
} ToyParams;
