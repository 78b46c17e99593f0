/* The numbers of the GEMM's cost model, in the order of their struct. `tools/benchmark fit`
 * holds them to the timings in tools/bench/gemm_timings.jsonl. */
#include "ops/gemm/model.h"

/* clang-format off */
GemmCosts gemm_costs = {
    .narrow_packed = {.start = 2230.0F, .step = 773.0F, .channel = 0.986F, .product = 0.019F,
        .w_byte = 0.0156F, .x_byte = 0.00548F, .result = 2.9F, .split = 1360.0F, .token = 0.0F},
    .narrow_fp8 = {.start = 2370.0F, .step = 883.0F, .channel = 1.18F, .product = 0.0284F,
        .w_byte = 0.01F, .x_byte = 0.0214F, .result = 3.91F, .split = 1160.0F, .token = 0.0F},
    .tiled_packed = {.start = 3030.0F, .step = 885.0F, .channel = 2.1F, .product = 0.063F,
        .w_byte = 0.00594F, .x_byte = 0.00598F, .result = 0.294F, .split = 1290.0F, .token = 0.0F},
    .tiled_fp8 = {.start = 2880.0F, .step = 590.0F, .channel = 1.46F, .product = 0.0677F,
        .w_byte = 0.00631F, .x_byte = 0.00616F, .result = 0.379F, .split = 1490.0F, .token = 0.0F},
    .wgmma_packed = {.start = 3980.0F, .step = 126.0F, .channel = 2.19F, .product = 0.0222F,
        .w_byte = 0.00431F, .x_byte = 0.00979F, .result = 0.0967F, .split = 70.6F, .token = 0.0F},
    .wgmma_fp8 = {.start = 3450.0F, .step = 76.7F, .channel = 0.192F, .product = 0.0128F,
        .w_byte = 0.00984F, .x_byte = 0.00445F, .result = 0.0652F, .split = 794.0F, .token = 1.23F},
    .narrow_dense = {.start = 2280.0F, .step = 832.0F, .channel = 1.8F, .product = 0.025F,
        .w_byte = 0.0123F, .x_byte = 0.0293F, .result = 2.11F, .split = 1580.0F, .token = 0.0F},
    .tiled_dense = {.start = 2060.0F, .step = 844.0F, .channel = 0.674F, .product = 0.0869F,
        .w_byte = 0.00574F, .x_byte = 0.00598F, .result = 0.282F, .split = 1700.0F, .token = 0.0F},
    .wgmma_dense = {.start = 3180.0F, .step = 148.0F, .channel = 0.174F, .product = 0.0209F,
        .w_byte = 0.00554F, .x_byte = 0.00373F, .result = 0.0729F, .split = 788.0F, .token = 1.89F},
    .wgmma_int8 = {.start = 3800.0F, .step = 74.0F, .channel = 0.19F, .product = 0.0123F,
        .w_byte = 0.00849F, .x_byte = 0.00422F, .result = 0.092F, .split = 937.0F, .token = 0.946F},
    .memory_rate = 28.2F,
    .without_tma = 1.05F,
    .l2_rate = 121.0F,
    .launch = 3600.0F,
    .small_group_factor = 1.05F,
    .refill = 866.0F,
    .rereading = 1.05F,
    .warp_start = 60.5F,
    .half_busy_warps = 12.6F,
    .part_in_cluster = 0.159F,
    .part_in_workspace = 0.00107F,
};
/* clang-format on */
