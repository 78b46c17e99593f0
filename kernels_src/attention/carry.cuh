// Keeps long sums accurate.
//
// Tensor cores cut each addend off at the accumulator's last bits, and always towards zero. So a
// sum falls short in proportion to its terms: on an H100, by about 7e-9 of itself for each key. No
// accumulator therefore takes more than kStretchKeys. Between stretches its sums are added, with
// rounding to nearest, to a carry in the thread's local memory, and start again from zero.
#pragma once

#include "common/softmax.cuh"
#include "ptx/memory.cuh"

constexpr int kStretchKeys = 16384;

// A lane's fragments belong to two rows of queries, its sides. kAlternates says whether those take
// elements 0 and 2 and elements 1 and 3, or else the first two and the last two.
template <int kFragments, bool kAlternates>
class Carry {
public:
  // The sums are of weights 2^((score - base) * unit), with a base for each side that never falls.
  DEVICE void set_aside(float (&sums)[kFragments][4], const float (&base)[2], Units unit,
                        bool is_first) {
    float4 *cells = cells_ + ptx::unknown_zero();
    if (is_first) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        cells[f] = {sums[f][0], sums[f][1], sums[f][2], sums[f][3]};
    } else {
      const float4 factors = shrink(cells, base, unit);
#pragma unroll
      for (int f = 0; f < kFragments; ++f)
        cells[f] = total(cells[f], factors, sums[f]);
    }
    cells[kFragments] = {base[0], base[1], 0, 0};
#pragma unroll
    for (int i = 0; i < 4 * kFragments; ++i)
      sums[i / 4][i % 4] = 0;
  }

  // Only after set_aside.
  DEVICE void add_to(float (&sums)[kFragments][4], const float (&base)[2], Units unit) const {
    const float4 *cells = cells_ + ptx::unknown_zero();
    const float4 factors = shrink(cells, base, unit);
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      const float4 all = total(cells[f], factors, sums[f]);
      sums[f][0] = all.x;
      sums[f][1] = all.y;
      sums[f][2] = all.z;
      sums[f][3] = all.w;
    }
  }

private:
  static DEVICE float4 shrink(const float4 *cells, const float (&base)[2], Units unit) {
    const float first = ptx::exp2((cells[kFragments].x - base[0]) * unit.of[0]);
    const float second = ptx::exp2((cells[kFragments].y - base[1]) * unit.of[1]);
    return {first, kAlternates ? second : first, kAlternates ? first : second, second};
  }

  static DEVICE float4 total(float4 cell, float4 factors, const float (&sums)[4]) {
    return {fmaf(cell.x, factors.x, sums[0]), fmaf(cell.y, factors.y, sums[1]),
            fmaf(cell.z, factors.z, sums[2]), fmaf(cell.w, factors.w, sums[3])};
  }

  float4 cells_[kFragments + 1]; // the last has the bases
};

// That, and the same for the rows' sums of weights.
template <int kFragments, bool kAlternates>
class RowCarry {
public:
  template <class Softmax>
  DEVICE void set_aside(Softmax &softmax, float (&values)[kFragments][4], Units unit,
                        bool is_first) {
    float sums[1][4] = {{softmax.sum[0], softmax.sum[1]}};
    weights_.set_aside(sums, softmax.base, unit, is_first);
    values_.set_aside(values, softmax.base, unit, is_first);
    softmax.sum[0] = softmax.sum[1] = 0;
  }

  template <class Softmax>
  DEVICE void add_to(Softmax &softmax, float (&values)[kFragments][4], Units unit) const {
    float sums[1][4] = {{softmax.sum[0], softmax.sum[1]}};
    weights_.add_to(sums, softmax.base, unit);
    values_.add_to(values, softmax.base, unit);
    softmax.sum[0] = sums[0][0];
    softmax.sum[1] = sums[0][1];
  }

private:
  Carry<1, true> weights_;
  Carry<kFragments, kAlternates> values_;
};
