// Linear attention over long requests on Hopper, in one kernel, where a head has one decay.
// solve.cuh has the formulas. A block has one head of one request, and 64 or 128 rows of its state.
//
// Shared memory has a ring of stages, each with a chunk of up to 32 tokens: its Q and K, and its
// solved system. The first warpgroup takes four chunks at a time. It loads them, and forms K K^T
// and Q K^T; named barriers publish both. Then each warp solves one chunk, a column in each lane,
// and lays the matrices over those products. The other two warpgroups each carry 64 rows of the
// state through the chunks, as accumulators. Each of their warps has a ring of its own for V,
// through which its outputs leave too.
//
// A stage has a `full` mbarrier for the warp that solves it, and an `empty` one for the scanning
// threads, which arrive after the wait for their last MMAs. Whoever writes an operand has a proxy
// fence before it publishes that.
//
// A variant defines FORMAT.
#include "common/kernel.cuh"
#include "common/panels.cuh"
#include "common/pipeline.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/sm90/wgmma.cuh"
#include "recurrent/requests.cuh"
#include "recurrent/slabs.cuh"

using Format = format::FORMAT;

constexpr int kTokens = FUSED_TOKENS, kSlabs = kTokens / 16, kHeadDim = 128;
constexpr int kSolvers = 4, kStages = 2 * kSolvers, kValueStages = 3;
static_assert(kTokens == kWarpLanes, "a lane solves for one column");

using InputTile = PanelTile<2 * kTokens, kHeadDim>; // Q, and below it K
// Row j has column j of to_output and then of to_update. Below them all is what rounding left.
using MatrixTile = PanelTile<2 * kTokens, 2 * kTokens>;
using State = StateTile<2, 8, kHeadDim / 8, 8, 2>;

template <int kColumns>
using Mma = ptx::Wgmma<kColumns, Format::kDtype == CUBINET_BF16>;

struct Stage {
  char inputs[InputTile::kBytes];
  union {
    Products<kTokens> products[2]; // Q K^T and K K^T
    char matrices[MatrixTile::kBytes];
  };
};

struct alignas(16) Factors {
  float of_keys[kTokens], of_queries[kTokens];
  float decay;
};

using WarpValues = uint4[kValueStages][kTokens * 2];

struct SharedStorage {
  Stage stages[kStages];
  WarpValues values[2 * FUSED_GROUP_ROWS / 16];
  Factors factors[kStages];
  float4 tokens[kSolvers][kTokens];
  float query_squares[kSolvers][kTokens];
  PipelineBarriers<kStages> barriers;
};

KERNEL_TRAITS(.op = "linear_attention", .role = "fused", .backend = 90,
              .params_bytes = sizeof(LinearParams), .threads = 3 * kWarpgroupThreads,
              .shared_bytes = sizeof(SharedStorage) + kTileAlignment, .blocks_per_sm = 1,
              .is_dependent_launch = true)
KERNEL_PROPERTIES(FusedProperties, .dtype = Format::kDtype, .channel_decay = 0,
                  .head_dim = {8, kHeadDim, 8})

struct Task {
  Request request;
  int head, first_row;

  // A chunk ends early where the state is saved.
  DEVICE int tokens_from(const BatchParams &batch, int position) const {
    return request.tokens_to_save(batch, position, min(kTokens, request.length - position));
  }
};

// The solving warpgroup

// The warpgroup's loads of Q and K. Half a warp takes a row.
class InputRows {
public:
  DEVICE InputRows(const LinearParams &params, const Task &task) : params_(params) {
    const int key_head = int(divide(task.head, params.heads_per_key));
#pragma unroll
    for (int which = 0; which < 2; ++which)
      starts_[which] = u64(row_address(tensor(which), task.request.first_token, key_head));
  }

