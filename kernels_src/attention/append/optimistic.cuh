// A softmax that need not search a step's scores for their maximum, which is a third of its work.
//
// A step first tries the bases that its rows have, and the sums of its weights show whether those
// will do. A lane's sum must leave room in fp16. It must also be at most what the lane has gathered
// so far, or the weight of the base. A key that dominates its row thus always becomes the base,
// whose weight has no rounding error. If any lane fails, the warp does the step again in the usual
// way, and keeps to that until a step would have passed.
#pragma once

#include "attention/append/rows.cuh"
#include "ptx/sm90/wgmma.cuh"

template <class Operand>
class OptimisticSoftmax : public RowSoftmax<Operand, 10> {
public:
  // Whether the next step may skip prepare().
  DEVICE bool is_calm() const { return is_calm_; }

  template <int kFragments>
  DEVICE void prepare(float (&scores)[kFragments][4], Units unit) {
    has_shifted_ = this->raise_bases(offset_, scores, unit);
  }

  // Whether the last prepare() has raised a base of the warp's rows.
  DEVICE bool has_moved() const {
    return ptx::ballot(this->shrink[0] != 1 || this->shrink[1] != 1) != 0;
  }

  // Returns whether the weights stand, as they always do after prepare().
  template <int kFragments>
  DEVICE bool make_weights(u32 (&weights)[kFragments / 2][4], const float (&scores)[kFragments][4],
                           Units unit, bool is_prepared) {
    float added[2];
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      const int side = i % 2;
      const float first = ptx::exp2(fmaf(scores[i / 2][2 * side], unit.of[side], offset_[side]));
      const float next = ptx::exp2(fmaf(scores[i / 2][2 * side + 1], unit.of[side], offset_[side]));
      weights[i / 4][i % 4] = Operand::pack(first, next);
      added[side] = i < 2 ? first + next : added[side] + (first + next);
    }
    ptx::pin(weights); // so that they are packed between the exponentials
    is_calm_ = ptx::ballot(has_shifted_ || !fits(added[0], 0) || !fits(added[1], 1)) == 0;
    if (!is_prepared && !is_calm_)
      return false;
    this->sum[0] += added[0];
    this->sum[1] += added[1];
    return true;
  }

private:
  static constexpr float kBaseWeight = 1 / OptimisticSoftmax::kUnlift;
  static constexpr float kMostAdded = 63 * kBaseWeight;
  static_assert(kMostAdded <= 65504, "the largest number of fp16");

  DEVICE bool fits(float added, int side) const {
    return added <= fminf(fmaxf(this->sum[side], kBaseWeight), kMostAdded);
  }

  float offset_[2];
  bool has_shifted_ = false;
  bool is_calm_ = false;
};
