/* The GEMM kernels' parameters, for a checked call and its choice. */
#ifndef CUBINET_GEMM_PARAMS_FILL_H
#define CUBINET_GEMM_PARAMS_FILL_H

#include "gemm/params.h"
#include "ops/gemm/choice.h"

/* Tensor maps are made only for a kernel that takes them, which needs the driver. */
cubinet_status fill_gemm_params(const cubinet_gemm_args *args, const GemmShape *shape,
                                const GemmChoice *choice, HopperGemmParams *params);

#endif
