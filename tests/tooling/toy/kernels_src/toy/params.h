/* The contract between loader/ops/toy.c and the kernel. */
#ifndef CUBINET_TOY_PARAMS_H
#define CUBINET_TOY_PARAMS_H

#include "common/traits.h"

#define TOY_ROLE(X) X(count, RANGE)
DECLARE_ROLE(Toy, TOY_ROLE);

typedef struct ToyParams {
  float *values;
  int count;
  float factor;
} ToyParams;

#endif
