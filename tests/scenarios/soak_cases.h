/* The soak's own random cases, of the operators that have many kernels to choose from. */
#pragma once

#include "check/busy.h"

typedef enum Kind { DECODE, APPEND, LATENT, WRITE, GEMM, QUANTIZE, MOE, KINDS } Kind;

/* The case has been held to the reference, and lives until the process ends. */
Call draw_call(Kind kind);
