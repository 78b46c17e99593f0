// The scales of single tokens, in the kernels that keep rows of scores as fragments.
#pragma once

#include "attention/append/rows.cuh"

// A token's V scale multiplies its weight before that is rounded to fp16. To keep the product in
// range, the softmax takes the scale's power of two as part of the score. Zero is safe.
struct LiftedScale {
  float lift;        // added to the score
  float inverse;     // from the weight that this gives to the true one
  float significand; // and to the one that multiplies the codes; under 1 in size

  DEVICE explicit LiftedScale(float scale) {
    constexpr u32 kLeastExponent = 67, kMostExponent = 252;
    const u32 exponent =
        min(max(__float_as_uint(scale) >> 23 & 0xff, kLeastExponent), kMostExponent) + 1;
    lift = __uint_as_float(__float_as_uint(format::kRounder) + exponent) - (format::kRounder + 127);
    inverse = __uint_as_float((254 - exponent) << 23);
    significand = scale * inverse;
  }
};

// 1 if the cache has none, and 0 where the token is not to be touched.
DEVICE float load_token_scale(const AttentionParams &params, const FineScaleParams &scales,
                              TokenPlace place, int kv_head) {
  if (scales.of_tokens == nullptr)
    return 1;
  const auto *own =
      reinterpret_cast<const float *>(scales.of_tokens + place.offset(scales, kv_head));
  return place.page < params.page_count ? ptx::load_constant(own) : 0;
}

// Follows one lane's token from step to step. Its page id is read two steps early, and its scale
// one.
template <int kStepTokens>
class ScaleStream {
public:
  DEVICE ScaleStream(const AttentionParams &params, const CacheParams &cache,
                     const FineScaleParams &scales, const Item &item, int row)
      : params_(params), cache_(cache), scales_(scales), item_(item),
        token_(item.keys.begin + row) {
    look_up();
  }

  // That of the step before the one that it now starts to load. The first call only starts.
  DEVICE float next() {
    const float loaded = scale_;
    scale_ = load_token_scale(params_, scales_, place_, item_.kv_head);
    token_ += kStepTokens;
    look_up();
    return loaded;
  }

private:
  DEVICE void look_up() {
    const bool is_wanted = token_ < item_.keys.end && token_ >= item_.request.keys.begin;
    place_ = look_up_token(params_, cache_.page_table, item_.request.first_entry, token_,
                           is_wanted && scales_.of_tokens != nullptr);
  }

  const AttentionParams &params_;
  const CacheParams &cache_;
  const FineScaleParams &scales_;
  const Item &item_;
  int token_;
  TokenPlace place_;
  float scale_ = 0;
};
