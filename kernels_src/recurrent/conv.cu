// The causal convolution. A thread has eight channels, and a run of tokens of one request. The
// first blocks have each request's leading tokens, and alone read and write its state. The others
// share out the rest: CONV_RUN adjacent rows of x hold such tokens of one request at most. There is
// no shared memory and no barrier.
//
// A variant defines FORMAT.
#include "common/activation/functions.cuh"
#include "common/kernel.cuh"
#include "recurrent/numbers.cuh"
#include "recurrent/requests.cuh"

using Format = format::FORMAT;

constexpr int kThreads = 64, kTaps = MOST_CONV_WIDTH, kAhead = 8;

using Row = StateTile<1, 1, 1, 8, 8>;
using Channels = float[8];

KERNEL_TRAITS(.op = "causal_conv", .role = "causal_conv", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(ConvParams), .threads = kThreads, .blocks_per_sm = 8,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(ConvProperties, .dtype = Format::kDtype)

// A narrower one is padded with zeros at its start.
class Filter {
public:
  DEVICE Filter(const ConvParams &params, int channel) : params_(params), channel_(channel) {
    const int dtype = params.weight_dtype, padding = kTaps - params.width;
    if (params.has_vectors) {
      Run<8> bias;
      if (params.bias != nullptr)
        bias.fetch(params.bias, dtype, channel);
      Run<2 * kTaps> runs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        runs[i].fetch(params.weights, dtype, i64(channel + 2 * i) * kTaps);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        runs[i].upcast(weights_[i], dtype);
      bias.upcast(bias_, dtype);
    } else {
#pragma unroll
      for (int c = 0; c < 8; ++c)
        bias_[c] = params.bias != nullptr ? load_float(params.bias, dtype, channel + c) : 0;
#pragma unroll
      for (int i = 0; i < 8 * kTaps; ++i)
        weights_[i / 8][i % 8] =
            i % kTaps < padding
                ? 0
                : load_float(params.weights, dtype,
                             i64(channel + i / kTaps) * params.width + i % kTaps - padding);
    }
  }

  // The padding skips its inputs, which may be NaN.
  DEVICE void write(int token, const uint4 (&inputs)[kTaps]) const {
    Channels sums;
#pragma unroll
    for (int c = 0; c < 8; ++c)
      sums[c] = bias_[c];
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      Channels values;
      format::unpack_chunk<Format>(values, tap >= kTaps - params_.width ? inputs[tap] : uint4{});
#pragma unroll
      for (int c = 0; c < 8; ++c)
        sums[c] = fmaf(weights_[c / 2][c % 2 * kTaps + tap], values[c], sums[c]);
    }
    if (params_.has_silu)
      map_values(sums, [](float sum) { return sum * sigmoid(sum); });
    *output(params_, token, channel_) = format::pack_chunk<Format>(sums);
  }

  static DEVICE uint4 *output(const ConvParams &params, int token, int channel) {
    return reinterpret_cast<uint4 *>(params.out + token * params.out_stride) + channel / 8;
  }

private:
  const ConvParams &params_;
  int channel_;
  float weights_[4][2 * kTaps]; // of two channels each
  Channels bias_;
};

// A request's inputs, where those before its first token are in its state.
struct Inputs {
  const ConvParams &params;
  const Request &request;
  const char *state;
  int state_rows; // that lie before the first token
  int channel;

  DEVICE uint4 token(int position) const {
    return reinterpret_cast<const uint4 *>(params.x + (request.first_token + position) *
                                                          params.x_stride)[channel / 8];
  }

  DEVICE Row::Place place(int row) const { return {row, channel, row + 1, params.channels}; }

  DEVICE uint4 at(int position) const {
    if (position >= 0)
      return token(position);
    Row row;
    row.load(state_rows + position >= 0 ? state : nullptr, params.batch.layout,
             place(state_rows + position));
    return format::pack_chunk<Format>(row.values[0][0]);
  }

