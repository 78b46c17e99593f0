// Brings K and V from the cache into shared memory, one warp and 16 tokens at a time.
#pragma once

#include "attention/decode/schedule.cuh"

constexpr int kTileTokens = 16;

// A tile is 16 rows of K followed by the same tokens' 16 rows of V. The 16-byte chunks of a row
// are XOR-swizzled so that the same chunk of any eight consecutive rows covers all banks.
template <int kRowBytes>
struct Tile {
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0);
  static constexpr int kRows = 2 * kTileTokens;
  static constexpr int kRowChunks = kRowBytes / 16;
  static constexpr int kBytes = kRows * kRowBytes;

  // The address of a chunk, with the row and the chunk each given as a part that depends on the
  // lane and a constant part that shares no bit with it. Kept apart like this, most of the constant
  // folds into the instruction. The XOR comes after the sum, which cp_async needs.
  static DEVICE SharedAddress address(SharedAddress tile, int lane_row, int lane_chunk, int row,
                                      int chunk) {
    const int place = lane_chunk ^ swizzle(lane_row) ^ chunk % 8 ^ swizzle(row);
    return ((tile + lane_row * kRowBytes) ^ place * 16) + row * kRowBytes + chunk / 8 * 128;
  }

private:
  static DEVICE int swizzle(int row) { return kRowBytes == 64 ? row >> 1 & 3 : row & 7; }
};

// One warp's part of shared memory.
template <int kRowBytes, int kStages>
struct alignas(128) Ring {
  char tiles[kStages][Tile<kRowBytes>::kBytes];
  ulonglong2 sources[kWarpLanes / 2]; // of the rows being fetched, those of each lane together
  float scales[kStages][kWarpLanes];  // of each row, if tokens have their own
};

// Walks a warp's tiles of a Walker's splits, across requests, ahead of the arithmetic. Lane r works
// out the address of row r, so every page size and layout takes the same path, and a tile may start
// at any token. Page ids are read one tile early.
//
// No row needs a test of its own. Those past the last key repeat it, and their scores are masked.
// Channels past the head dim become zeros, and so does a whole tile that has no key, or that has a
// page outside the pool; none of those is read.
template <class Format, int kHeadDim, int kStages, int kStepTokens, class Walker>
class TileStream {
  static constexpr int kRowBytes = kHeadDim * Format::kBits / 8;
  using Layout = Tile<kRowBytes>;
  static constexpr int kLanesPerRow = Layout::kRowChunks < 8 ? Layout::kRowChunks : 8;
  static constexpr int kRowsAtOnce = kWarpLanes / kLanesPerRow;
  static constexpr int kRowsPerLane = Layout::kRows / kRowsAtOnce;

public:
  DEVICE TileStream(const AttentionParams &params, Ring<kRowBytes, kStages> &ring,
                    const Walker &splits, int kv_head, int warp)
      : params_(params), ring_(ring), splits_(splits), warp_token_(warp * kTileTokens) {
    const bool keys = lane_index() < kTileTokens;
    page_table_ = keys ? params.k.page_table : params.v.page_table;
    look_up_next();
    head_ = keys ? u64(params.k.data + u32(kv_head) * u64(params.k.head_stride))
                 : u64(params.v.data + u32(kv_head) * u64(params.v.head_stride));
    page_stride_ = keys ? params.k.page_stride : params.v.page_stride;
    token_stride_ = keys ? params.k.token_stride : params.v.token_stride;
  }

