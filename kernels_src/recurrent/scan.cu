// Carries a state through a request's chunks, and writes the outputs. solve.cuh has the formulas.
//
// The rows of a state are independent. A warp keeps 16 of them as MMA accumulators in fp32, and a
// block has WARPS such of one head. Shared memory is a ring of stages, each with a chunk's record
// and its tiles of Q, K and V, whose rows are padded against bank conflicts. A chunk's one barrier
// says that it has landed, and that the stage before it is free.
//
// Where few long requests would leave SMs idle, the chunks are cut into spans. In the first pass,
// each request runs until its first border. A span that a request crosses whole is summarised: its
// state from zero, and the matrix that maps a state at its start to its end, which is the state of
// more rows that start as the identity and have no values. link.cu chains those, and the second
// pass runs all later spans from their true states.
//
// A variant defines FORMAT, CHANNEL_DECAY, HEAD_DIM and WARPS.
#include "common/kernel.cuh"
#include "recurrent/chunks.cuh"
#include "recurrent/slabs.cuh"

using Format = format::FORMAT;

constexpr bool kChannelDecay = CHANNEL_DECAY;
constexpr int kTokens = CHUNK_TOKENS, kThreads = WARPS * kWarpLanes, kRows = 16 * WARPS;
constexpr int kFragments = HEAD_DIM / 8, kRegisters = HEAD_DIM > 128 ? 255 : 128;
constexpr int kStages = kChannelDecay && HEAD_DIM > 128 ? 2 : 3;
constexpr int kUpdateTile = kChannelDecay ? TILE_UPDATE : TILE_KEYS;

struct alignas(16) Stage {
  ChunkRecord record;
  float decays[kChannelDecay ? HEAD_DIM : 4];
  u16 tiles[kChannelDecay ? CHUNK_TILES : TILE_KEYS + 1][kTokens][HEAD_DIM + 8];
  u16 values[kTokens][kRows + 8];
};

using State = StateTile<2, 8, kFragments, 8, 2>;

