// Solves the systems of all chunks side by side (solve.cuh), and leaves their records for the scan
// kernel.
//
// A warp has one chunk: of two heads that share their keys, or of one with a decay for each
// channel. It forms K K^T and Q K^T by MMAs and leaves them in its own shared memory. Then lane j
// of a half warp solves for column j of a head's matrices. A lane
// loads eight adjacent channels as the k of two MMAs, which may be in any order that both operands
// share.
//
// A variant defines FORMAT and CHANNEL_DECAY.
#include "common/kernel.cuh"
#include "ptx/prefetch.cuh"
#include "recurrent/chunks.cuh"
#include "recurrent/solve.cuh"

using Format = format::FORMAT;

constexpr bool kChannelDecay = CHANNEL_DECAY;
constexpr int kWarps = 4, kTokens = CHUNK_TOKENS, kRoundChannels = 32;
constexpr int kRegisters = kChannelDecay ? 255 : 128;
static_assert(kTokens == 16, "a chunk is the m of an MMA");

struct alignas(16) WarpShared {
  Products<kTokens> keys, queries;
  float key_squares[kTokens];
  float query_squares[kTokens];
  float4 tokens[2][kTokens]; // of each head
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
      shared.keys.at(row, column) = value;
      if (row == column)
        shared.key_squares[row] = value;
    });
    for_cells(queries,
              [&](int row, int column, float value) { shared.queries.at(row, column) = value; });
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

// Of 16 tokens by eight channels of the lane.
struct Decays {
  Values since, until; // from the chunk's start through the token, and after it to the end
};

// Of the cells below the diagonal.
struct DecayedProducts {
  Product keys = {}, queries = {};

  // Where no channel decays much, the decay from token j to a later token i is since(i) / since(j).
  DEVICE void add_mild(const SplitRows &decayed_query, const SplitRows &decayed_key,
                       const Rows &key, const Values &since) {
    Values inverses;
#pragma unroll
    for (int i = 0; i < 16; ++i)
      inverses[i / 8][i % 8] = ptx::reciprocal(since[i / 8][i % 8]);
    const SplitRows grown_key(key, inverses);
    multiply(keys, decayed_key, grown_key);
    multiply(queries, decayed_query, grown_key);
  }

  // Otherwise it is split at a point between the two, so that no factor exceeds 1. At level h, that
  // point is the middle of each group of 2h tokens, and the level serves the pairs that lie on both
  // its sides.
  DEVICE void add_strong(const Rows &query, const Rows &key, const Values &log_decays) {
    climb(log_decays, [&](const Values &factors, int half) {
      const SplitRows scaled_key(key, factors);
      add_level(keys, scaled_key, scaled_key, half);
      add_level(queries, SplitRows(query, factors), scaled_key, half);
    });
  }

  // The decays grow from a token's own group to the whole chunk.
  template <class AtLevel>
  static DEVICE Decays climb(const Values &log_decays, AtLevel at_level) {
    Decays own;
    Values whole;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      whole[i / 8][i % 8] = own.since[i / 8][i % 8] = ptx::exp2(log_decays[i / 8][i % 8]);
      own.until[i / 8][i % 8] = 1;
    }
#pragma unroll
    for (int half = 1; half < kTokens; half *= 2) {
      Values factors;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int side = i / 8, c = i % 8;
        const bool is_later = ((quad_index() + 8 * side) & half) != 0;
        const float other = half < 8 ? from_partner(whole[side][c], 4 * half) : whole[1 - side][c];
        factors[side][c] = is_later ? own.since[side][c] : own.until[side][c];
        if (is_later)
          own.since[side][c] *= other;
        else
          own.until[side][c] *= other;
        whole[side][c] *= half < 8 ? other : 1;
      }
      at_level(factors, half);
    }
    return own;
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
    for_cells(keys, [&](int row, int column, float value) { shared.keys.at(row, column) = value; });
    for_cells(queries, [&](int row, int column, float value) {
      if (row != column)
        shared.queries.at(row, column) = value;
    });
  }
};

DEVICE void write_tile(const LinearParams &params, char *record, int tile, const Rows &rows,
                       int channel) {
#pragma unroll
  for (int side = 0; side < 2 && channel < params.head_dim; ++side)
    reinterpret_cast<Words<4> *>(
        record +
        tile_offset(params, tile))[((quad_index() + 8 * side) * params.head_dim + channel) / 8] =
        rows[side];
}

struct RoundLogits {
  Gates::ChannelLogits<8> sides[2];

  DEVICE RoundLogits(const LinearParams &params, const Chunk &chunk, const Gates &gates,
                     int channel) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = quad_index() + 8 * side;
      sides[side] = gates.fetch_channels<8>(chunk.token(row), channel,
                                            channel < params.head_dim && chunk.has(row));
    }
  }
};

