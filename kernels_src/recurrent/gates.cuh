// From a token's gate logits to its decay and to the strength of its update.
#pragma once

#include "common/activation/softplus.cuh"
#include "recurrent/numbers.cuh"

// Of a vector whose squares add up to this.
DEVICE float norm_factor(const LinearParams &params, float squares) {
  return params.normalises ? ptx::reciprocal_root(squares + 1e-6f) : 1;
}

DEVICE float number_or_zero(const Numbers &numbers, int index) {
  return numbers.data != nullptr ? load_float(numbers.data, numbers.dtype, index) : 0;
}

// One head's. Decays are base-2 logarithms.
class Gates {
public:
  struct OfToken {
    float log_decay; // 0 where each channel has its own
    float strength;  // beta, or Mamba-2's delta
  };

  DEVICE Gates(const LinearParams &params, int head)
      : params_(params), gates_(params.gates), head_(head),
        bias_(params.has_channel_decay ? 0 : number_or_zero(gates_.dt_bias, head)) {
    const float given = number_or_zero(gates_.a_log, head);
    rate_ = gates_.has_rates ? -given : ptx::exp2(kLog2E * given);
  }

  DEVICE OfToken of_token(int token) const {
    const float a = params_.has_channel_decay ? 0 : read(gates_.a, gates_.a_dtype, token) + bias_;
    if (!params_.is_delta_rule) {
      const float delta = at_most(-at_most(-softplus(a), -gates_.delta_min), gates_.delta_max);
      return {-kLog2E * rate_ * delta, delta};
    }
    const float b = read(gates_.b, gates_.b_dtype, token);
    return {params_.has_channel_decay ? 0 : log_decay(a),
            gates_.beta_scale * (gates_.has_betas ? b : sigmoid(b))};
  }

  // Those of adjacent channels; 0 unless they are `present`.
  template <int kRun>
  DEVICE void of_channels(float (&log_decays)[kRun], int token, int channel, bool present) const {
    Run<kRun> logits, biases;
    if (present)
      logits.fetch(row_address(gates_.a, token, head_), gates_.a_dtype, channel);
    if (present && gates_.dt_bias.data != nullptr)
      biases.fetch(gates_.dt_bias.data, gates_.dt_bias.dtype, head_ * params_.head_dim + channel);
    float bias[kRun];
    logits.upcast(log_decays, gates_.a_dtype);
    biases.upcast(bias, gates_.dt_bias.dtype);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      log_decays[i] = present ? log_decay(log_decays[i] + bias[i]) : 0;
  }

private:
  DEVICE float read(const RowParams &rows, int dtype, int token) const {
    return load_float(row_address(rows, token, head_), dtype, 0);
  }

  DEVICE float log_decay(float a) const {
    return kLog2E * (gates_.a_log.data == nullptr ? a
                     : gates_.floor != 0          ? gates_.floor * sigmoid(rate_ * a)
                                                  : -rate_ * softplus(a));
  }

  const LinearParams &params_;
  const GateParams &gates_;
  int head_;
  float bias_;
  float rate_;
};
