// Tiles of 16-bit values in shared memory, and how four warps fill them.
//
// A tile is cut into panels of 64 channels. In a panel a row is 128 bytes, whose 16-byte chunks are
// XOR-swizzled with the row's number. That suits both matrix loads and wgmma.
#pragma once

#include "common/warp.cuh"
#include "ptx/memory.cuh"

constexpr int kPanelChannels = 64;

// The swizzle of wgmma goes by address, so their tiles start at multiples of this.
constexpr int kTileAlignment = 1024;

template <class Storage>
DEVICE Storage &aligned_for_wgmma() {
  char *memory = ptx::shared_memory();
  return *reinterpret_cast<Storage *>(memory + -ptx::shared_address(memory) % kTileAlignment);
}

template <int kRows, int kChannels>
struct PanelTile {
  static constexpr int kPanels = (kChannels - 1) / kPanelChannels + 1;
  static constexpr int kPanelBytes = kRows * 128;
  static constexpr int kBytes = kPanels * kPanelBytes;

  // Warp w fills rows w * kWarpRows on, four at a time. Lane r has the source of the r-th.
  static constexpr int kWarpRows = kRows / 4;
  static constexpr int kRounds = kWarpRows / 4;
  static_assert(kChannels % 16 == 0 && kRounds >= 1 && kWarpRows <= kWarpLanes);

  static DEVICE int source_row(int warp) { return warp * kWarpRows + lane_index() % kWarpRows; }
  static DEVICE int filled_row(int warp, int round) {
    return warp * kWarpRows + 4 * round + lane_index() / 8;
  }
  static DEVICE int filled_channel(int panel) {
    return panel * kPanelChannels + lane_index() % 8 * 8;
  }

  // Of the chunk that this lane fills.
  static DEVICE int offset(int warp, int round, int panel) {
    const int row = filled_row(warp, round % 2);
    return row * 128 + (lane_index() ^ row) % 8 * 16 + round / 2 * 1024 + panel * kPanelBytes;
  }

  static DEVICE u64 filled_source(u64 own_source, int round) {
    return from_lane(own_source, 4 * round + lane_index() / 8);
  }

  // Rows whose source is 0 become zeros, and so do the channels from `channels` on. A source
  // starts with the first of the panels.
  template <int kFirstPanel = 0, int kEndPanel = kPanels>
  static DEVICE void copy(SharedAddress tile, int warp, u64 own_source, int channels) {
    u64 sources[kRounds];
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
      sources[round] = filled_source(own_source, round);
#pragma unroll
    for (int round = 0; round < kRounds; ++round)
#pragma unroll
      for (int panel = kFirstPanel; panel < kEndPanel; ++panel)
        ptx::cp_async(tile + offset(warp, round, panel),
                      sources[round] + u64(u32(filled_channel(0))) * 2 +
                          u64(panel - kFirstPanel) * 128,
                      sources[round] != 0 && filled_channel(panel) < channels);
  }

  // The same in half the instructions, where no source is 0.
  static DEVICE void copy_all_rows(SharedAddress tile, int warp, u64 own_source, int channels) {
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const char *source = reinterpret_cast<const char *>(filled_source(own_source, round));
      const char *own = source + u64(u32(filled_channel(0))) * 2;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel)
        ptx::cp_async(tile + offset(warp, round, panel), u64(own + i64(panel) * 128),
                      filled_channel(panel) < channels);
    }
  }

  // Of any 16 bytes; a row's chunks run on through the panels.
  static DEVICE u32 place(u32 row, u32 chunk) {
    return chunk / 8 * kPanelBytes + row * 128 + (chunk ^ row) % 8 * 16;
  }

  // This lane's address for a matrix load of 16 rows by 16 channels. `tile` may be moved on by a
  // multiple of eight rows.
  static DEVICE SharedAddress slab(SharedAddress tile, int row, int channel, bool by_column) {
    const SlabPlace place = place_in_slab(by_column);
    const SharedAddress own = tile + place.row * 128 + (place.chunk ^ lane_index() % 8) * 16;
    return (own ^ channel % kPanelChannels * 2) + row * 128 +
           channel / kPanelChannels * kPanelBytes;
  }

  // What moves wgmma's descriptor of the tile on to these 16 channels.
  static DEVICE u64 to_channels(int channel) {
    return u64(channel / kPanelChannels * kPanelBytes + channel % kPanelChannels * 2) / 16;
  }
};
