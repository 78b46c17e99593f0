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

  // The offset of a chunk, with the row and the chunk each given as a part that depends on the
  // lane and a constant part that shares no bit with it. Kept apart like this, most of the
  // constant folds into the instruction, and a few registers serve a whole tile.
  static DEVICE u32 offset(int lane_row, int lane_chunk, int row, int chunk) {
    const int own = lane_row * kRowBytes + (lane_chunk ^ swizzle(lane_row)) * 16;
    return u32((own ^ (chunk % 8 ^ swizzle(row)) * 16) + row * kRowBytes + chunk / 8 * 128);
  }

private:
  static DEVICE int swizzle(int row) { return kRowBytes == 64 ? row >> 1 & 3 : row & 7; }
};

DEVICE float cache_scale(const CacheParams &cache, int kv_head) {
  return cache.scales ? ptx::load_constant(cache.scales + kv_head * cache.scale_head_stride) : 1.0f;
}

// Starts the front of every request's page table on its way to L2. Issued before the lengths are
// read, it takes one trip to memory out of the chain length, page id, tile.
DEVICE void prefetch_page_table(const AttentionParams &params) {
  constexpr u32 kSectorEntries = 8;
  if (params.k.page_table == nullptr || blockIdx.x != 0 || threadIdx.x >= kWarpLanes)
    return;
  const u32 sector = (blockIdx.z * gridDim.y + blockIdx.y) * kWarpLanes + threadIdx.x;
  const u32 entry = sector / u32(params.batch) * kSectorEntries;
  if (u64(entry) * params.page_size < u64(params.max_kv_len))
    ptx::prefetch_l2(params.k.page_table + sector % u32(params.batch) * params.page_table_stride +
                     entry);
}

#ifndef X_LANES
#define X_LANES 8
#endif
// Walks a warp's tiles of a share, across requests, ahead of the arithmetic. Lane r works out the
// address of row r, so every page size takes the same path. Page ids are read one tile early.
template <int kRowBytes, int kStepTokens>
class TileStream {
public:
  DEVICE TileStream(const AttentionParams &params, const Share &share, int kv_head, int warp)
      : params_(params), request_(share.request), length_(request_length(params, share.request)),
        step_token_(share.first_step * kStepTokens), steps_left_(share.steps),
        warp_token_(warp * kTileTokens) {
    const bool keys = lane_index() < kTileTokens;
    head_ = keys ? u64(params.k.data + kv_head * params.k.head_stride)
                 : u64(params.v.data + kv_head * params.v.head_stride);
    page_table_ = keys ? params.k.page_table : params.v.page_table;
    page_stride_ = keys ? params.k.page_stride : params.v.page_stride;
    token_stride_ = keys ? params.k.token_stride : params.v.token_stride;
    look_up_page();
  }

  // Starts the next tile as one group of copies, which is empty if the warp has no such tile.
  DEVICE void fetch(SharedAddress tile) {
    if (steps_left_ > 0 && tile_token() < length_)
      copy_rows(tile);
    ptx::commit_copies();
    if (--steps_left_ <= 0)
      return;
    step_token_ += kStepTokens;
    if (step_token_ >= length_) {
      step_token_ = 0;
      length_ = request_length(params_, ++request_);
    }
    look_up_page();
  }

private:
  using Layout = Tile<kRowBytes>;
  static constexpr u32 kNoPage = 0xffffffff;

  DEVICE int tile_token() const { return step_token_ + warp_token_; }

  DEVICE void look_up_page() {
    const int token = tile_token() + lane_index() % kTileTokens;
    const u32 entry = u32(u64(u32(token)) * params_.page_reciprocal >> params_.page_shift);
    token_in_page_ = u32(token) - entry * params_.page_size;
    page_ = token < length_ ? u32(request_) : kNoPage;
    if (token < length_ && page_table_ != nullptr)
      page_ = u32(ptx::load_constant(page_table_ + request_ * params_.page_table_stride + entry));
  }

  // Rows past the length, or on a page outside the pool, become zeros without being read.
  DEVICE void copy_rows(SharedAddress tile) const {
    constexpr int kLanesPerRow = Layout::kRowChunks < X_LANES ? Layout::kRowChunks : X_LANES;
    const u64 own_row = page_ < params_.page_count
                            ? head_ + page_ * u64(page_stride_) + token_in_page_ * u64(token_stride_)
                            : 0;
    const u64 policy = ptx::evict_first_policy();
    const int lane_row = lane_index() / kLanesPerRow, lane_chunk = lane_index() % kLanesPerRow;
#pragma unroll
    for (int row = 0; row < Layout::kRows; row += kWarpLanes / kLanesPerRow) {
      const u64 source = from_lane(own_row, row + lane_row);
#pragma unroll
      for (int chunk = 0; chunk < Layout::kRowChunks; chunk += kLanesPerRow)
        ptx::copy_async(tile + Layout::offset(lane_row, lane_chunk, row, chunk),
                        source + u64(lane_chunk) * 16 + u64(chunk) * 16, source != 0, policy);
    }
  }

  const AttentionParams &params_;
  int request_;
  int length_;
  int step_token_;
  int steps_left_;
  int warp_token_;

  u64 head_;
  const int *page_table_;
  i64 page_stride_;
  i64 token_stride_;
  u32 page_;
  u32 token_in_page_;
};