KERNEL_TRAITS(.op = "linear_attention", .role = "scan", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(LinearParams), .threads = kThreads,
              .shared_bytes = kStages * sizeof(Stage),
              .blocks_per_sm = 65536 / (kRegisters * kThreads),
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(ScanProperties, .dtype = Format::kDtype, .channel_decay = kChannelDecay,
                  .head_dim = {HEAD_DIM - 128 + 8, HEAD_DIM, 8}, .rows = kRows)

// The block's rows and chunks.
struct Task {
  ChunkedRequest request;
  int head;
  int first_row;
  int chunk, end_chunk;
  bool is_summary;
  bool is_transition; // its rows are those of the summary's matrix
};

DEVICE Task find_task(const LinearParams &params) {
  const int requests = params.is_second_pass ? 0 : params.batch.batch;
  const int span = int(blockIdx.x) - requests + 1, border = span * params.span_chunks;
  const ChunkedRequest request =
      span > 0 ? request_near(params, border) : ChunkedRequest(params, int(blockIdx.x));
  const int chunk = span > 0 ? border : request.first_chunk;
  const int next_border = (chunk / params.span_chunks + 1) * params.span_chunks;
  const int slices = (params.head_dim_v + kRows - 1) / kRows, slice = int(blockIdx.z);
  const bool is_summary = span > 0 && !params.is_second_pass, is_transition = slice >= slices;
  const bool has_work = (span <= 0 || request.first_chunk < border) &&
                        (is_summary ? request.end_chunk > next_border : !is_transition);
  return {request,
          int(blockIdx.y),
          (is_transition ? slice - slices : slice) * kRows,
          chunk,
          has_work ? min(request.end_chunk, next_border) : chunk,
          is_summary,
          is_transition};
}

// The ring of stages. A thread copies pieces of one token's rows; whatever is absent becomes zero.
class Feed {
public:
  DEVICE Feed(const LinearParams &params, const Task &task)
      : params_(params), task_(task), chunk_(task.chunk),
        position_(task.request.position_of(task.chunk) + row()) {
    const int key_head = int(divide(task.head, params.heads_per_key));
    const auto start = [&](const RowParams &rows, int head) {
      return u64(rows.data + i64(task.request.first_token + position_) * rows.token_stride +
                 head * rows.head_stride + sizeof(u16) * channel());
    };
    queries_ = start(params.q, key_head);
    keys_ = start(params.k, key_head);
    values_ = start(params.v, task.head) + sizeof(u16) * task.first_row;
    record_ = u64(record_of(params, task.head, chunk_));
    NOT_UNROLLED
    for (int ahead = 0; ahead < kStages - 1; ++ahead)
      copy();
  }

  DEVICE const Stage &next() {
    ptx::cp_async_wait<kStages - 2>();
    ptx::sync_block();
    copy();
    return stages()[at_];
  }

private:
  static constexpr int kRowThreads = kThreads / kTokens;
  static DEVICE Stage *stages() { return reinterpret_cast<Stage *>(ptx::shared_memory()); }
  static DEVICE int row() { return int(threadIdx.x / kRowThreads); }
  static DEVICE int channel() { return 8 * int(threadIdx.x % kRowThreads); }

  DEVICE void copy() {
    Stage &stage = stages()[at_];
    if (chunk_ < task_.end_chunk) {
      const bool has_token = task_.request.has_token(position_);
      const int head_dim = params_.head_dim;
      copy_record(stage);
      if (kChannelDecay) {
#pragma unroll
        for (int tile = 0; tile < CHUNK_TILES; ++tile)
          copy_row<HEAD_DIM>(
              stage.tiles[tile][row()],
              record_ + u32(tile_offset(params_, tile) + 2 * (row() * head_dim + channel())), true,
              head_dim);
      } else {
        copy_row<HEAD_DIM>(stage.tiles[TILE_QUERIES][row()], queries_, has_token, head_dim);
        copy_row<HEAD_DIM>(stage.tiles[TILE_KEYS][row()], keys_, has_token, head_dim);
      }
      copy_row<kRows>(stage.values[row()], values_, has_token && !task_.is_transition,
                      params_.head_dim_v - task_.first_row);
    }
    ptx::cp_async_commit();
    at_ = at_ == kStages - 1 ? 0 : at_ + 1;
    chunk_ += 1;
    position_ += kTokens;
    queries_ += kTokens * params_.q.token_stride;
    keys_ += kTokens * params_.k.token_stride;
    values_ += kTokens * params_.v.token_stride;
    record_ += u32(params_.record_bytes);
  }

  template <int kChannels>
  static DEVICE void copy_row(const u16 *target, u64 source, bool present, int channels) {
#pragma unroll
    for (int first = 0; first < kChannels; first += 8 * kRowThreads)
      ptx::cp_async(ptx::shared_address(target + first + channel()), source + sizeof(u16) * first,
                    present && first + channel() < channels);
  }

  DEVICE void copy_record(Stage &stage) const {
    constexpr u32 kBytes = sizeof(ChunkRecord) + (kChannelDecay ? sizeof stage.decays : 0);
#pragma unroll
    for (u32 first = 0; first < kBytes; first += 16 * kThreads)
      if (const u32 byte = first + 16 * threadIdx.x; byte < kBytes)
        ptx::cp_async(ptx::shared_address(&stage) + byte, record_ + byte,
                      !kChannelDecay || byte < u32(tile_offset(params_, 0)));
  }

  const LinearParams &params_;
  const Task &task_;
  int chunk_, position_, at_ = 0;
  u64 queries_, keys_, values_, record_;
};

// The lane's address for a matrix load of all tokens by 16 channels.
template <int kPitch>
DEVICE SharedAddress slab_of(const u16 (&tile)[kTokens][kPitch], int channel, bool by_column) {
  const SlabPlace place = place_in_slab(by_column);
  return ptx::shared_address(&tile[place.row][channel + 8 * place.chunk]);
}

// sums += left matrix^T, for a matrix of the record.
DEVICE void multiply(Slab sums, const Operand &left, const u16 (&matrix)[2][kTokens * kTokens]) {
#pragma unroll
  for (const auto &part : matrix) {
    Operand right;
    ptx::ldmatrix_trans(right, ptx::shared_address(part) + 16 * lane_index());
    Format::mma(sums[0], left, {right[0], right[1]});
    Format::mma(sums[1], left, {right[2], right[3]});
  }
}

// known = S K^T, and output = S Q^T.
DEVICE void read_state(Slab known, Slab output, const State &state, const Stage &stage,
                       bool needs_known, bool needs_output) {
#pragma unroll
  for (int f = 0; f < kFragments; f += 2) {
    Operand rows, tile;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      rows[i] = Format::pack(state.values[i % 2][f + i / 2][0], state.values[i % 2][f + i / 2][1]);
#pragma unroll
    for (int which = TILE_QUERIES; which <= (kChannelDecay ? TILE_QUERIES_REST : TILE_KEYS);
         ++which) {
      Slab sums = which == TILE_KEYS ? known : output;
      if (which == TILE_KEYS ? needs_known : needs_output) {
        ptx::ldmatrix(tile, slab_of(stage.tiles[which], 8 * f, false));
        Format::mma(sums[0], rows, {tile[0], tile[1]});
        Format::mma(sums[1], rows, {tile[2], tile[3]});
      }
    }
  }
}

// Of the slab's tokens, the call has those from `begin` to `end`. After the transposes, a lane has
// four adjacent channels of two tokens.
DEVICE void write_output(Slab output, const LinearParams &params, int head, int first_row,
                         int first_token, int begin, int end) {
  const int channel = first_row + traded_channel(0);
  char *target = params.out.data + head * params.out.head_stride + sizeof(u16) * channel +
                 (first_token + quad_index()) * params.out.token_stride;
#pragma unroll
  for (int f = 0; f < 2; ++f, target += 8 * params.out.token_stride) {
    const uint2 cell = trade(ptx::movmatrix(Format::pack(output[f][0], output[f][1])),
                             ptx::movmatrix(Format::pack(output[f][2], output[f][3])));
    const int token = quad_index() + 8 * f;
    if (token >= begin && token < end && channel < params.head_dim_v)
      *reinterpret_cast<uint2 *>(target) = cell;
  }
}

DEVICE void multiply_add(State &state, int fragment, const Operand &updates, u32 low, u32 high) {
  float(&upper)[2] = state.values[0][fragment], (&lower)[2] = state.values[1][fragment];
  float sums[4] = {upper[0], upper[1], lower[0], lower[1]};
  Format::mma(sums, updates, {low, high});
  upper[0] = sums[0], upper[1] = sums[1], lower[0] = sums[2], lower[1] = sums[3];
}

// Decayed keys keep twice the digits, as the updates do.
template <bool kIsDeltaRule>
DEVICE void update_state(State &state, const Operand &values, const Stage &stage) {
  float updates[2][4] = {};
  multiply(updates, values, stage.record.to_update);
  Operand rounded, rest;
  split_updates<Format>(rounded, rest, updates);
  const auto add = [&](int f, const Operand &left, const Operand &keys) {
    multiply_add(state, f, left, keys[0], keys[1]);
    multiply_add(state, f + 1, left, keys[2], keys[3]);
  };
#pragma unroll
  for (int f = 0; f < kFragments; f += 2) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int fragment = f + i / 4, channel = 8 * fragment + 2 * lane_in_quad() + i % 2;
      state.values[i / 2 % 2][fragment][i % 2] *=
          kChannelDecay ? stage.decays[channel] : stage.record.decay;
    }
    Operand keys;
    ptx::ldmatrix_trans(keys, slab_of(stage.tiles[kUpdateTile], 8 * f, true));
    add(f, rounded, keys);
    if (kIsDeltaRule)
      add(f, rest, keys);
    if constexpr (kChannelDecay) {
      ptx::ldmatrix_trans(keys, slab_of(stage.tiles[kUpdateTile + 1], 8 * f, true));
      add(f, rounded, keys);
    }
  }
}

