// Linear attention, token by token and all in fp32: decode, drafts and very short prompts. It also
// writes the zeros of skipped requests, however long.
//
// A warp holds STEP_ROWS rows of one head's state in registers, and a lane four adjacent key
// channels of every 128. There is no shared memory and no barrier.
//
// A variant defines FORMAT and HEAD_DIM.
#include "common/kernel.cuh"
#include "recurrent/gates.cuh"
#include "recurrent/requests.cuh"

using Format = format::FORMAT;

constexpr int kWarps = 4, kRun = 4, kRunStep = kRun * kWarpLanes, kRuns = HEAD_DIM / kRunStep;
constexpr int kRegisters = kRuns == 1 ? 96 : 168;
static_assert(STEP_ROWS == 8, "sum_rows leaves a row to each quad");

using State = StateTile<STEP_ROWS, 1, kRuns, kRunStep, kRun>;
using Vector = float[kRuns][kRun];

KERNEL_TRAITS(.op = "linear_attention", .role = "step", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(LinearParams), .threads = kWarps * kWarpLanes,
              .blocks_per_sm = 512 / kRegisters, .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(StepProperties, .dtype = Format::kDtype,
                  .head_dim = {HEAD_DIM - kRunStep + 8, HEAD_DIM, 8})

DEVICE void load_vector(Vector &vector, const char *row, int head_dim) {
#pragma unroll
  for (int c = 0; c < kRuns; ++c) {
    Words<kRun / 2> pairs = {};
    if (c * kRunStep + kRun * lane_index() < head_dim)
      pairs = reinterpret_cast<const Words<kRun / 2> *>(row)[c * kWarpLanes + lane_index()];
    unpack_run<Format>(vector[c], pairs);
  }
}

// This lane's share.
DEVICE float dot(const Vector &a, const Vector &b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kRuns * kRun; ++i)
    sum = fmaf(a[i / kRun][i % kRun], b[i / kRun][i % kRun], sum);
  return sum;
}

// Quad r gets row r of state * vector. In each round, lanes trade half of the rows that they have.
DEVICE float sum_rows(const State &state, const Vector &vector) {
  float sums[STEP_ROWS];
#pragma unroll
  for (int row = 0; row < STEP_ROWS; ++row)
    sums[row] = dot(state.values[row], vector);
#pragma unroll
  for (int half = STEP_ROWS / 2; half > 0; half /= 2) {
    const bool is_upper = (quad_index() & half) != 0;
#pragma unroll
    for (int row = 0; row < STEP_ROWS / 2; ++row)
      if (row < half)
        sums[row] = (is_upper ? sums[row + half] : sums[row]) +
                    from_partner(is_upper ? sums[row] : sums[row + half], 4 * half);
  }
  return sum_over_lanes(sums[0], 1, 4);
}

DEVICE void decay(State &state, const LinearParams &params, const Gates &gates, int token,
                  float log_decay) {
#pragma unroll
  for (int c = 0; c < kRuns; ++c) {
    const int channel = c * kRunStep + kRun * lane_index();
    float logs[kRun] = {log_decay, log_decay, log_decay, log_decay};
    if (params.has_channel_decay)
      gates.of_channels(logs, token, channel, channel < params.head_dim);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const float factor = ptx::exp2(logs[i]);
#pragma unroll
      for (auto &row : state.values)
        row[c][i] *= factor;
    }
  }
}

// Returns the output of the quad's row.
DEVICE float take_token(State &state, const LinearParams &params, const Gates &gates, int token,
                        int head, int row) {
  const int key_head = int(divide(head, params.heads_per_key));
  Vector query, key;
  load_vector(query, row_address(params.q, token, key_head), params.head_dim);
  load_vector(key, row_address(params.k, token, key_head), params.head_dim);
  const float value =
      Format::first(reinterpret_cast<const u16 *>(row_address(params.v, token, head))[row]);
  const float skip = number_or_zero(params.gates.d, head);
  const Gates::OfToken own = gates.of_token(token);
  const float key_factor = norm_factor(params, sum_over_lanes(dot(key, key), 1, kWarpLanes));
  const float query_factor = norm_factor(params, sum_over_lanes(dot(query, query), 1, kWarpLanes));
  decay(state, params, gates, token, own.log_decay);
  const float known = params.is_delta_rule ? key_factor * sum_rows(state, key) : 0;
  const float update = own.strength * key_factor * (value - known);
#pragma unroll
  for (int r = 0; r < STEP_ROWS; ++r) {
    const float of_row = from_lane(update, 4 * r);
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      float &cell = state.values[r][i / kRun][i % kRun];
      cell = fmaf(of_row, key[i / kRun][i % kRun], cell);
    }
  }
  return fmaf(params.scale * query_factor, sum_rows(state, query), skip * value);
}

KERNEL_ENTRY(LinearParams, kRegisters) {
  await_previous_kernel();
  const BatchParams &batch = params.batch;
  const int head = int(blockIdx.y);
  const int first_row = (int(blockIdx.z) * kWarps + find_warp_index()) * STEP_ROWS;
  if (first_row >= params.head_dim_v)
    return;
  const Request request(batch, int(blockIdx.x));
  const Slots slots = linear_slots(batch, request);
  const Gates gates(params, head);
  if (slots.is_skipped) {
    for (int t = lane_index(); t < request.length; t += kWarpLanes)
      reinterpret_cast<uint4 *>(
          row_address(params.out, request.first_token + t, head))[first_row / 8] = {};
    return;
  }
  if (request.length > batch.lead)
    return;

  const i64 of_head = head * params.state_head_stride;
  State state;
  state.fill(0);
  for (int t = 0; t < request.length; ++t) {
    const int top = in_place(first_row, t);
    const State::Place place = {top, kRun * lane_index(), top + STEP_ROWS, params.head_dim};
    const int parent = request.parent_of(batch, t), token = request.first_token + t;
    if (t == 0 || parent != t - 1) {
      const char *source = parent < 0 ? slots.source : request.save(batch, parent);
      state.load(source != nullptr ? source + of_head : nullptr, batch.layout, place);
      if (parent >= 0 && source == nullptr)
        state.fill(not_a_number());
    }
    const int row = first_row + quad_index();
    const float output = take_token(state, params, gates, token, head, row);
    if (lane_in_quad() == 0)
      reinterpret_cast<u16 *>(row_address(params.out, token, head))[row] =
          u16(Format::pack(output, 0));
    NOT_UNROLLED
    for (int is_last = 0; is_last <= int(t == request.length - 1); ++is_last)
      if (char *target = is_last ? slots.target : request.save_after(batch, t + 1))
        state.store(target + of_head, batch.layout, place);
  }
}
