// Runs a portable GEMM kernel on one tile of a grouped GEMM. Block z has tile z of the schedule,
// and sees it as a whole product: one expert's weights times a few tokens.
//
// With a gate, the block makes two products. The first stores the up projection in y, and the
// second multiplies that by its activated gate. Both give each result to the same thread, so only
// shared memory needs the barrier between them.
//
// A variant defines GROUPED as 1, or else the kernel has the caller's product as it is.
#pragma once

#include "common/experts.cuh"
#include "common/kernel.cuh"
#include "gemm/grouped/params.h"

#ifndef GROUPED
#define GROUPED 0
#endif

constexpr bool kGrouped = GROUPED;

struct Product : GemmParams {
  const GroupedParams *all;
  const int *slots; // from the tile's first on
  int first;
  bool is_gate;

  // In a grouped kernel, every GemmParams is one.
  static DEVICE const Product &of(const GemmParams &params) {
    return static_cast<const Product &>(params);
  }

  // Tokens beyond the last repeat it.
  DEVICE int slot_of(int token) const { return ptx::load_fresh(slots + min(token, m - 1)); }
};

DEVICE int row_of_x(const GemmParams &params, int token) {
  if (!kGrouped)
    return token;
  const Product &product = Product::of(params);
  return product.all->gathers ? int(divide(u32(product.slot_of(token)), product.all->top_k))
                              : product.first + token;
}

DEVICE int row_of_y(const Product &product, int token) {
  return product.all->scatters ? product.slot_of(token) : product.first + token;
}

// Null stays null.
template <class Item>
DEVICE void move_by(Item *&pointer, i64 bytes) {
  pointer = pointer != nullptr ? reinterpret_cast<Item *>(u64(pointer) + u64(bytes)) : nullptr;
}

DEVICE Product make_product(const GroupedParams &all, const GroupTile &tile, bool is_gate) {
  Product own = {all.gemm, &all, all.slots, tile.first, is_gate};
  const ExpertStrides &strides = all.strides;
  const i64 w = tile.expert * strides.w + (is_gate ? all.gate_w : 0);
  const i64 w_scales = tile.expert * strides.w_scales + (is_gate ? all.gate_w_scales : 0);
  move_by(own.slots, tile.first * i64(sizeof(int)));
  move_by(own.w.data, w);
  move_by(own.packed.header, w);
  move_by(own.packed.panels, w);
  move_by(own.w_scales.data, w_scales);
  move_by(own.out.channel_scales, w_scales);
  move_by(own.out.bias, tile.expert * strides.bias + (is_gate ? all.gate_bias : 0));
  move_by(own.x.data, tile.expert * strides.x);
  move_by(own.x_scales.data, tile.expert * strides.x_scales);
  move_by(own.out.y, tile.expert * strides.y);
  own.m = tile.tokens;
  // The compiler drops the code for what these turn off.
  own.input_scales = nullptr;
  own.out.partials = nullptr;
  own.out.global_scale = nullptr;
  own.dense = {.function = all.gemm.dense.function};
  return own;
}

template <class Multiply>
DEVICE void for_each_product(const GroupedParams &all, Multiply multiply) {
  await_previous_kernel();
  const uint4 words = ptx::load_fresh(reinterpret_cast<const uint4 *>(all.tiles) + blockIdx.z);
  const GroupTile tile = {int(words.x), int(words.y), int(words.z)};
#pragma unroll 1
  for (int pass = 0; pass <= all.is_gated && tile.tokens > 0; ++pass) {
    if (pass > 0)
      ptx::sync_block();
    multiply(make_product(all, tile, pass > 0));
  }
}

// Opens the body of a portable main kernel, whose one argument is the GemmParams `params`.
#if GROUPED
#define GEMM_OPERATOR "grouped_gemm"
using EntryParams = GroupedParams;
#define GEMM_ENTRY(registers)                                                                      \
  static DEVICE void multiply_product(const GemmParams &params);                                   \
  KERNEL_ENTRY(GroupedParams, registers) {                                                         \
    for_each_product(params, [](const Product &product) { multiply_product(product); });           \
  }                                                                                                \
  static DEVICE void multiply_product(const GemmParams &params)
#else
#define GEMM_OPERATOR "gemm"
using EntryParams = GemmParams;
#define GEMM_ENTRY(registers) KERNEL_ENTRY(GemmParams, registers)
#endif