  // Rows are read before they are overwritten, if the state is the request's own.
  DEVICE void store(char *target, int last_position, int rows) const {
    NOT_UNROLLED
    for (int index = 0; index < rows; ++index) {
      int position = last_position - (rows - 1 - index);
      if (params.batch.parents != nullptr) {
        position = last_position;
        for (int back = index; back < rows - 1; ++back)
          position = request.parent_of(params.batch, position);
      }
      Row row;
      format::unpack_chunk<Format>(row.values[0][0], at(position));
      row.store(target, params.batch.layout, place(index));
    }
  }
};

DEVICE void convolve_run(const Filter &filter, const Inputs &inputs, int position, int end) {
  uint4 window[kTaps - 1 + kAhead] = {};
#pragma unroll
  for (int i = 0; i < kTaps - 1; ++i)
    window[kAhead + i] = inputs.at(position - (kTaps - 1) + i);
  for (; position < end; position += kAhead) {
#pragma unroll
    for (int i = 0; i < kTaps - 1; ++i)
      window[i] = window[kAhead + i];
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      if (position + i < end)
        window[kTaps - 1 + i] = inputs.token(position + i);
#pragma unroll
    for (int i = 0; i < kAhead; ++i)
      if (position + i < end)
        filter.write(inputs.request.first_token + position + i,
                     {window[i], window[i + 1], window[i + 2], window[i + 3]});
  }
}

DEVICE void convolve_tree(const Filter &filter, const Inputs &inputs) {
  for (int last = 0; last < inputs.request.length; ++last) {
    uint4 window[kTaps];
    int position = last;
#pragma unroll
    for (int tap = kTaps - 1; tap >= 0; --tap) {
      window[tap] = inputs.at(position);
      position = inputs.request.parent_of(inputs.params.batch, position);
    }
    filter.write(inputs.request.first_token + last, window);
  }
}

DEVICE void store_states(const Inputs &inputs, char *target) {
  const ConvParams &params = inputs.params;
  const BatchParams &batch = params.batch;
  const Request &request = inputs.request;
  const int saves = request.first_save > 0 ? batch.save_count : 0;
  NOT_UNROLLED
  for (int number = 0; number <= saves; ++number) {
    const bool is_end = number == saves;
    const i64 tokens =
        is_end ? request.length : request.first_save + i64(number) * batch.save_interval.value;
    if (char *state = is_end ? target : request.save(batch, number);
        state != nullptr && tokens <= request.length)
      inputs.store(state, int(tokens) - 1,
                   batch.accepted != nullptr ? params.width - 2 + int(tokens) : params.state_len);
  }
}

KERNEL_ENTRY(ConvParams, 128) {
  await_previous_kernel();
  const BatchParams &batch = params.batch;
  const bool leads = int(blockIdx.x) < batch.batch;
  const int first_token = (int(blockIdx.x) - batch.batch + 1) * CONV_RUN;
  const auto start_of = [&](int index) { return first_token_of(batch, index); };
  const Request request(batch,
                        leads ? int(blockIdx.x) : find_last(batch.batch, first_token, start_of));
  const int channel = 8 * int(blockIdx.y * kThreads + threadIdx.x);
  const int offset = first_token - request.first_token;
  const int position = leads ? 0 : max(offset, batch.lead);
  const int end = min(request.length, leads ? batch.lead : offset + CONV_RUN);
  if (channel >= params.channels || position >= end)
    return;

  const Slots slots(batch, request.index, own_slot(batch, request.index));
  const Filter filter(params, channel);
  const int most_drafts = params.state_len - params.width + 1;
  const int accepted = batch.accepted != nullptr ? request.last_accepted(batch) : most_drafts;
  const bool fits = batch.accepted == nullptr ||
                    (accepted >= 0 && max(accepted, request.length - 1) <= most_drafts);
  if (slots.is_skipped || !fits) {
    const u32 bits = slots.is_skipped ? 0 : ~0U;
    for (int t = position; t < end; ++t)
      *Filter::output(params, request.first_token + t, channel) = {bits, bits, bits, bits};
    return;
  }
  const Inputs inputs = {params, request, slots.source, accepted + params.width - 1, channel};
  if (batch.parents != nullptr)
    convolve_tree(filter, inputs);
  else
    convolve_run(filter, inputs, position, end);
  if (leads)
    store_states(inputs, slots.target);
}