  // Whatever is absent becomes zero.
  DEVICE void load(Stage &stage, int position, int tokens) const {
    constexpr int kRowsAtOnce = kWarpgroupThreads / 16;
    const int row = int(threadIdx.x / 16), chunk = int(threadIdx.x % 16);
    const SharedAddress target = ptx::shared_address(stage.inputs) + InputTile::place(row, chunk);
    const int rows = 8 * chunk < params_.head_dim ? tokens - row : 0;
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      u64 source = row_at(which, position + row) + u32(16 * chunk);
#pragma unroll
      for (int i = 0; i < kTokens;
           i += kRowsAtOnce, source += kRowsAtOnce * tensor(which).token_stride)
        ptx::cp_async(target + (which * kTokens + i) * 128, source, i < rows);
    }
  }

  DEVICE void prefetch(int position) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::prefetch_line(reinterpret_cast<const char *>(row_at(i / 2, position)) +
                         u32(i % 2 * 2 * (params_.head_dim - 1)));
  }

private:
  DEVICE const RowParams &tensor(int which) const {
    return which == 0 ? params_.q : params_.k;
  }
  DEVICE u64 row_at(int which, int position) const {
    return starts_[which] + u32(position) * u64(tensor(which).token_stride);
  }

  const LinearParams &params_;
  u64 starts_[2];
};

// Two warps get rows of Q times all rows, and two those of K. Only the delta rules need Q Q^T.
template <bool kIsDeltaRule>
class ChunkProducts {
public:
  DEVICE void start(const Stage &stage) {
    using Product = Mma<8 * kFirst + kTokens>;
    const u64 rows = ptx::wgmma_descriptor(ptx::shared_address(stage.inputs), 16);
    const u64 columns = rows + (kIsDeltaRule ? 0 : kTokens * 128 / 16);
    ptx::wgmma_fence();
    Product::template start<false>(sums_, rows, columns);
#pragma unroll
    for (int channel = 16; channel < kHeadDim; channel += 16)
      Product::template start<true>(sums_, rows + InputTile::to_channels(channel),
                                    columns + InputTile::to_channels(channel));
    ptx::wgmma_commit();
  }

  template <int kPending>
  DEVICE void finish(Stage &stage, float (&query_squares)[kTokens], int warp) {
    ptx::wgmma_wait<kPending>(sums_);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = warp % 2 * 16 + 8 * side + quad_index();
#pragma unroll
      for (int f = 0; f < kTokens / 8; ++f)
        *reinterpret_cast<float2 *>(
            &stage.products[warp / 2].at(row, 8 * f + 2 * lane_in_quad())) = {
            sums_[kFirst + f][2 * side], sums_[kFirst + f][2 * side + 1]};
      const auto square = [&](int f) {
        const float even = sums_[f][2 * side], odd = sums_[f][2 * side + 1];
        return quad_index() % 2 == 0 ? even : odd;
      };
      if (kIsDeltaRule && warp < 2 && quad_index() / 2 == lane_in_quad())
        query_squares[row] = warp == 0 ? square(side) : square(2 + side);
    }
  }

private:
  static constexpr int kFirst = kIsDeltaRule ? kTokens / 8 : 0; // fragment of those with K

  float sums_[kFirst + kTokens / 8][4] = {};
};

template <bool kIsDeltaRule>
DEVICE void solve_chunk(Stage &stage, Factors &factors, float4 (&tokens)[kTokens],
                        const LinearParams &params, Gates::OfToken gates, float skip,
                        float query_squares) {
  const int lane = lane_index();
  const float4 own = factors_of_token(
      params, gates, kIsDeltaRule ? stage.products[1].at(lane, lane) : 0, query_squares);
  tokens[lane] = own;
  ptx::sync_warp();
  Column<kTokens> column;
  column.solve<kIsDeltaRule>(stage.products[1], stage.products[0], tokens, lane, skip);
  ptx::sync_warp();
  const auto cell = [&](int part, int chunk) -> uint4 & {
    return *reinterpret_cast<uint4 *>(stage.matrices + i64(part) * kTokens * 128 +
                                      MatrixTile::place(lane, chunk));
  };
#pragma unroll
  for (int i = 0; i < kTokens / 8; ++i) {
    store_split<Format>(cell(0, i), cell(1, i), column.to_output, 8 * i);
    store_split<Format>(cell(0, 4 + i), cell(1, 4 + i), column.to_update, 8 * i);
  }
  factors.of_keys[lane] = column.from_start * own.y;
  factors.of_queries[lane] = column.from_start * own.z;
  if (lane == kTokens - 1)
    factors.decay = column.from_start;
}