  // Starts the next tile as one group of copies. A warp barrier must separate two calls.
  DEVICE void fetch(int stage) {
    const u32 unreadable = ptx::ballot(place_.page >= params_.page_count);
    lost_ = (lost_ & 1U << 31) | (2 * lost_ + u32(unreadable != 0 && token_ < end_));
    const int place = lane_index() % kRowsAtOnce * kRowsPerLane + lane_index() / kRowsAtOnce;
    reinterpret_cast<u64 *>(ring_.sources)[place] =
        head_ + place_.page * u64(page_stride_) + place_.token * u64(token_stride_);
    if (Format::kBits == 8 && params_.has_options)
      copy_scale(stage, unreadable == 0);
    // Loads return in order, so the next id goes first, not to wait for this tile.
    look_up_next();
    ptx::sync_warp();
    copy_rows(ptx::shared_address(ring_.tiles[stage]), unreadable == 0);
    ptx::cp_async_commit();
  }

  // Whether a page was outside the pool, in the tiles that were used up since the last such call.
  DEVICE bool take_loss() {
    const bool lost = lost_ >> (kStages - 1) != 0;
    lost_ %= 1U << (kStages - 1);
    return lost;
  }

private:
  DEVICE void look_up_next() {
    token_ += kStepTokens;
    if (--steps_left_ <= 0) {
      end_ = 0;
      if (!splits_.done()) {
        const Split split = splits_.next(params_);
        steps_left_ = split.steps;
        token_ = split.request.keys.begin + split.first_step * kStepTokens + warp_token_;
        end_ = split.request.keys.end;
        first_entry_ = split.request.first_entry;
      }
    }
    place_ = look_up_token(params_, page_table_, first_entry_,
                           min(token_ + lane_index() % kTileTokens, end_ - 1), token_ < end_);
  }

  DEVICE void copy_scale(int stage, bool readable) const {
    const auto copy = [&](const FineScaleParams &scales, bool own) {
      if (scales.of_tokens != nullptr && own)
        ptx::cp_async_word(ptx::shared_address(&ring_.scales[stage][lane_index()]),
                           u64(scales.of_tokens) + place_.offset(scales, int(blockIdx.y)),
                           readable);
    };
    copy(params_.k_fine, lane_index() < kTileTokens);
    copy(params_.v_fine, lane_index() >= kTileTokens);
  }

  DEVICE void copy_rows(SharedAddress tile, bool readable) const {
    constexpr int kChunkChannels = 128 / Format::kBits;
    const int lane_row = lane_index() / kLanesPerRow, lane_chunk = lane_index() % kLanesPerRow;
    const u64 policy = Walker::kReadsOnce ? ptx::evict_first_policy() : ptx::usual_policy();
    // All of them first: the hardware stalls a copy that follows a load from shared memory.
    ulonglong2 pairs[kRowsPerLane / 2];
#pragma unroll
    for (int i = 0; i < kRowsPerLane / 2; ++i)
      pairs[i] = ring_.sources[lane_row * (kRowsPerLane / 2) + i];
#pragma unroll
    for (int i = 0; i < kRowsPerLane; ++i) {
      const u64 source = (i % 2 == 0 ? pairs[i / 2].x : pairs[i / 2].y) + u64(u32(lane_chunk)) * 16;
      const int row = i * kRowsAtOnce;
      const int channels = row < kTileTokens ? params_.head_dim : params_.head_dim_v;
#pragma unroll
      for (int chunk = 0; chunk < Layout::kRowChunks; chunk += kLanesPerRow)
        ptx::cp_async<(kRowBytes < 128)>(
            Layout::address(tile, lane_row, lane_chunk, row, chunk), source + u64(chunk) * 16,
            readable && (lane_chunk + chunk) * kChunkChannels < channels, policy);
    }
  }

  const AttentionParams &params_;
  Ring<kRowBytes, kStages> &ring_;
  Walker splits_;
  int warp_token_; // within a step
  u32 lost_ = 0;   // a bit for each tile, the newest lowest; the highest stands for all older ones

  // The tile that was last looked up.
  int steps_left_ = 0; // in its split
  int token_ = 0;
  int end_ = 0;
  i64 first_entry_ = 0;
  TokenPlace place_;

  // Of K in the lower half of the warp, and of V in the upper.
  const int *page_table_;
  u64 head_;
  i64 page_stride_;
  i64 token_stride_;
};
