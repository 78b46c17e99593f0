// The part of linear attention that does not need the state, for all chunks side by side. With
// X = V - diag(key_factors) K S^T, the record of a chunk gives the scan kernel
//
//   out = diag(query_factors) Q S^T + to_output X,   S = S decay + (to_update X)^T K.
//
// Where a head has one decay, K and Q are the inputs themselves: all factors stay out of them, so a
// key that repeats is never rounded in different ways, which would build up in the state.
//
// A warp has one chunk: of two heads that share their keys, or of one with a decay for each
// channel. It forms K K^T and Q K^T by MMAs and leaves them in its own shared memory. Then lane j
// of a half warp solves for column j of a head's matrices, by forward substitution in fp32. A lane
// loads eight adjacent channels as the k of two MMAs, which may be in any order that both operands
// share.
//
// A variant defines FORMAT and CHANNEL_DECAY.
#include "common/kernel.cuh"
#include "recurrent/chunks.cuh"
#include "recurrent/gates.cuh"

using Format = format::FORMAT;

constexpr bool kChannelDecay = CHANNEL_DECAY;
constexpr int kWarps = 4, kTokens = CHUNK_TOKENS, kRoundChannels = 32;
constexpr int kRegisters = kChannelDecay ? 255 : 128;
static_assert(kTokens == 16, "a chunk is the m of an MMA");

struct alignas(16) WarpShared {
  float keys[kTokens][kTokens];    // K K^T
  float queries[kTokens][kTokens]; // Q K^T
  float key_squares[kTokens];
  float query_squares[kTokens];
  float4 tokens[2][kTokens]; // of each head: strength, key factor, query factor and log of decay
};

KERNEL_TRAITS(.op = "linear_attention", .role = "prepare", .backend = PORTABLE_BACKEND,
              .params_bytes = sizeof(LinearParams), .threads = kWarps * kWarpLanes,
              .shared_bytes = kWarps * sizeof(WarpShared), .blocks_per_sm = 512 / kRegisters,
              .is_dependent_launch = ptx::kHasDependentLaunch)
KERNEL_PROPERTIES(PrepareProperties, .dtype = Format::kDtype, .channel_decay = kChannelDecay)

// Eight channels of the lane's two tokens, which are eight apart.
using Rows = Words<4>[2];
using Values = float[2][8];
using Product = float[2][4];

struct Chunk {
  const ChunkedRequest &request;
  int position;
  int key_head;

  DEVICE bool has(int row) const { return request.has_token(position + row); }
  DEVICE int token(int row) const { return request.first_token + position + row; }

  DEVICE void load(Rows &rows, const RowParams &tensor, int channel, int head_dim) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = quad_index() + 8 * side;
      rows[side] = {};
      if (has(row) && channel < head_dim)
        rows[side] = reinterpret_cast<const Words<4> *>(
            row_address(tensor, token(row), key_head))[channel / 8];
    }
  }
};

// product += left right^T
DEVICE void multiply(Product &product, const Rows &left, const Rows &right) {
#pragma unroll
  for (int i = 0; i < 4; i += 2)
#pragma unroll
    for (int side = 0; side < 2; ++side)
      Format::mma(product[side],
                  {left[0].of[i], left[1].of[i], left[0].of[i + 1], left[1].of[i + 1]},
                  {right[side].of[i], right[side].of[i + 1]});
}

// Calls function(row, column, value) for the lane's part.
template <class Function>
DEVICE void for_cells(const Product &product, Function function) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    function(quad_index() + i % 4 / 2 * 8, i / 4 * 8 + 2 * lane_in_quad() + i % 2,
             product[i / 4][i % 4]);
}

// Without decays. Only the diagonal of `squares` is used.
struct PlainProducts {
  Product keys = {}, queries = {}, squares = {};

  DEVICE void add(const Rows &query, const Rows &key) {
    multiply(keys, key, key);
    multiply(queries, query, key);
    multiply(squares, query, query);
  }

  DEVICE void publish(WarpShared &shared) const {
    for_cells(keys, [&](int row, int column, float value) {
      shared.keys[row][column] = value;
      if (row == column)
        shared.key_squares[row] = value;
    });
    for_cells(queries,
              [&](int row, int column, float value) { shared.queries[row][column] = value; });
    for_cells(squares, [&](int row, int column, float value) {
      if (row == column)
        shared.query_squares[row] = value;
    });
  }
};