template <bool kIsDeltaRule, bool kHasOutput>
DEVICE void take_chunks(State &state, Feed &feed, const LinearParams &params, const Task &task,
                        int chunk, int end, int warp) {
  NOT_UNROLLED
  for (; chunk < end; ++chunk) {
    const Stage &stage = feed.next();
    float known[2][4] = {}, output[2][4] = {};
    Operand values;
    ptx::ldmatrix_trans(values, slab_of(stage.values, 16 * warp, false));
    read_state(known, output, state, stage, kIsDeltaRule, kHasOutput);
    if (kIsDeltaRule)
      subtract_known<Format>(values, known, stage.record.key_factors);
    if (kHasOutput) {
      const int position = task.request.position_of(chunk);
      scale_output(output, stage.record.query_factors);
      multiply(output, values, stage.record.to_output);
      write_output(output, params, task.head, task.first_row + 16 * warp,
                   task.request.first_token + position, -position, task.request.length - position);
    }
    update_state<kIsDeltaRule>(state, values, stage);
  }
}

// The chunk before which the state may next have to be stored.
DEVICE int next_stop(const BatchParams &batch, const Task &task, int chunk) {
  const int left = (task.end_chunk - chunk) * kTokens, done = task.request.position_of(chunk);
  return chunk +
         (task.is_summary ? left : task.request.tokens_to_save(batch, done, left)) / kTokens;
}

