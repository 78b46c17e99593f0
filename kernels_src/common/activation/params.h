/* An activation, as kernels take it. Valid as C11 and under NVRTC. */
#pragma once

#include "cubinet/enums.h"

typedef struct Nonlinearity {
  int kind;         /* CUBINET_ACTIVATION_... */
  float gate_limit; /* both are infinite where there is none */
  float up_limit;
} Nonlinearity;