template <bool kIsDeltaRule>
DEVICE void solve_chunks(SharedStorage &shared, const LinearParams &params, const Task &task,
                         int warp) {
  const Gates gates(params, task.head);
  Pipeline<kStages> pipeline(shared.barriers);
  const InputRows inputs(params, task);
  NOT_UNROLLED
  for (int position = 0; position < task.request.length; pipeline.advance(kSolvers)) {
    Stage *const stages = shared.stages + pipeline.stage();
    int own_position = 0, own_tokens = 0;
#pragma unroll
    for (int turn = 0; turn < kSolvers; ++turn) {
      const int tokens = task.tokens_from(params.batch, position); // 0 past the end
      Pipeline<kStages> own = pipeline;
      own.advance(turn);
      own.await_space();
      inputs.load(stages[turn], position, tokens);
      own_position = turn == warp ? position : own_position;
      own_tokens = turn == warp ? tokens : own_tokens;
      position += tokens;
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
    ptx::fence_proxy_async();
    ptx::bar_sync<kWarpgroupThreads>(1);
    const Gates::Logits logits = gates.fetch(task.request.first_token + own_position + lane_index(),
                                             lane_index() < own_tokens);
    if (position + int(threadIdx.x) < task.request.length)
      inputs.prefetch(position + int(threadIdx.x));
    ChunkProducts<kIsDeltaRule> products[2];
    products[0].start(stages[0]);
#pragma unroll
    for (int turn = 1; turn < kSolvers; ++turn) {
      products[turn % 2].start(stages[turn]);
      products[1 - turn % 2].template finish<1>(stages[turn - 1], shared.query_squares[turn - 1],
                                                warp);
    }
    products[1].template finish<0>(stages[kSolvers - 1], shared.query_squares[kSolvers - 1], warp);
    ptx::bar_sync<kWarpgroupThreads>(1);
    if (own_tokens == 0)
      return;
    Pipeline<kStages> own = pipeline;
    own.advance(warp);
    solve_chunk<kIsDeltaRule>(shared.stages[own.stage()], shared.factors[own.stage()],
                              shared.tokens[warp], params,
                              gates.of_token(logits, lane_index() < own_tokens), gates.skip(),
                              kIsDeltaRule ? shared.query_squares[warp][lane_index()] : 0);
    ptx::fence_proxy_async();
    own.publish();
  }
}

// The scanning warpgroups

using Sums = float[kHeadDim / 8][4];

// A warp's 16 channels of V, two chunks ahead, and of the outputs. A lane moves half of that for
// one token of each slab.
class ValueRing {
public:
  DEVICE ValueRing(WarpValues &ring, const LinearParams &params, const Task &task, int row)
      : ring_(ring), params_(params), task_(task),
        channel_(task.first_row + row + lane_index() % 2 * 8) {
    NOT_UNROLLED
    for (int ahead = 1; ahead < kValueStages; ++ahead)
      fetch();
  }

  DEVICE void take(u32 (&values)[kSlabs][4]) {
    ptx::cp_async_wait<kValueStages - 2>();
    ptx::sync_warp();
    fetch();
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab)
      ptx::ldmatrix_trans(values[slab], slab_at(slab));
  }

  DEVICE void write(const float (*output)[4], int position, int tokens) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, output += 2)
      ptx::stmatrix_trans(slab_at(slab), {Format::pack(output[0][0], output[0][1]),
                                          Format::pack(output[0][2], output[0][3]),
                                          Format::pack(output[1][0], output[1][1]),
                                          Format::pack(output[1][2], output[1][3])});
    ptx::sync_warp();
    char *target = own_row(params_.out, position);
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, target += 16 * params_.out.token_stride)
      if (const uint4 cell = own_cell(slab); has(slab, tokens))
        *reinterpret_cast<uint4 *>(target) = cell;
  }

