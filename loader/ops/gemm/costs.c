/* The numbers of the GEMM's cost model, in the order of their struct. `tools/benchmark fit`
 * holds them to the timings in tools/bench/gemm_timings.jsonl. */
#include "ops/gemm/model.h"

/* clang-format off */
GemmCosts gemm_costs = {
    .gemv = {.start = 1870.0F, .step = 1340.0F, .channel = 1.08F, .product = 0.02F,
        .w_byte = 0.014F, .x_byte = 0.008F, .result = 1.0F, .split = 1430.0F, .token = 0.0F},
    .narrow_packed = {.start = 1150.0F, .step = 860.0F, .channel = 1.34F, .product = 0.015F,
        .w_byte = 0.01F, .x_byte = 0.006F, .result = 5.3F, .split = 1570.0F, .token = 0.0F},
    .narrow_fp8 = {.start = 1440.0F, .step = 1140.0F, .channel = 1.45F, .product = 0.02F,
        .w_byte = 0.0137F, .x_byte = 0.038F, .result = 3.35F, .split = 1570.0F, .token = 0.0F},
    .tiled_packed = {.start = 5250.0F, .step = 880.0F, .channel = 2.04F, .product = 0.064F,
        .w_byte = 0.006F, .x_byte = 0.006F, .result = 0.22F, .split = 550.0F, .token = 0.0F},
    .tiled_fp8 = {.start = 2400.0F, .step = 810.0F, .channel = 0.82F, .product = 0.094F,
        .w_byte = 0.006F, .x_byte = 0.006F, .result = 0.27F, .split = 1000.0F, .token = 0.0F},
    .wgmma_packed = {.start = 3900.0F, .step = 120.0F, .channel = 2.12F, .product = 0.0201F,
        .w_byte = 0.0048F, .x_byte = 0.0151F, .result = 0.125F, .split = 62.0F, .token = 0.0F},
    .wgmma_fp8 = {.start = 2848.0F, .step = 74.0F, .channel = 0.21F, .product = 0.0126F,
        .w_byte = 0.0121F, .x_byte = 0.0047F, .result = 0.0966F, .split = 817.0F, .token = 0.99F},
    .narrow_dense = {.start = 1440.0F, .step = 1140.0F, .channel = 1.45F, .product = 0.02F,
        .w_byte = 0.0137F, .x_byte = 0.038F, .result = 3.35F, .split = 1570.0F, .token = 0.0F},
    .tiled_dense = {.start = 2400.0F, .step = 1620.0F, .channel = 0.82F, .product = 0.188F,
        .w_byte = 0.006F, .x_byte = 0.006F, .result = 0.27F, .split = 1000.0F, .token = 0.0F},
    .wgmma_dense = {.start = 2848.0F, .step = 148.0F, .channel = 0.21F, .product = 0.0252F,
        .w_byte = 0.0121F, .x_byte = 0.0047F, .result = 0.0966F, .split = 817.0F, .token = 1.98F},
    .wgmma_int8 = {.start = 2848.0F, .step = 74.0F, .channel = 0.21F, .product = 0.0126F,
        .w_byte = 0.0121F, .x_byte = 0.0047F, .result = 0.0966F, .split = 817.0F, .token = 0.99F},
    .memory_rate = 25.3F,
    .l2_rate = 151.0F,
    .launch = 1000.0F,
    .small_group_factor = 1.11F,
    .refill = 756.0F,
    .warp_start = 68.0F,
    .half_busy_warps = 8.7F,
    .part_in_cluster = 0.193F,
    .part_in_workspace = 0.0012F,
};
/* clang-format on */