DEVICE void form_plain_products(WarpShared &shared, const LinearParams &params,
                                const Chunk &chunk) {
  constexpr int kRounds = 4;
  PlainProducts plain;
  for (int first = 0; first < params.head_dim; first += kRounds * kRoundChannels) {
    Rows queries[kRounds], keys[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int channel = first + round * kRoundChannels + 8 * lane_in_quad();
      chunk.load(queries[round], params.q, channel, params.head_dim);
      chunk.load(keys[round], params.k, channel, params.head_dim);
    }
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      plain.add(queries[round], keys[round]);
  }
  plain.publish(shared);
}

struct SplitRows {
  Rows rounded, rest;

  // Of rows times factors.
  DEVICE SplitRows(const Rows &rows, const Values &factors) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int side = i / 4, word = i % 4, channel = 2 * word;
      const u32 pair = rows[side].of[word];
      const SplitPair split = split_pair<Format>(Format::first(pair) * factors[side][channel],
                                                 Format::second(pair) * factors[side][channel + 1]);
      rounded[side].of[word] = split.rounded;
      rest[side].of[word] = split.rest;
    }
  }
};

DEVICE void multiply(Product &product, const SplitRows &left, const SplitRows &right) {
  multiply(product, left.rest, right.rounded);
  multiply(product, left.rounded, right.rest);
  multiply(product, left.rounded, right.rounded);
}

// The decay from token j to a later token i is split at a point between the two, so that no factor
// exceeds 1, however strong the decay. At level h, that point is the middle of each group of 2h
// tokens, and the level serves the pairs that lie on both its sides. Meanwhile `since` and `until`
// grow from a token's own group to the whole chunk.
struct DecayedProducts {
  Product keys = {}, queries = {};
  Values since, until;

  DEVICE void add(const Rows &query, const Rows &key, const Values &log_decays) {
    Values whole;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      whole[i / 8][i % 8] = since[i / 8][i % 8] = ptx::exp2(log_decays[i / 8][i % 8]);
      until[i / 8][i % 8] = 1;
    }
#pragma unroll
    for (int half = 1; half < kTokens; half *= 2) {
      Values factors;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int side = i / 8, c = i % 8;
        const bool is_later = ((quad_index() + 8 * side) & half) != 0;
        const float other = half < 8 ? from_partner(whole[side][c], 4 * half) : whole[1 - side][c];
        factors[side][c] = is_later ? since[side][c] : until[side][c];
        since[side][c] *= is_later ? other : 1;
        until[side][c] *= is_later ? 1 : other;
        whole[side][c] *= half < 8 ? other : 1;
      }
      const SplitRows scaled_key(key, factors);
      add_level(keys, scaled_key, scaled_key, half);
      add_level(queries, SplitRows(query, factors), scaled_key, half);
    }
  }

  static DEVICE void add_level(Product &sums, const SplitRows &left, const SplitRows &right,
                               int half) {
    Product level = {};
    multiply(level, left, right);
    int i = 0;
    for_cells(level, [&](int row, int column, float value) {
      sums[i / 4][i % 4] += (row ^ column) / half == 1 ? value : 0;
      ++i;
    });
  }

  // Over the plain products, whose diagonal stays.
  DEVICE void publish(WarpShared &shared) const {
    for_cells(keys, [&](int row, int column, float value) { shared.keys[row][column] = value; });
    for_cells(queries, [&](int row, int column, float value) {
      if (row != column)
        shared.queries[row][column] = value;
    });
  }
};

DEVICE void write_tile(const LinearParams &params, char *record, int tile, const Rows &rows,
                       int channel) {
#pragma unroll
  for (int side = 0; side < 2; ++side)
    reinterpret_cast<Words<4> *>(
        record +
        tile_offset(params, tile))[((quad_index() + 8 * side) * params.head_dim + channel) / 8] =
        rows[side];
}

DEVICE void form_decayed_products(WarpShared &shared, const LinearParams &params,
                                  const Chunk &chunk, const Gates &gates, char *record) {
  DecayedProducts decayed;
  NOT_UNROLLED
  for (int first = 0; first < params.head_dim; first += kRoundChannels) {
    const int channel = first + 8 * lane_in_quad();
    const bool is_inside = channel < params.head_dim;
    Rows query, key;
    Values log_decays;
    chunk.load(query, params.q, channel, params.head_dim);
    chunk.load(key, params.k, channel, params.head_dim);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = quad_index() + 8 * side;
      gates.of_channels(log_decays[side], chunk.token(row), channel, is_inside && chunk.has(row));
    }
    // From the sum, since the errors of a product would build up over a long request.
    float log_decay = 0;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const float sum = sum_over_lanes(log_decays[0][c] + log_decays[1][c], 4, kWarpLanes);
      log_decay = c == quad_index() ? sum : log_decay;
    }
    decayed.add(query, key, log_decays);
    if (!is_inside)
      continue;
    reinterpret_cast<float *>(record + sizeof(ChunkRecord))[channel + quad_index()] =
        ptx::exp2(log_decay);
    const SplitRows queries(query, decayed.since);
    write_tile(params, record, TILE_QUERIES, queries.rounded, channel);
    write_tile(params, record, TILE_QUERIES_REST, queries.rest, channel);
    write_tile(params, record, TILE_KEYS, SplitRows(key, decayed.since).rounded, channel);
    const SplitRows update(key, decayed.until);
    write_tile(params, record, TILE_UPDATE, update.rounded, channel);
    write_tile(params, record, TILE_UPDATE_REST, update.rest, channel);
  }
  decayed.publish(shared);
}

