/* The time that a GEMM takes with a given kernel and layout. */
#ifndef CUBINET_GEMM_MODEL_H
#define CUBINET_GEMM_MODEL_H

#include "ops/gemm/choice.h"

/* The blocks that the GPU holds at once. */
int blocks_at_once(const GemmChoice *choice, const cubinet_device *device);

float model_nanoseconds(const GemmShape *shape, const GemmChoice *choice,
                        const cubinet_device *device);

#endif