// A state in a slot, or at a border.
struct Home {
  char *state;
  StateLayout layout;
};

DEVICE Home in_slot(const LinearParams &params, const Task &task, const char *slot) {
  return {slot != nullptr ? const_cast<char *>(slot) + task.head * params.state_head_stride
                          : nullptr,
          params.batch.layout};
}

DEVICE Home at_border(const LinearParams &params, const Task &task, int chunk) {
  float *const state = border_before(params, chunk / params.span_chunks, task.head) +
                       (task.is_transition ? params.head_dim_v * params.head_dim : 0);
  return {reinterpret_cast<char *>(state), {params.head_dim, 1, CUBINET_FP32, 1}};
}

// Where the state goes before a chunk: to a save, or to the end of the block's work.
DEVICE Home home_before(const LinearParams &params, const Task &task, int chunk, bool is_end) {
  const ChunkedRequest &request = task.request;
  if (!is_end) {
    const int tokens = request.position_of(chunk);
    const bool may_save = !task.is_summary && tokens <= request.length;
    return in_slot(params, task, may_save ? request.save_after(params.batch, tokens) : nullptr);
  }
  if (chunk == request.end_chunk)
    return in_slot(params, task, linear_slots(params.batch, request).target);
  return params.is_second_pass ? Home{} : at_border(params, task, chunk);
}

KERNEL_ENTRY(LinearParams, kRegisters) {
  await_previous_kernel();
  const int warp = find_warp_index();
  const Task task = find_task(params);
  const Slots slots = linear_slots(params.batch, task.request);
  if (task.chunk >= task.end_chunk || slots.is_skipped)
    return;
  Feed feed(params, task);
  const auto place_at = [&](int chunk) -> State::Place {
    return {in_place(task.first_row, chunk) + 16 * warp + quad_index(),
            in_place(2 * lane_in_quad(), chunk),
            task.is_transition ? params.head_dim : params.head_dim_v, params.head_dim};
  };
  const State::Place place = place_at(0);
  State state;
  const Home source = params.is_second_pass
                          ? at_border(params, task, task.chunk)
                          : in_slot(params, task, task.is_summary ? nullptr : slots.source);
  state.load(source.state, source.layout, place);
  if (task.is_transition)
    state.for_runs(place, {}, [&](int r, int f, i64) {
      const int below = place.row + 8 * r - place.column - 8 * f;
      state.values[r][f][0] = below == 0 ? 1 : 0;
      state.values[r][f][1] = below == 1 ? 1 : 0;
    });

  const bool is_delta_rule = kChannelDecay || params.is_delta_rule;
  for (int chunk = task.chunk; chunk < task.end_chunk;) {
    const int stop = next_stop(params.batch, task, chunk);
    if (is_delta_rule && task.is_summary)
      take_chunks<true, false>(state, feed, params, task, chunk, stop, warp);
    else if (is_delta_rule)
      take_chunks<true, true>(state, feed, params, task, chunk, stop, warp);
    else if (task.is_summary)
      take_chunks<false, false>(state, feed, params, task, chunk, stop, warp);
    else
      take_chunks<false, true>(state, feed, params, task, chunk, stop, warp);
    chunk = stop;
    NOT_UNROLLED
    for (int is_end = 0; is_end <= int(chunk == task.end_chunk); ++is_end)
      if (const Home home = home_before(params, task, chunk, is_end); home.state != nullptr)
        state.store(home.state, home.layout, place_at(chunk));
  }
}