DEVICE void write_column(u16 (&matrix)[2][kTokens * kTokens], int column,
                         const float (&values)[kTokens], float factor) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    Words<4> rounded, rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = 8 * side + 2 * i;
      const SplitPair split = split_pair<Format>(values[row] * factor, values[row + 1] * factor);
      rounded.of[i] = split.rounded;
      rest.of[i] = split.rest;
    }
    reinterpret_cast<Words<4> *>(matrix[0])[side * kTokens + column] = rounded;
    reinterpret_cast<Words<4> *>(matrix[1])[side * kTokens + column] = rest;
  }
}

// A head's one decay can be left out of the system and put back afterwards: it is a similarity
// transform. Sums of its logarithms start at the column's token, so none cancels.
DEVICE void solve_column(const WarpShared &shared, const float4 (&tokens)[kTokens], int column,
                         bool is_delta_rule, float skip, ChunkRecord &record) {
  float updates[kTokens], outputs[kTokens], log_to_here = 0, log_since = 0;
#pragma unroll
  for (int row = 0; row < kTokens; ++row) {
    const auto [strength, key_factor, query_factor, log_decay] = tokens[row];
    float known = 0, output = 0;
#pragma unroll
    for (int earlier = 0; earlier < row; ++earlier) {
      known = fmaf(shared.keys[row][earlier], updates[earlier], known);
      output = fmaf(shared.queries[row][earlier], updates[earlier], output);
    }
    const float unit = row == column ? 1 : 0;
    updates[row] = strength * key_factor * (unit - (is_delta_rule ? key_factor * known : 0));
    log_to_here += row <= column ? log_decay : 0;
    log_since += row > column ? log_decay : 0;
    output = fmaf(shared.queries[row][row], updates[row], output);
    outputs[row] = fmaf(output * query_factor, ptx::exp2(log_since), unit * skip);
  }
  const float from_start = ptx::exp2(log_to_here);
  write_column(record.to_output, column, outputs, 1);
  write_column(record.to_update, column, updates, ptx::exp2(log_since));
  record.key_factors[column] = from_start * tokens[column].y;
  record.query_factors[column] = from_start * tokens[column].z;
  if (column == kTokens - 1)
    record.decay = from_start;
}

KERNEL_ENTRY(LinearParams, kRegisters) {
  constexpr int kHeads = kChannelDecay ? 1 : 2;
  await_previous_kernel();
  const int warp = find_warp_index(), number = int(blockIdx.x) * kWarps + warp;
  WarpShared &shared = reinterpret_cast<WarpShared *>(ptx::shared_memory())[warp];
  const ChunkedRequest request = request_near(params, number);
  if (!request.has_chunk(number))
    return;
  const Chunk chunk = {request, request.position_of(number), int(blockIdx.y)};
  const int group = int(params.heads_per_key.value), column = lane_index() % kTokens;
  const int half = lane_index() / kTokens, member = int(blockIdx.z) * kHeads + half % kHeads;
  const int head = chunk.key_head * group + min(member, group - 1);
  char *const record = record_of(params, head, number);

  const Gates gates(params, head);
  const Gates::OfToken own =
      chunk.has(column) ? gates.of_token(chunk.token(column)) : Gates::OfToken{0, 0};
  form_plain_products(shared, params, chunk);
  if (kChannelDecay)
    form_decayed_products(shared, params, chunk, gates, record);
  ptx::sync_warp();
  shared.tokens[half][column] = {own.strength, norm_factor(params, shared.key_squares[column]),
                                 params.scale * norm_factor(params, shared.query_squares[column]),
                                 own.log_decay};
  ptx::sync_warp();
  if (half < kHeads && member < group)
    solve_column(shared, shared.tokens[half], column, params.is_delta_rule,
                 number_or_zero(params.gates.d, head), *reinterpret_cast<ChunkRecord *>(record));
}