// The later rounds then wait only for L2.
DEVICE void prefetch_rows(const LinearParams &params, const Chunk &chunk, const Gates &gates) {
  const int row = lane_index() / 2, token = chunk.token(row);
  for (int channel = lane_index() % 2 * 32; channel < params.head_dim && chunk.has(row);
       channel += 64) {
    ptx::prefetch_line(row_address(params.q, token, chunk.key_head) + sizeof(u16) * channel);
    ptx::prefetch_line(row_address(params.k, token, chunk.key_head) + sizeof(u16) * channel);
    ptx::prefetch_line(gates.address_of(token, channel));
  }
}

// Quad c gets the sum of channel c over the chunk.
DEVICE float sum_over_tokens(const Values &values) {
  float sums[8];
#pragma unroll
  for (int c = 0; c < 8; ++c)
    sums[c] = values[0][c] + values[1][c];
  return sum_over_quads(sums);
}

DEVICE void form_decayed_products(WarpShared &shared, const LinearParams &params,
                                  const Chunk &chunk, const Gates &gates, char *record) {
  // In bits. The rest of a decayed key, and a grown one, must stay far inside the format's range.
  constexpr float kMildest = Format::kDtype == CUBINET_BF16 ? -80 : -2;
  PlainProducts plain;
  DecayedProducts decayed;
  RoundLogits logits(params, chunk, gates, 8 * lane_in_quad());
  prefetch_rows(params, chunk, gates);
  NOT_UNROLLED
  for (int first = 0; first < params.head_dim; first += kRoundChannels) {
    const int channel = first + 8 * lane_in_quad();
    Rows query, key;
    chunk.load(query, params.q, channel, params.head_dim);
    chunk.load(key, params.k, channel, params.head_dim);
    Values log_decays;
#pragma unroll
    for (int side = 0; side < 2; ++side)
      gates.of_channels(log_decays[side], logits.sides[side],
                        channel < params.head_dim && chunk.has(quad_index() + 8 * side));
    plain.add(query, key);
    // From the sum, since the errors of a product would build up over a long request.
    const float log_decay = sum_over_tokens(log_decays);
    if (channel < params.head_dim)
      reinterpret_cast<float *>(record + sizeof(ChunkRecord))[channel + quad_index()] =
          ptx::exp2(log_decay);
    const bool is_mild = ptx::ballot(!(log_decay >= kMildest)) == 0;
    if (!is_mild)
      decayed.add_strong(query, key, log_decays);
    const Decays decays = DecayedProducts::climb(log_decays, [](const Values &, int) {});
    logits = RoundLogits(params, chunk, gates, channel + kRoundChannels);
    ptx::sync_warp(); // or the loads would sink to the next round
    const SplitRows update(key, decays.until);
    write_tile(params, record, TILE_UPDATE, update.rounded, channel);
    write_tile(params, record, TILE_UPDATE_REST, update.rest, channel);
    const SplitRows queries(query, decays.since), keys(key, decays.since);
    write_tile(params, record, TILE_QUERIES, queries.rounded, channel);
    write_tile(params, record, TILE_QUERIES_REST, queries.rest, channel);
    write_tile(params, record, TILE_KEYS, keys.rounded, channel);
    if (is_mild)
      decayed.add_mild(queries, keys, key, decays.since);
  }
  plain.publish(shared);
  decayed.publish(shared);
}

DEVICE void write_column(u16 (&matrix)[2][kTokens * kTokens], int column,
                         const float (&values)[kTokens]) {
#pragma unroll
  for (int side = 0; side < 2; ++side)
    store_split<Format>(reinterpret_cast<uint4 *>(matrix[0])[side * kTokens + column],
                        reinterpret_cast<uint4 *>(matrix[1])[side * kTokens + column], values,
                        8 * side);
}

DEVICE void write_record(ChunkRecord &record, const WarpShared &shared,
                         const float4 (&tokens)[kTokens], int index, bool is_delta_rule,
                         float skip) {
  Column<kTokens> column;
  if (is_delta_rule)
    column.solve<true>(shared.keys, shared.queries, tokens, index, skip);
  else
    column.solve<false>(shared.keys, shared.queries, tokens, index, skip);
  write_column(record.to_output, index, column.to_output);
  write_column(record.to_update, index, column.to_update);
  record.key_factors[index] = column.from_start * tokens[index].y;
  record.query_factors[index] = column.from_start * tokens[index].z;
  if (index == kTokens - 1)
    record.decay = column.from_start;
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
  const Gates::Logits logits = gates.fetch(chunk.token(column), chunk.has(column));
  if (kChannelDecay)
    form_decayed_products(shared, params, chunk, gates, record);
  else
    form_plain_products(shared, params, chunk);
  ptx::sync_warp();
  shared.tokens[half][column] =
      factors_of_token(params, gates.of_token(logits, chunk.has(column)),
                       shared.key_squares[column], shared.query_squares[column]);
  ptx::sync_warp();
  if (half < kHeads && member < group)
    write_record(*reinterpret_cast<ChunkRecord *>(record), shared, shared.tokens[half], column,
                 kChannelDecay || params.is_delta_rule, gates.skip());
}
