// What a warp does with 16 rows of an item, between and after its MMAs.
//
// Scores and sums are fragments of 8 keys or channels. In each, a lane has two adjacent columns of
// its quad's row, and then the same of the row eight further on: those are its two sides.
#pragma once

#include "attention/append/items.cuh"
#include "attention/carry.cuh"
#include "attention/tree.cuh"

DEVICE int row_of_side(int first_row, int side) {
  return first_row + quad_index() + 8 * side;
}

// Among the columns of the fragments laid side by side, that of element `i` of `fragment`.
DEVICE int column_of(int fragment, int i) {
  return 8 * fragment + 2 * lane_in_quad() + i % 2;
}

// The stretches (carry.cuh) that an item has finished before the step from `key` on. They end at
// fixed keys, so that a row's sums do not depend on its tile.
DEVICE u32 stretches_before(const Item &item, int key) {
  return u32(key) / kStretchKeys - u32(item.keys.begin) / kStretchKeys;
}

template <int kStepTokens>
DEVICE bool opens_stretch(int key) {
  return u32(key) % kStretchKeys < kStepTokens;
}

// The soft cap and ALiBi, on scaled scores whose first key is `key`.
template <int kFragments>
DEVICE void shape_scores(float (&scores)[kFragments][4], const AttentionParams &params,
                         const Item &item, int first_row, int key) {
  if (params.soft_cap != 0)
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      scores[i / 4][i % 4] = apply_soft_cap(scores[i / 4][i % 4], params.soft_cap);
  if (params.alibi_slopes == nullptr)
    return;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = row_of_side(first_row, side);
    const int anchor = alibi_anchor(params, item.request, query_in_item(params, item, row));
    const float slope = slope_of(params, item.request.index, head_in_item(params, item, row));
    const float distance = float(key + column_of(0, 0) - anchor);
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      float &score = scores[i / 2][2 * side + i % 2];
      const int further = i / 2 * 8 + i % 2;
      score = fmaf(-slope, fabsf(distance + float(further)), score);
    }
  }
}

// Of one side's 32 keys from fragment `first` on, hides those whose bit is not set. Bit 0 is the
// lane's first key.
template <int kFragments>
DEVICE void keep_scores(float (&scores)[kFragments][4], int side, int first, u32 bits) {
  constexpr int kScores = kFragments < 4 ? 2 * kFragments : 8;
#pragma unroll
  for (int i = 0; i < kScores; ++i)
    if ((bits >> (i / 2 * 8 + i % 2) & 1) == 0)
      scores[first + i / 2][2 * side + i % 2] = minus_infinity();
}

// All but what a tree hides.
template <int kFragments>
DEVICE void mask_scores(float (&scores)[kFragments][4], const AttentionParams &params,
                        const Item &item, int first_row, int key) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int query = query_in_item(params, item, row_of_side(first_row, side));
    const Span keys = visible_keys(&params, &item.request, query, query);
#pragma unroll
    for (int f = 0; f < kFragments; f += 4)
      keep_scores(scores, side, f, bits_of(keys, key + column_of(f, 0)));
  }
}

// What a tree adds to shape_scores and mask_scores.
template <int kFragments>
DEVICE void apply_tree(float (&scores)[kFragments][4], const AttentionParams &params,
                       const Item &item, int first_row, int key) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = row_of_side(first_row, side), query = query_in_item(params, item, row);
    const TreeRow tree(params, item.request, query);
    const int first = keys_of_query(params, item.request, query).begin;
#pragma unroll
    for (int f = 0; f < kFragments; f += 4) {
      const int own = key + column_of(f, 0);
      keep_scores(scores, side, f, tree.bits_from(own) & ~low_bits(first - own));
    }
    if (params.alibi_slopes == nullptr)
      continue;
    const float slope = slope_of(params, item.request.index, head_in_item(params, item, row));
    TreeShift shift = tree_shift(tree, key + column_of(0, 0));
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      if (f > 0 && f % 4 == 0)
        shift = {shift.of_first - __popc(shift.hidden), ~tree.bits_from(key + column_of(f, 0))};
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scores[f][2 * side + i] =
            fmaf(slope, float(shift.of_key(f % 4 * 8 + i)), scores[f][2 * side + i]);
    }
  }
}

// The running softmax. A score times `unit`, which is positive and never changes, is in base 2.
template <class Operand, int kFp16Lift = 14>
struct RowSoftmax {
  // The base's weight is exactly 2^kLift: high in fp16's range, lest the long tail behind a
  // dominant key sink into the subnormals.
  static constexpr float kLift = Operand::kDtype == CUBINET_FP16 ? kFp16Lift : 0;
  static constexpr float kUnlift = Operand::kDtype == CUBINET_FP16 ? 1.0f / (1 << kFp16Lift) : 1;

  float base[2] = {kLowestScore, kLowestScore}; // the largest score
  float sum[2] = {};                            // of this lane's columns
  float shrink[2] = {}; // for what was gathered before the last call of raise_bases

