// Runs a GEMM kernel on the tiles of a grouped GEMM. It sees each tile of the schedule as a whole
// product: one expert's weights times a few tokens. Block z of a portable kernel has tile z.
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
  const GroupParams *group;
  const int *slots; // from the tile's first on
  int first;
  int expert;

  // In a grouped kernel, every GemmParams is one.
  static DEVICE const Product &of(const GemmParams &params) {
    return static_cast<const Product &>(params);
  }

  // Tokens beyond the last repeat it. After a load from L2 in a divergent loop, the assembler would
  // no longer keep a warp's common values in uniform registers.
  DEVICE int slot_of(int token) const {
    return slots != nullptr ? slots[min(token, m - 1)] : first;
  }
};

DEVICE int row_of_x(const GemmParams &params, int token) {
  if (!kGrouped)
    return token;
  const Product &product = Product::of(params);
  return product.group->gathers ? int(divide(u32(product.slot_of(token)), product.group->top_k))
                                : product.first + token;
}

DEVICE int row_of_y(const GemmParams &params, int token) {
  return kGrouped && Product::of(params).group->scatters ? Product::of(params).slot_of(token)
                                                         : token;
}

template <class Item>
DEVICE Item *moved(Item *pointer, i64 bytes) {
  return reinterpret_cast<Item *>(u64(pointer) + u64(bytes));
}

// Null stays null.
template <class Item>
DEVICE void move_by(Item *&pointer, i64 bytes) {
  pointer = pointer != nullptr ? moved(pointer, bytes) : nullptr;
}

DEVICE GroupTile load_tile(const GroupParams &group, u32 index) {
  if (group.tiles == nullptr) {
    const int expert = expert_of(group.ids, index);
    return {expert, int(index), int(expert >= 0)};
  }
  const uint4 words = ptx::load_fresh(reinterpret_cast<const uint4 *>(group.tiles) + index);
  return {int(words.x), int(words.y), int(words.z)};
}

// Keeps the memory busy while one launch ends and the next begins.
DEVICE void prefetch_next(const NextWeights &next, int expert) {
  if (threadIdx.x == 0 && next.piece_bytes != 0)
    ptx::prefetch_l2(next.w + expert * next.expert_bytes + blockIdx.x * u64(next.piece_bytes),
                     next.piece_bytes);
}

DEVICE Product make_product(const GemmParams &first, const GroupParams &group,
                            const GroupTile &tile) {
  Product own = {first, &group, group.slots, tile.first, tile.expert};
  const ExpertStrides &strides = group.strides;
  const i64 w = tile.expert * strides.w, w_scales = tile.expert * strides.w_scales;
  move_by(own.slots, tile.first * i64(sizeof(int)));
  move_by(own.w.data, w);
  move_by(own.packed.header, w);
  move_by(own.packed.panels, w);
  move_by(own.w_scales.data, w_scales);
  move_by(own.out.channel_scales, w_scales);
  move_by(own.out.bias, tile.expert * strides.bias);
  move_by(own.x.data, tile.expert * strides.x);
  move_by(own.x_scales.data, tile.expert * strides.x_scales);
  move_by(own.out.y, tile.expert * strides.y + (group.scatters ? 0 : tile.first * own.out.stride));
  own.m = tile.tokens;
  // The compiler drops the code for what these turn off.
  own.input_scales = nullptr;
  own.out.partials = nullptr;
  own.out.global_scale = nullptr;
  own.fusion = {.function = first.fusion.function};
  own.batch = {};
  return own;
}

// Opens the body of a portable main kernel, whose one argument is the GemmParams `params`.
#if GROUPED
#define GEMM_OPERATOR "grouped_gemm"
using EntryParams = GroupedParams;
#define GEMM_ENTRY(registers)                                                                      \
  static DEVICE void multiply_product(const GemmParams &params);                                   \
  KERNEL_ENTRY(GroupedParams, registers) {                                                         \
    await_previous_kernel();                                                                       \
    if (const GroupTile tile = load_tile(params.group, blockIdx.z); tile.tokens > 0) {             \
      multiply_product(make_product(params.gemm, params.group, tile));                             \
      prefetch_next(params.group.next, tile.expert);                                               \
    }                                                                                              \
  }                                                                                                \
  static DEVICE void multiply_product(const GemmParams &params)
#else
#define GEMM_OPERATOR "gemm"
using EntryParams = GemmParams;
#define GEMM_ENTRY(registers) KERNEL_ENTRY(GemmParams, registers)
#endif
