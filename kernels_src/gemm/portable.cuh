// What the portable tiled kernels share. Each warp has 32 channels of all the block's tokens, with
// the weights as the wide operand.
//
// Shared memory holds a ring of stages that the whole block fills. One barrier a step, after each
// thread's wait for its own copies, publishes a stage and frees the one before; the first publishes
// the channels' factors too. After a last barrier, each warp turns its sums around in a part of the
// ring that is its own, between warp barriers. With a gate those are block barriers, and two warps
// share the results that their sums make.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/tiles.cuh"

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kWarpChannels = 32;
constexpr int kChannels = kWarps * kWarpChannels;
constexpr int kWarpStrips = kWarpChannels / STRIP_CHANNELS;
constexpr int kRowBytes = 128;

// Rows of 128 bytes, with their 16-byte chunks XOR-swizzled. kSpread is 1 for matrix loads, and 2
// for loads of 8 bytes a lane.
template <int kRows, int kSpread = 1>
struct alignas(128) RowTile {
  char bytes[kRows * kRowBytes];

  static DEVICE int offset(int row, int chunk) {
    return row * kRowBytes + (chunk ^ row * kSpread % 8) * 16;
  }

  // Of 16 rows by 32 bytes, from `row` and step * 32 on; see place_in_slab.
  DEVICE void load(u32 (&matrices)[4], int row, int step, bool by_column) const {
    const SlabPlace place = place_in_slab(by_column);
    ptx::ldmatrix(matrices, ptx::shared_address(bytes) + row * kRowBytes +
                                offset(place.row, 2 * step + place.chunk));
  }

  // Starts to copy the tile at `first_row` and `first_byte` of a matrix of `rows` by `width` bytes.
  // What lies outside becomes zeros.
  DEVICE void fetch(const MatrixParams &matrix, int rows, int width, int first_row,
                    int first_byte) {
    constexpr int kRowsAtOnce = kThreads / 8;
    const int own_row = int(threadIdx.x) / 8, chunk = int(threadIdx.x) % 8;
    const int byte = first_byte + 16 * chunk, rows_left = rows - first_row - own_row;
    const SharedAddress target = ptx::shared_address(bytes) + offset(own_row, chunk);
    const u64 source = u64(matrix.data + (first_row + own_row) * matrix.stride + byte);
    if ((u64(matrix.data) | u64(matrix.stride | width)) % 16 == 0) {
#pragma unroll
      for (int row = 0; row < kRows; row += kRowsAtOnce)
        ptx::cp_async(target + row * kRowBytes, source + row * matrix.stride,
                      row < rows_left && byte < width);
      return;
    }
#pragma unroll 1
    for (int row = 0; row < kRows; row += kRowsAtOnce)
#pragma unroll
      for (int i = 0; i < 16; i += 4)
        ptx::cp_async_word(target + row * kRowBytes + i, source + row * matrix.stride + i,
                           row < rows_left && byte + i < width);
  }
};

// A tile of unpacked weights.
struct WeightTile {
  RowTile<kChannels / 2> halves[2];

  DEVICE void fetch(const GemmParams &params, const Tile &tile, int width, int first_byte) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Channel first = channel_of_tile<kChannels>(params, tile.channel, half * kChannels / 2);
      halves[half].fetch(weights_of(params, first.side), params.n, width, first.index, first_byte);
    }
  }

  // The operands of a warp's strips, for 32 bytes of each row.
  DEVICE void load(u32 (&w)[kWarpStrips][4], int warp, int step) const {
#pragma unroll
    for (int strip = 0; strip < kWarpStrips; ++strip)
      halves[warp / 2].load(w[strip], warp % 2 * kWarpChannels + strip * STRIP_CHANNELS, step,
                            true);
  }
};

// Fetches a tile's x. In a grouped GEMM its rows lie apart, and are made of aligned 16 bytes.
template <int kTokens>
class TokenRows {
public:
  DEVICE explicit TokenRows(const GemmParams &params) {
#pragma unroll
    for (int i = 0; i < kOwn && kGrouped; ++i)
      rows_[i] = row_of_x(params, token_of(i));
  }

  template <class Target>
  DEVICE void fetch(Target &target, const MatrixParams &x, int m, int width, int first_token,
                    int first_byte) const {
    if (!kGrouped)
      return target.fetch(x, m, width, first_token, first_byte);
    const int chunk = int(threadIdx.x) % 8, byte = first_byte + 16 * chunk;
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      ptx::cp_async(ptx::shared_address(target.bytes) + target.offset(token_of(i), chunk),
                    u64(x.data) + u64(rows_[i] * x.stride + byte), token_of(i) < m && byte < width);
  }

private:
  static constexpr int kOwn = kTokens / (kThreads / 8);

