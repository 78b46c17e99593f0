/* The sizes of quantised matrices. Valid as C11 and under NVRTC. */
#pragma once

#include "cubinet/enums.h"

/* The columns that share a scale. As many channels of e4m3 weights share it too. */
enum { NVFP4_BLOCK = 16, MX_BLOCK = 32, FP8_BLOCK = 128 };

enum { GEMM_MOST_M = 1 << 24, GEMM_MOST_N = (1 << 24) - 1, GEMM_MOST_K = 1 << 24 };
