// Linear attention, token by token and all in fp32: decode, drafts and very short prompts. It also
// writes the zeros of skipped requests, however long.
//
// A warp holds STEP_ROWS rows of one head's state in registers, and a lane four adjacent key
// channels of every 128. Adjacent blocks have adjacent rows, which DRAM serves best. There is no
// shared memory and no barrier.
//
// A variant defines FORMAT and HEAD_DIM.
#include "common/kernel.cuh"
#include "recurrent/gates.cuh"
#include "recurrent/requests.cuh"

using Format = format::FORMAT;

constexpr int kWarps = 4, kRun = 4, kRunStep = kRun * kWarpLanes, kRuns = HEAD_DIM / kRunStep;
constexpr int kRegisters = kRuns == 1 ? 80 : 168;
static_assert(STEP_ROWS == 8, "sum_rows leaves a row to each quad");

using State = StateTile<STEP_ROWS, 1, kRuns, kRunStep, kRun>;
using Vector = float[kRuns][kRun];

KERNEL_TRAITS(.op = "linear_attention", .role = "step", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(LinearParams), .threads = kWarps * kWarpLanes,
              .blocks_per_sm = 512 / kRegisters, .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(StepProperties, .dtype = Format::kDtype,
                  .head_dim = {HEAD_DIM - kRunStep + 8, HEAD_DIM, 8})

DEVICE int channel_of(int run) {
  return run * kRunStep + kRun * lane_index();
}

// What a lane needs of a token, as bits.
struct Token {
  Words<kRun / 2> query[kRuns] = {}, key[kRuns] = {};
  u32 value = 0;
  Gates::Logits logits;
  Gates::ChannelLogits<kRun> of_channels[kRuns];

  DEVICE Token(const LinearParams &params, const Gates &gates, int token, int head, int row)
      : logits(gates.fetch(token, true)) {
    const int key_head = int(divide(head, params.heads_per_key));
    const auto run_of = [&](const RowParams &rows, int c) {
      return reinterpret_cast<const Words<kRun / 2> *>(
          row_address(rows, token, key_head))[channel_of(c) / kRun];
    };
    ptx::load_ahead(value, reinterpret_cast<const u16 *>(row_address(params.v, token, head)) + row,
                    true);
#pragma unroll
    for (int c = 0; c < kRuns; ++c) {
      const bool is_inside = channel_of(c) < params.head_dim;
      if (is_inside)
        query[c] = run_of(params.q, c), key[c] = run_of(params.k, c);
      of_channels[c] =
          gates.fetch_channels<kRun>(token, channel_of(c), is_inside && params.has_channel_decay);
    }
  }
};

// This lane's share.
DEVICE float dot(const Vector &a, const Vector &b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kRuns * kRun; ++i)
    sum = fmaf(a[i / kRun][i % kRun], b[i / kRun][i % kRun], sum);
  return sum;
}

// Quad r gets row r of state * vector.
DEVICE float sum_rows(const State &state, const Vector &vector) {
  float sums[STEP_ROWS];
#pragma unroll
  for (int row = 0; row < STEP_ROWS; ++row)
    sums[row] = dot(state.values[row], vector);
  return sum_over_lanes(sum_over_quads(sums), 1, 4);
}

DEVICE void decay(State &state, const LinearParams &params, const Gates &gates, const Token &token,
                  float log_decay) {
#pragma unroll
  for (int c = 0; c < kRuns; ++c) {
    float logs[kRun] = {log_decay, log_decay, log_decay, log_decay};
    if (params.has_channel_decay)
      gates.of_channels(logs, token.of_channels[c], channel_of(c) < params.head_dim);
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
DEVICE float take_token(State &state, const LinearParams &params, const Gates &gates,
                        const Token &token) {
  Vector query, key;
#pragma unroll
  for (int c = 0; c < kRuns; ++c) {
    unpack_run<Format>(query[c], token.query[c]);
    unpack_run<Format>(key[c], token.key[c]);
  }
  const float value = Format::first(token.value);
  const Gates::OfToken own = gates.of_token(token.logits, true);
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
  return fmaf(params.scale * query_factor, sum_rows(state, query), gates.skip() * value);
}

struct Task {
  Request request;
  Slots slots;
  int head, first_row;
};

DEVICE void take_tokens(const LinearParams &params, const Gates &gates, const Task &task,
                        int length) {
  const BatchParams &batch = params.batch;
  const auto &[request, slots, head, first_row] = task;
  const i64 of_head = head * params.state_head_stride;
  State state;
  state.fill(0);
  for (int t = 0; t < length; ++t) {
    const int top = in_place(first_row, t), row = first_row + quad_index();
    const State::Place place = {top, kRun * lane_index(), top + STEP_ROWS, params.head_dim};
    const int parent = request.parent_of(batch, t), token = request.first_token + t;
    const Token inputs(params, gates, token, head, row);
    if (t == 0 || parent != t - 1) {
      const char *source = parent < 0 ? slots.source : request.save(batch, parent);
      state.load(source != nullptr ? source + of_head : nullptr, batch.layout, place,
                 parent < 0 ? 0 : not_a_number());
    }
    const float output = take_token(state, params, gates, inputs);
    if (lane_in_quad() == 0)
      reinterpret_cast<u16 *>(row_address(params.out, token, head))[row] =
          u16(Format::pack(output, 0));
    const int first = batch.save_count == 0 ? 1 : 0; // 0 is a save, and 1 the request's own slot
    NOT_UNROLLED
    for (int is_last = first; is_last <= int(t == length - 1); ++is_last)
      if (char *target = is_last ? slots.target : request.save_after(batch, t + 1))
        state.store(target + of_head, batch.layout, place);
  }
}

// A short call is bound by its instructions, so a plain decode has a copy without the options.
DEVICE LinearParams knowing_plain(const LinearParams &params) {
  LinearParams known = params;
  known.batch.parents = nullptr;
  known.batch.save_count = 0;
  known.batch.layout.has_vectors = 1;
  return known;
}

KERNEL_ENTRY(LinearParams, kRegisters) {
  const BatchParams &batch = params.batch;
  const u32 whole_head = divide(blockIdx.x, params.step_slices),
            index = divide(whole_head, params.all_heads);
  const int head = int(whole_head - index * params.heads);
  const int slice = int(blockIdx.x - whole_head * params.step_slices.value);
  const int first_row = (slice * kWarps + find_warp_index()) * STEP_ROWS;
  await_previous_kernel();
  if (first_row >= params.head_dim_v)
    return;
  const Gates gates(params, head);
  const Request request(batch, int(index));
  const Task task = {request, linear_slots(batch, request), head, first_row};
  if (task.slots.is_skipped) {
    for (int t = lane_index(); t < request.length; t += kWarpLanes)
      reinterpret_cast<uint4 *>(
          row_address(params.out, request.first_token + t, head))[first_row / 8] = {};
  } else if (request.length == 1 && batch.save_count == 0 && batch.layout.has_vectors) {
    take_tokens(knowing_plain(params), gates, task, 1);
  } else if (request.length <= batch.lead) {
    take_tokens(params, gates, task, request.length);
  }
}