private:
  // The swizzle spreads eight tokens over the banks.
  DEVICE uint4 &cell_of(int slab, int token, int half) const {
    return ring_[stage_][32 * slab + 2 * token + (half ^ token / 4 % 2)];
  }
  DEVICE uint4 &own_cell(int slab) const {
    return cell_of(slab, lane_index() / 2, lane_index() % 2);
  }

  DEVICE SharedAddress slab_at(int slab) const {
    const SlabPlace place = place_in_slab(false);
    return ptx::shared_address(&cell_of(slab, place.row, place.chunk));
  }

  DEVICE bool has(int slab, int tokens) const {
    return 16 * slab + lane_index() / 2 < tokens && channel_ < params_.head_dim_v;
  }

  DEVICE char *own_row(const RowParams &rows, int position) const {
    return row_address(rows, task_.request.first_token + position + lane_index() / 2, task_.head) +
           u32(2 * channel_);
  }

  // Into the stage that was used last, and moves on to the next.
  DEVICE void fetch() {
    const int tokens = task_.tokens_from(params_.batch, ahead_);
    u64 source = u64(own_row(params_.v, ahead_));
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab, source += 16 * params_.v.token_stride)
      ptx::cp_async(ptx::shared_address(&own_cell(slab)), source, has(slab, tokens));
    ptx::cp_async_commit();
    ahead_ += tokens;
    stage_ = stage_ == kValueStages - 1 ? 0 : stage_ + 1;
  }

  WarpValues &ring_;
  const LinearParams &params_;
  const Task &task_;
  int channel_, ahead_ = 0, stage_ = 0;
};

// Starts S Q^T and, behind it, S K^T.
template <int kColumns>
DEVICE void start_reading(Slab products, const Sums &state, const Stage &stage) {
  const u64 inputs = ptx::wgmma_descriptor(ptx::shared_address(stage.inputs), 16);
  u32 rows[kHeadDim / 16][4];
#pragma unroll
  for (i64 i = 0; i < kHeadDim / 4; ++i)
    rows[i / 4][i % 4] = Format::pack(state[i / 2][i % 2 * 2], state[i / 2][i % 2 * 2 + 1]);
  ptx::pin(rows);
  ptx::wgmma_fence();
  Mma<kColumns>::template start<false>(products, rows[0], inputs);
#pragma unroll
  for (int i = 1; i < kHeadDim / 16; ++i)
    Mma<kColumns>::template start<true>(products, rows[i], inputs + InputTile::to_channels(16 * i));
  ptx::wgmma_commit();
}

// Both parts of the matrices, or of the updates, follow each other along k.
template <int kColumns, int kParts, class Left>
DEVICE void start_adding(Slab sums, Left left, u64 right, int part_rows) {
  ptx::wgmma_fence();
#pragma unroll
  for (int i = 0; i < kParts * kSlabs; ++i)
    Mma<kColumns>::template start<true, true>(
        sums, left(i), right + u64(i / kSlabs * part_rows + i % kSlabs * 16) * 128 / 16);
  ptx::wgmma_commit();
}

template <bool kIsDeltaRule>
DEVICE void scan_chunk(Sums &state, const Stage &stage, const Factors &factors, ValueRing &ring,
                       int position, int tokens) {
  float products[4 * kSlabs][4] = {}; // the outputs, and then what is known or the updates
  const auto output = [&](i64 slab) { return products + 2 * slab; };
  const auto update = [&](i64 slab) { return products + 2 * (kSlabs + slab); };
  ptx::pin(products);
  start_reading<(kIsDeltaRule ? 2 : 1) * kTokens>(products, state, stage);
  const float decay = factors.decay;
#pragma unroll
  for (int i = 0; i < kHeadDim / 2; ++i)
    state[i / 4][i % 4] *= decay;
  ptx::pin(state);
  u32 values[kSlabs][4];
  ring.take(values);
  ptx::wgmma_wait<0>(products);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (kIsDeltaRule)
      subtract_known<Format>(values[slab], update(slab), factors.of_keys + 16LL * slab);
    scale_output(output(slab), factors.of_queries + 16LL * slab);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      update(slab)[i / 4][i % 4] = 0;
  }
  ptx::pin(products);
  ptx::pin(values);
  start_adding<2 * kTokens, 2>(
      products, [&](int i) -> const Operand & { return values[i % kSlabs]; },
      ptx::wgmma_descriptor(ptx::shared_address(stage.matrices), MatrixTile::kPanelBytes), kTokens);
  ptx::wgmma_wait<0>(products);

  u32 updates[2 * kSlabs][4];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab)
    split_updates<Format>(updates[slab], updates[kSlabs + slab], update(slab));
  if (kIsDeltaRule)
    ptx::pin(updates);
  start_adding<kHeadDim, kIsDeltaRule ? 2 : 1>(
      state, [&](int i) -> const Operand & { return updates[i]; },
      ptx::wgmma_descriptor(ptx::shared_address(stage.inputs) + kTokens * 128,
                            InputTile::kPanelBytes),
      0);
  ring.write(products, position, tokens);
  ptx::wgmma_wait<0>(state);
}