  static DEVICE int token_of(int i) {
    return int(threadIdx.x) / 8 + i * (kThreads / 8);
  }

  int rows_[kOwn];
};

template <class Stage>
struct TiledStorage {
  // As many as fit the 99 KB of the smallest targets, up to four.
  static constexpr int kFit =
      (99 * 1024 - kChannels * int(sizeof(EpilogueTerms))) / int(sizeof(Stage));
  static constexpr int kStages = kFit < 4 ? kFit : 4;

  union {
    Stage stages[kStages];
    float sums[kWarps][16][kWarpChannels + 4];
  };
  EpilogueTerms epilogue_terms[kChannels];
};

// Finds the block's tile, and waits for the previous kernel.
template <bool kPacked, int kTokens>
DEVICE Tile start_tile(const GemmParams &params) {
  const Tile tile = locate_tile(params.tiles, blockIdx.x, kTokens, kChannels >> params.is_gated);
  prefetch_tile<kPacked, kChannels>(params, tile.channel);
  await_operands();
  return tile;
}

// Calls fetch(stage, step) ahead of multiply(stage, step), for the steps from `first` up to `end`.
template <class Storage, class Fetch, class Multiply>
DEVICE void run_ring(Storage &shared, const GemmParams &params, const Tile &tile, int first,
                     int end, Fetch fetch, Multiply multiply) {
  constexpr int kStages = Storage::kStages;
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    if (first + i < end)
      fetch(shared.stages[i], first + i);
    ptx::cp_async_commit();
  }
  shared.epilogue_terms[threadIdx.x] =
      EpilogueInputs(params, channel_of_tile<kChannels>(params, tile.channel, int(threadIdx.x)))
          .terms(params);
#pragma unroll 1
  for (int step = first, free = kStages - 1; step < end; ++step) {
    ptx::cp_async_wait<kStages - 2>();
    ptx::sync_block();
    if (step + kStages - 1 < end)
      fetch(shared.stages[free], step + kStages - 1);
    ptx::cp_async_commit();
    free = free + 1 == kStages ? 0 : free + 1;
    multiply(shared.stages[free], step);
  }
  ptx::sync_block();
}

// 16 tokens, whose sums the warps have laid out. Cells outside y are dropped.
template <class Storage>
DEVICE void deliver_rows(const Storage &shared, const GemmParams &params, Tile first, int warp) {
  constexpr int kRowCells = kWarpChannels / 4, kToUps = kWarps / 2;
  const int own = lane_index() % kRowCells * 4;
  const Channel channel =
      channel_of_tile<kChannels>(params, first.channel, warp * kWarpChannels + own);
  const bool pairs_sides = params.is_gated && params.out.partials == nullptr;
  const int rows = min(params.m - first.token, 16), shift = int(pairs_sides);
  const auto cell = [&](int of_warp, int row) {
    return *reinterpret_cast<const float4 *>(&shared.sums[of_warp][row][own]);
  };
  const auto sums = [&](int of_warp, int row) {
    return sums_of_cells<1>({cell(of_warp, row)},
                            &shared.epilogue_terms[of_warp * kWarpChannels + own]);
  };
  const int gates = warp - channel.side * kToUps;
#pragma unroll 1
  for (int row = (lane_index() / kRowCells << shift) + (channel.side & shift);
       row < rows && channel.index < params.n; row += kWarpLanes / kRowCells << shift)
    if (params.out.partials != nullptr)
      *partial_cell(params, blockIdx.y, first.token + row, channel) = cell(warp, row);
    else
      store_cell(params, first.token + row, channel.index, sums(gates, row),
                 sums(gates + shift * kToUps, row));
}

template <class Storage, int kColumns>
DEVICE void deliver_tile(Storage &shared, const GemmParams &params, const Tile &tile, int warp,
                         const float (&sums)[kWarpStrips][kColumns][4]) {
  static_assert(8 * kColumns * kChannels <= MOST_PORTABLE_TILE);
  const auto sync = [&] { params.is_gated ? ptx::sync_block() : ptx::sync_warp(); };
#pragma unroll 1
  for (int first = 0; first < min(8 * kColumns, params.m - tile.token); first += 16) {
#pragma unroll
    for (int column = 0; column < kColumns; column += 2)
      if (8 * column == first)
#pragma unroll
        for (int i = 0; i < 8 * kWarpStrips; ++i)
          shared.sums[warp][i % 8 / 4 * 8 + 2 * lane_in_quad() + i % 2]
                     [i / 8 * STRIP_CHANNELS + i % 4 / 2 * 8 + quad_index()] =
              sums[i / 8][column + i % 8 / 4][i % 4];
    sync();
    deliver_rows(shared, params, {tile.token + first, tile.channel}, warp);
    sync();
  }
}
