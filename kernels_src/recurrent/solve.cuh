// The triangular system of a chunk, which needs no state. With X = V - diag(key_factors) K S^T,
//
//   out = diag(query_factors) Q S^T + to_output X,   S = S decay + (to_update X)^T K.
//
// Where a head has one decay, K and Q are the inputs themselves: all factors stay out of them, so a
// key that repeats is never rounded in different ways, which would build up in the state.
#pragma once

#include "recurrent/gates.cuh"

// Two values as the sum of two pairs, which keeps twice the digits.
struct SplitPair {
  u32 rounded, rest;
};

template <class Format>
DEVICE SplitPair split_pair(float first, float second) {
  const u32 rounded = Format::pack(first, second);
  return {rounded, Format::pack(first - Format::first(rounded), second - Format::second(rounded))};
}

// K K^T or Q K^T in shared memory, swizzled for the stores of an MMA's fragments.
template <int kTokens>
struct alignas(16) Products {
  float cells[kTokens * kTokens];

  static DEVICE int place(int row, int column) {
    return row * kTokens + (column ^ 4 * row % kTokens);
  }
  DEVICE float &at(int row, int column) { return cells[place(row, column)]; }
  DEVICE float at(int row, int column) const { return cells[place(row, column)]; }

  // Item `column` of a row that is read in order, four at a time.
  DEVICE float next(float4 &latest, int row, int column) const {
    if (column % 4 == 0)
      latest = *reinterpret_cast<const float4 *>(&cells[place(row, column)]);
    return column % 4 == 0   ? latest.x
           : column % 4 == 1 ? latest.y
           : column % 4 == 2 ? latest.z
                             : latest.w;
  }
};

// A token's strength, the factors of its key and of its query, and the logarithm of its decay.
DEVICE float4 factors_of_token(const LinearParams &params, Gates::OfToken gates, float key_squares,
                               float query_squares) {
  return {gates.strength, norm_factor(params, key_squares),
          params.scale * norm_factor(params, query_squares), gates.log_decay};
}

// A thread's column of both matrices, by forward substitution in fp32. A head's one decay can be
// left out of the system and put back afterwards: it is a similarity transform. Sums of its
// logarithms start at the column's token, so none cancels.
template <int kTokens>
struct Column {
  float to_output[kTokens], to_update[kTokens];
  float from_start; // the decay, through the column's token

  template <bool kIsDeltaRule>
  DEVICE void solve(const Products<kTokens> &keys, const Products<kTokens> &queries,
                    const float4 (&tokens)[kTokens], int column, float skip) {
    const float alone = tokens[column].x * tokens[column].y;
    float log_to_here = 0, log_since = 0;
#pragma unroll
    for (int row = 0; row < kTokens; ++row) {
      const auto [strength, of_key, of_query, log_decay] = tokens[row];
      float known = 0, output = 0;
      float4 of_keys = {}, of_queries = {};
#pragma unroll
      for (int earlier = 0; earlier < row && kIsDeltaRule; ++earlier) {
        known = fmaf(keys.next(of_keys, row, earlier), to_update[earlier], known);
        output = fmaf(queries.next(of_queries, row, earlier), to_update[earlier], output);
      }
      to_update[row] = row == column  ? alone
                       : kIsDeltaRule ? -strength * of_key * (of_key * known)
                                      : 0;
      if (kIsDeltaRule)
        output = fmaf(queries.next(of_queries, row, row), to_update[row], output);
      else if (row >= column)
        output = queries.at(row, column) * alone;
      if (row <= column)
        log_to_here += log_decay;
      else
        log_since += log_decay;
      to_output[row] = fmaf(output * of_query, ptx::exp2(log_since), row == column ? skip : 0);
    }
    const float to_end = ptx::exp2(log_since);
    map_values(to_update, [&](float value) { return value * to_end; });
    from_start = ptx::exp2(log_to_here);
  }
};

// Eight rows of a column, from `first` on.
template <class Format, int kTokens>
DEVICE void store_split(uint4 &rounded, uint4 &rest, const float (&values)[kTokens], int first) {
  SplitPair pairs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    pairs[i] = split_pair<Format>(values[first + 2 * i], values[first + 2 * i + 1]);
  rounded = {pairs[0].rounded, pairs[1].rounded, pairs[2].rounded, pairs[3].rounded};
  rest = {pairs[0].rest, pairs[1].rest, pairs[2].rest, pairs[3].rest};
}