  // Sets `offset` so that a score's weight is 2^(score * unit + offset). Where that would not be
  // exact enough, it shifts the scores themselves, and returns true.
  template <int kFragments>
  DEVICE bool raise_bases(float (&offset)[2], float (&scores)[kFragments][4], Units unit) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float own[2] = {base[side], kLowestScore};
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        own[i % 2] = fmaxf(own[i % 2], scores[i / 2][2 * side + i % 2]);
      const float found = max_over_lanes(fmaxf(own[0], own[1]), 1, 4);
      shrink[side] = ptx::exp2((base[side] - found) * unit.of[side]);
      sum[side] *= shrink[side];
      base[side] = found;
      offset[side] = fmaf(-found, unit.of[side], kLift);
    }
    if (ptx::ballot(fmaxf(fabsf(offset[0]), fabsf(offset[1])) > 512) == 0)
      return false;
      // Each row decides for itself, so that its bits do not depend on the others.
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const bool is_large = fabsf(offset[side]) > 512;
      offset[side] = is_large ? kLift : offset[side];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        scores[i / 2][2 * side + i % 2] -= is_large ? base[side] : 0;
    }
    return true;
  }

  // Turns scores into weights.
  template <int kFragments>
  DEVICE void weigh(float (&scores)[kFragments][4], Units unit) {
    float offset[2];
    raise_bases(offset, scores, unit);
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      scores[i / 4][i % 4] =
          ptx::exp2(fmaf(scores[i / 4][i % 4], unit.of[i % 4 / 2], offset[i % 4 / 2]));
  }

  template <int kFragments>
  DEVICE void add(const float (&weights)[kFragments][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      sum[i % 4 / 2] += weights[i / 4][i % 4];
  }

  template <int kFragments>
  DEVICE void rescale(float (&values)[kFragments][4]) const {
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      values[i / 4][i % 4] *= shrink[i % 4 / 2];
  }
};

// Two fragments of weights make one left operand of an MMA over 16 keys.
template <class Operand, int kFragments>
DEVICE void pack_weights(u32 (&operands)[kFragments / 2][4],
                         const float (&weights)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i)
    operands[i / 4][i % 4] =
        Operand::pack(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
}

// If kInterleaved, two fragments have the even and the odd of 16 channels, and need no trade.
template <bool kInterleaved>
DEVICE int first_cell_channel() {
  return kInterleaved ? 4 * lane_in_quad() : traded_channel(0);
}

// Hands `use` each of this lane's cells on one side that is less than `channels` beyond its first:
// that distance, and the sums.
template <bool kInterleaved, int kFragments, class Use>
DEVICE void for_each_cell(const float (&values)[kFragments][4], int side, int channels, Use use) {
#pragma unroll
  for (int f = 0; f < kFragments; f += 2) {
    const auto column = [&](int i) {
      const u32 first = __float_as_uint(values[f][2 * side + i]),
                second = __float_as_uint(values[f + 1][2 * side + i]);
      return kInterleaved ? uint2{first, second} : trade(first, second);
    };
    const uint2 a = column(0), b = column(1);
    if (8 * f < channels)
      use(8 * f, float4{__uint_as_float(a.x), __uint_as_float(kInterleaved ? a.y : b.x),
                        __uint_as_float(kInterleaved ? b.x : a.y), __uint_as_float(b.y)});
  }
}

// Writes the rows' channels from `first_channel` on to the output or, for a split, the workspace.
template <class Query, class Cache, bool kInterleaved = false, class Softmax, int kFragments>
DEVICE void store_rows(const AttentionParams &params, const Item &item, int first_row,
                       const Softmax &softmax, Units unit, const float (&values)[kFragments][4],
                       int first_channel) {
  constexpr bool kQuantised = Cache::kBits < 16;
  constexpr float kUnlift = Softmax::kUnlift;
  const float scale =
      kUnlift * (kQuantised ? head_scale(params.v_scales, item.kv_head) * Cache::upcast_unit() : 1);
  const bool fine = expects_channel_scales<Cache>(params) &&
                    (params.v_fine.of_channels || params.v_fine.zero_points);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int row = row_of_side(first_row, side);
    const int channels = row < item.rows ? params.head_dim_v - first_channel : 0;
    const float base = fmaxf(softmax.base[side] * unit.of[side], kLowestScore);
    const float lifted_sum = sum_over_lanes(softmax.sum[side], 1, 4);
    const float sum = item.request.lost_keys != 0 ? not_a_number() : lifted_sum * kUnlift;
    const bool leads = channels > 0 && first_channel == 0 && lane_in_quad() == 0;
    const int own = in_place(first_cell_channel<kInterleaved>(), item.rows),
              channel = first_channel + own;
    const auto in_values = [&](int further, float4 cell) {
      return fine ? scale_channels(params, item.kv_head, channel + further, lifted_sum, cell)
                  : cell;
    };
    if (item.splits > 1) {
      const PartialCell first(params, item.first_partial + row, channel);
      if (leads)
        first.store_stats(base, sum);
      for_each_cell<kInterleaved>(values, side, channels - own, [&](int further, float4 cell) {
        first.store_values(further, times(in_values(further, cell), scale));
      });
      continue;
    }
    const ResultRow result = locate_result(params, item, row);
    const float factor = scale * finish_row(params, result, base, sum, leads);
    char *target = row_address(params.out, result.token, result.head);
    const float last_scale = output_scale(params, result);
    if (kInterleaved || fine || shapes_output(params))
      for_each_cell<kInterleaved>(values, side, channels - own, [&](int further, float4 cell) {
        store_channels(params, target, result.head, last_scale, channel + further,
                       times(in_values(further, cell), factor));
      });
    else
      store_side<Query>(values, side, factor, target + 2 * i64(first_channel), channels);
  }
}