template <bool kIsDeltaRule>
DEVICE void scan_until(Sums &state, Pipeline<kStages> &pipeline, const SharedStorage &shared,
                       ValueRing &ring, int position, int end) {
  NOT_UNROLLED
  for (; position < end; position += kTokens) {
    pipeline.await_data();
    scan_chunk<kIsDeltaRule>(state, shared.stages[pipeline.stage()],
                             shared.factors[pipeline.stage()], ring, position, end - position);
    pipeline.release();
  }
}

// Calls function(a cell of the tile, the same of the accumulators).
template <class Function>
DEVICE void for_cells(State &tile, Sums &sums, Function function) {
#pragma unroll
  for (int i = 0; i < kHeadDim / 2; ++i)
    function(tile.values[i / 2 % 2][i / 4][i % 2], sums[i / 4][i % 4]);
}

DEVICE void scan_chunks(SharedStorage &shared, const LinearParams &params, const Task &task,
                        const Slots &slots, int row) {
  const BatchParams &batch = params.batch;
  const i64 of_head = task.head * params.state_head_stride;
  const auto place_at = [&](int position) -> State::Place {
    return {in_place(task.first_row + row, position) + quad_index(),
            in_place(2 * lane_in_quad(), position), params.head_dim_v, params.head_dim};
  };
  ValueRing ring(shared.values[row / 16], params, task, row);
  State tile;
  Sums state;
  tile.load(slots.source != nullptr ? slots.source + of_head : nullptr, batch.layout, place_at(0));
  for_cells(tile, state, [](float from, float &to) { to = from; });
  Pipeline<kStages> pipeline(shared.barriers);
  for (int position = 0, end = 0; position < task.request.length; position = end) {
    end += task.request.tokens_to_save(batch, position, task.request.length - position);
    if (params.is_delta_rule)
      scan_until<true>(state, pipeline, shared, ring, position, end);
    else
      scan_until<false>(state, pipeline, shared, ring, position, end);
    for_cells(tile, state, [](float &to, float from) { to = from; });
    NOT_UNROLLED
    for (int is_last = 0; is_last <= int(end == task.request.length); ++is_last)
      if (char *target = is_last ? slots.target : task.request.save_after(batch, end))
        tile.store(target + of_head, batch.layout, place_at(end));
  }
  ptx::cp_async_wait<0>();
}

KERNEL_ENTRY(LinearParams, 168) {
  auto &shared = aligned_for_wgmma<SharedStorage>();
  const int first_row = int(blockIdx.z) * params.fused_rows;
  const int rows = min(params.fused_rows, params.head_dim_v - first_row);
  const int groups = rows > FUSED_GROUP_ROWS ? 2 : 1, warp = find_warp_index();
  if (threadIdx.x == 0)
    shared.barriers.create(kWarpLanes, groups * kWarpgroupThreads);
  ptx::sync_block();
  await_previous_kernel();
  const u32 index = divide(blockIdx.x, params.all_heads);
  Task task = {{params.batch, int(index)}, int(blockIdx.x - index * params.heads), first_row};
  const Slots slots = linear_slots(params.batch, task.request);
  task.request.length = from_lane(slots.is_skipped ? 0 : task.request.length, 0);
  task.request.first_save = from_lane(task.request.first_save, 0);
  if (task.request.length <= params.batch.lead || warp / 4 > groups)
    return;
  if (warp >= kSolvers)
    scan_chunks(shared, params, task, slots, 16 * (warp - kSolvers));
  else if (params.is_delta_rule)
    solve_chunks<true>(shared, params, task, warp);
  else
    solve_chunks<false>(shared, params, task, warp);
}
