// Brings K and V from the cache into shared memory, one warp and 16 tokens at a time.
#pragma once

#include "attention/schedule.cuh"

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
  // lane and a constant part that shares no bit with it. Kept apart like this, most of the
  // constant folds into the instruction. The XOR comes after the sum, which copy_async needs.
  static DEVICE SharedAddress address(SharedAddress tile, int lane_row, int lane_chunk, int row,
                                      int chunk) {
    const int place = lane_chunk ^ swizzle(lane_row) ^ chunk % 8 ^ swizzle(row);
    return ((tile + lane_row * kRowBytes) ^ place * 16) + row * kRowBytes + chunk / 8 * 128;
  }

private:
  static DEVICE int swizzle(int row) { return kRowBytes == 64 ? row >> 1 & 3 : row & 7; }
};

DEVICE float cache_scale(const CacheParams &cache, int kv_head) {
  return cache.scales ? ptx::load_constant(cache.scales + kv_head * cache.scale_head_stride) : 1.0f;
}

// One warp's part of shared memory.
template <int kRowBytes, int kStages>
struct alignas(128) Ring {
  char tiles[kStages][Tile<kRowBytes>::kBytes];
  u32 pages[kStages][kWarpLanes]; // for the rows of the tile that will next fill each stage
};

// Walks a warp's tiles of a share, across requests, ahead of the arithmetic. Lane r works out the
// address of row r, so every page size takes the same path.
//
// Loads return in order, so even a cached page id takes as long as the tiles queued before it. Ids
// are therefore copied like the tiles, a whole ring earlier, and no register waits for one.
template <int kRowBytes, int kStages, int kStepTokens>
class TileStream {
public:
  DEVICE TileStream(const AttentionParams &params, Ring<kRowBytes, kStages> &ring,
                    const Share &share, int kv_head, int warp)
      : params_(params), ring_(ring), requests_(params, share.request), request_(share.request),
        length_(requests_.length(request_)), step_token_(share.first_step * kStepTokens),
        steps_left_(share.steps), lane_token_(warp * kTileTokens + lane_index() % kTileTokens) {
    const bool keys = lane_index() < kTileTokens;
    head_ = keys ? u64(params.k.data + kv_head * params.k.head_stride)
                 : u64(params.v.data + kv_head * params.v.head_stride);
    page_table_ = keys ? params.k.page_table : params.v.page_table;
    page_stride_ = keys ? params.k.page_stride : params.v.page_stride;
    token_stride_ = keys ? params.k.token_stride : params.v.token_stride;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage)
      look_up_next(stage);
    ptx::commit_copies();
  }

  // Starts the next tile as one group of copies. The group that last filled this stage, or at
  // first the constructor's, must have been awaited.
  DEVICE void fetch(int stage) {
    if (ptx::ballot(tokens_in_page_[0] != kNoToken) != 0)
      copy_rows(stage);
    look_up_next(stage);
    ptx::commit_copies();
  }

private:
  using Layout = Tile<kRowBytes>;
  static constexpr u32 kNoToken = 0xffffffff;

  DEVICE void look_up_next(int stage) {
#pragma unroll
    for (int i = 0; i + 1 < kStages; ++i)
      tokens_in_page_[i] = tokens_in_page_[i + 1];
    tokens_in_page_[kStages - 1] = kNoToken;
    if (steps_left_ <= 0)
      return;
    --steps_left_;

    const int token = step_token_ + lane_token_;
    const u32 entry = u32(u64(u32(token)) * params_.page_reciprocal >> params_.page_shift);
    u32 *page = &ring_.pages[stage][lane_index()];
    if (token < length_) {
      tokens_in_page_[kStages - 1] = u32(token) - entry * params_.page_size;
      if (page_table_ != nullptr)
        ptx::copy_word_async(ptx::shared_address(page),
                             page_table_ + request_ * params_.page_table_stride + entry);
      else
        *page = u32(request_);
    }

    step_token_ += kStepTokens;
    if (step_token_ >= length_ && steps_left_ > 0) {
      step_token_ = 0;
      length_ = requests_.length(++request_);
    }
  }

  // Rows past the length, or on a page outside the pool, become zeros without being read.
  DEVICE void copy_rows(int stage) const {
    constexpr int kLanesPerRow = Layout::kRowChunks < 8 ? Layout::kRowChunks : 8;
    const u32 page = ring_.pages[stage][lane_index()], token = tokens_in_page_[0];
    const u64 own_row = token != kNoToken && page < params_.page_count
                            ? head_ + page * u64(page_stride_) + token * u64(token_stride_)
                            : 0;
    const u64 policy = ptx::evict_first_policy();
    const SharedAddress tile = ptx::shared_address(ring_.tiles[stage]);
    const int lane_row = lane_index() / kLanesPerRow, lane_chunk = lane_index() % kLanesPerRow;
#pragma unroll
    for (int row = 0; row < Layout::kRows; row += kWarpLanes / kLanesPerRow) {
      const u64 source = from_lane(own_row, row + lane_row);
#pragma unroll
      for (int chunk = 0; chunk < Layout::kRowChunks; chunk += kLanesPerRow)
        ptx::copy_async(Layout::address(tile, lane_row, lane_chunk, row, chunk),
                        source + u64(lane_chunk) * 16 + u64(chunk) * 16, source != 0, policy);
    }
  }

  const AttentionParams &params_;
  Ring<kRowBytes, kStages> &ring_;
  RequestReader requests_;
  int request_;
  int length_;
  int step_token_;
  int steps_left_;
  int lane_token_; // within a step

  u64 head_;
  const int *page_table_;
  i64 page_stride_;
  i64 token_stride_;
  u32 tokens_in_page_[kStages] = {}; // of this lane's row, for the tiles looked up, oldest first
};
