/* Checks the arguments of a GEMM. */
#ifndef CUBINET_GEMM_ARGS_H
#define CUBINET_GEMM_ARGS_H

#include "cubinet/gemm.h"

/* Afterwards x_dtype, alpha and the strides are set. It follows no pointer. */
cubinet_status read_gemm_args(const cubinet_gemm_args *theirs, cubinet_gemm_args *args);

/* What only a launch needs. */
cubinet_status check_gemm_memory(const cubinet_gemm_args *args);

/* Reads the header of packed weights back, with the context current. */
cubinet_status check_packed_header(const cubinet_gemm_args *args, void *stream);

#endif
