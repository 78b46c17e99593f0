// From a token's gate logits to its decay and to the strength of its update.
#pragma once

#include "common/activation/softplus.cuh"
#include "recurrent/numbers.cuh"

// Of a vector whose squares add up to this.
DEVICE float norm_factor(const LinearParams &params, float squares) {
  return params.normalises ? ptx::reciprocal_root(squares + 1e-6f) : 1;
}

// One head's. Decays are base-2 logarithms. Logits are fetched first and used later, so that their
// loads overlap with others.
class Gates {
public:
  struct Logits {
    Number a, b;
  };

  struct OfToken {
    float log_decay; // 0 where each channel has its own
    float strength;  // beta, or Mamba-2's delta
  };

  template <int kRun>
  struct ChannelLogits {
    Run<kRun> a, biases;
  };

  DEVICE Gates(const LinearParams &params, int head)
      : params_(params), gates_(params.gates), head_(head) {
    a_log_.fetch(gates_.a_log.data, gates_.a_log.dtype, head);
    bias_.fetch(params.has_channel_decay ? nullptr : gates_.dt_bias.data, gates_.dt_bias.dtype,
                head);
    skip_.fetch(gates_.d.data, gates_.d.dtype, head);
  }

  // Mamba-2's d.
  DEVICE float skip() const { return skip_.upcast(gates_.d.dtype); }

  DEVICE Logits fetch(int token, bool present) const {
    Logits logits;
    const bool has_a = present && !params_.has_channel_decay,
               has_b = present && params_.is_delta_rule;
    logits.a.fetch(has_a ? row_address(gates_.a, token, head_) : nullptr, gates_.a_dtype, 0);
    logits.b.fetch(has_b ? row_address(gates_.b, token, head_) : nullptr, gates_.b_dtype, 0);
    return logits;
  }

  // Zeros unless it is `present`.
  DEVICE OfToken of_token(const Logits &logits, bool present) const {
    const float a = logits.a.upcast(gates_.a_dtype) + bias_.upcast(gates_.dt_bias.dtype);
    if (!present)
      return {0, 0};
    if (!params_.is_delta_rule) {
      const float delta = at_most(-at_most(-softplus(a), -gates_.delta_min), gates_.delta_max);
      return {-kLog2E * rate() * delta, delta};
    }
    const float b = logits.b.upcast(gates_.b_dtype);
    float log_decay[] = {a};
    to_log_decays(log_decay);
    return {params_.has_channel_decay ? 0 : log_decay[0],
            gates_.beta_scale * (gates_.has_betas ? b : sigmoid(b))};
  }

  DEVICE const char *address_of(int token, int channel) const {
    return row_address(gates_.a, token, head_) +
           i64(channel) * (gates_.a_dtype == CUBINET_FP32 ? 4 : 2);
  }

  // Of adjacent channels.
  template <int kRun>
  DEVICE ChannelLogits<kRun> fetch_channels(int token, int channel, bool present) const {
    ChannelLogits<kRun> logits;
    if (present)
      logits.a.fetch(row_address(gates_.a, token, head_), gates_.a_dtype, channel);
    if (present && gates_.dt_bias.data != nullptr)
      logits.biases.fetch(gates_.dt_bias.data, gates_.dt_bias.dtype,
                          head_ * params_.head_dim + channel);
    return logits;
  }

  template <int kRun>
  DEVICE void of_channels(float (&log_decays)[kRun], const ChannelLogits<kRun> &logits,
                          bool present) const {
    float biases[kRun];
    logits.a.upcast(log_decays, gates_.a_dtype);
    logits.biases.upcast(biases, gates_.dt_bias.dtype);
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      log_decays[i] += biases[i];
    to_log_decays(log_decays);
    map_values(log_decays, [&](float value) { return present ? value : 0; });
  }

private:
  DEVICE float rate() const {
    const float given = a_log_.upcast(gates_.a_log.dtype);
    return gates_.has_rates ? -given : ptx::exp2(kLog2E * given);
  }

  template <int kCount>
  DEVICE void to_log_decays(float (&values)[kCount]) const {
    const float own = rate();
    if (gates_.a_log.data == nullptr)
      map_values(values, [](float a) { return kLog2E * a; });
    else if (gates_.floor != 0)
      map_values(values, [&](float a) { return kLog2E * gates_.floor * sigmoid(own * a); });
    else
      map_values(values, [&](float a) { return -kLog2E * own * softplus(a); });
  }

  const LinearParams &params_;
  const GateParams &gates_;
  int head_;
  Number a_log_, bias_, skip_;
};
