// The producer warpgroup of the Hopper latent kernel. It fills a ring with each item's queries and
// then its keys, as 16-bit values.
//
// A step's 64 rows take two stages, of 256 channels each. The channels that only K has come with
// the first, into a ring of their own: such a tail is free again when both stages of its step are.
// Codes wait in registers, a stage ahead, and are dequantised on their way in.
//
// The includer's variant defines CACHE_FORMAT.
#pragma once

#include "attention/append/loader.cuh"
#include "attention/latent/stream.cuh"
#include "attention/sparse/rows.cuh"
#include "attention/traits.cuh"
#include "common/pipeline.cuh"
#include "ptx/prefetch.cuh"
#include "ptx/streaming.cuh"

using Cache = format::CACHE_FORMAT;

constexpr bool kUpcasts = Cache::kBits == 8 || kSparseRows;

// The registers for the codes cost the room of a stage; see sm90.cu.
constexpr int kRingStages = kUpcasts ? 4 : 5, kTailStages = 3, kHalfChannels = kValueChannels / 2;

using HalfTile = PanelTile<kStepTokens, kHalfChannels>;
using TailTile = PanelTile<kStepTokens, kKeyChannels - kValueChannels>;

struct RingStorage {
  char halves[kRingStages][HalfTile::kBytes];
  char tails[kTailStages][TailTile::kBytes];
};

// With FINE_SCALES. They come with a step's second stage.
using RingScales = float[2][kFineScales ? kStepTokens : 2];

// A thread's place in both rings.
class RingPlace : public Pipeline<kRingStages> {
public:
  DEVICE RingPlace(const RingStorage &ring, const PipelineBarriers<kRingStages> &barriers)
      : Pipeline(barriers), start_(ptx::shared_address(&ring)) {}

  DEVICE SharedAddress half() const { return start_ + stage() * HalfTile::kBytes; }

  DEVICE SharedAddress tail() const {
    return start_ + kRingStages * HalfTile::kBytes + step_ % kTailStages * TailTile::kBytes;
  }
  DEVICE int scale_stage() const { return int(step_ % 2); }
  DEVICE void end_step() { step_ = step_ == 2 * kTailStages - 1 ? 0 : step_ + 1; }

private:
  SharedAddress start_;
  u32 step_ = 0;
};

// Follows one key from step to step, with its page id read a step early.
class KeyCursor {
public:
  DEVICE KeyCursor(const AttentionParams &params, const Item &item, int row)
      : params_(params), first_entry_(item.request.first_entry),
        end_(min(item.keys.end, item.keys.begin + item.steps * kStepTokens)),
        token_(item.keys.begin + row - kStepTokens) {
    advance();
  }

  DEVICE void advance() {
    token_ += kStepTokens;
    place_ = look_up_token(params_, params_.k.page_table, first_entry_, token_, token_ < end_);
  }

  // Of its row or of that's scales; 0 past the item's end.
  DEVICE u64 address(const SparseRows *rows, bool of_scales) const {
    const u64 row = address_of_key(params_, place_, token_ < end_);
    if (kSparseRows && row != 0) {
      const StoredRow stored = row_named(*rows, row);
      return u64(of_scales ? stored.scales : stored.codes);
    }
    if (kFineScales && of_scales)
      return place_.page < params_.page_count
                 ? u64(params_.k_fine.of_tokens) + place_.offset(params_.k_fine, 0)
                 : 0;
    return row;
  }

private:
  const AttentionParams &params_;
  i64 first_entry_;
  int end_, token_;
  TokenPlace place_;
};

// kLanes adjacent lanes take a panel of a row at a time, and the step's rows in passes. Lane p of
// them knows where the row of pass p is.
template <int kLanes>
struct RowLanes {
  static constexpr int kRows = kWarpgroupThreads / kLanes, kPasses = kStepTokens / kRows;

  static DEVICE int lane() { return int(threadIdx.x % kLanes); }
  static DEVICE int row() { return int(threadIdx.x / kLanes); }
  static DEVICE int known_row() { return lane() % kPasses * kRows + row(); }

  static DEVICE const char *from(u64 address, int source) {
    return reinterpret_cast<const char *>(from_lane(address, lane_index() - lane() + source));
  }

  // Of a chunk of the thread's row in a tile. The XOR comes after the sum, which cp_async needs.
  static DEVICE u32 place(u32 tile, int pass, int panel, int chunk) {
    return ((tile + row() * 128) ^ (chunk ^ row()) % 8 * 16) + pass * kRows * 128 +
           panel * HalfTile::kPanelBytes;
  }

  // 16-bit values, or zeros unless they are `present`.
  static DEVICE void copy(SharedAddress tile, int pass, int panel, const char *source, bool present,
                          u64 policy) {
#pragma unroll
    for (int first = 0; first < 8; first += kLanes)
      ptx::cp_async<true>(place(tile, pass, panel, lane() + first),
                          u64(source + u32(16 * lane()) + 16 * i64(first)), present, policy);
  }

  // A line for each lane.
  static DEVICE void prefetch(const char *row, int first_byte, int bytes) {
    if (row != nullptr)
      ptx::prefetch_line(row + u32(min(first_byte + 128 * lane(), bytes - 1)));
  }
};

class RingLoader {
public:
  // Where it upcasts, a thread arrives once for its stores and once for its copies.
  static constexpr int kArrivals = (kUpcasts ? 2 : 1) * kWarpgroupThreads;

  DEVICE RingLoader(const AttentionParams &params, const SparseRows *rows, RingStorage &ring,
                    RingScales &scales, const PipelineBarriers<kRingStages> &barriers)
      : params_(params), sparse_(rows), storage_(ring), scales_(scales), ring_(ring, barriers) {}

  DEVICE void run(const Share &share) {
    ItemWalker items(params_, share);
#pragma unroll 1
    for (Item item; (item = items.next(params_)).steps != 0;) {
      const bool has_codes = kSparseRows ? sparse_->format.codes != 0 : kUpcasts;
      KeyCursor keys(params_, item, has_codes ? Codes::known_row() : Values::known_row());
      const ResultRow query = locate_result(params_, item, Values::known_row());
      const auto source = [&](const RowParams &rows) {
        return Values::known_row() < item.rows ? u64(row_address(rows, query.token, query.head))
                                               : 0;
      };
      copy_step(source(params_.q), source(params_.q_tail));
      if (kUpcasts && has_codes)
        upcast_keys(keys, from_lane(item.steps, 0));
      else
        copy_keys(keys, from_lane(item.steps, 0));
    }
    ptx::cp_async_commit();
    ptx::cp_async_wait<0>();
  }

private:
  using Values = RowLanes<8>;
  using Codes = RowLanes<4>; // the last two know where the scales are
  static constexpr int kPanels = HalfTile::kPanels;

  // Of half a row.
  struct InFlight {
    uint4 of_panels[kPanels], of_tail;
    u32 scales[2];
  };

  // A prefetch has no policy, and on an H200 one of unlisted rows costs a call up to 5 us.
  DEVICE u64 policy() const {
    return has_lists(params_) ? ptx::usual_policy() : ptx::evict_first_policy();
  }

  DEVICE bool has_tail() const {
    return !kSparseRows || sparse_->format.channels == kKeyChannels;
  }

  DEVICE void publish() {
    if (kUpcasts)
      ring_.publish();
    ring_.publish_copies();
  }

  DEVICE void copy_step(u64 own_row, u64 own_tail) {
    const char *rows[Values::kPasses];
#pragma unroll
    for (int pass = 0; pass < Values::kPasses; ++pass)
      rows[pass] = Values::from(own_row, pass);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      ring_.await_space();
#pragma unroll
      for (int pass = 0; pass < Values::kPasses; ++pass) {
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel)
          Values::copy(ring_.half(), pass, panel, rows[pass] + i64(half * kPanels + panel) * 128,
                       rows[pass] != nullptr, policy());
        if (half == 0) {
          const char *tail = Values::from(own_tail, pass);
          Values::copy(ring_.tail(), pass, 0, tail, tail != nullptr, policy());
        }
      }
      publish();
    }
    ring_.end_step();
  }

  DEVICE void copy_keys(KeyCursor &keys, int steps) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      const u64 row = keys.address(sparse_, false);
      keys.advance();
      copy_step(row, row != 0 && has_tail() ? row + u64(2) * kValueChannels : 0);
    }
  }

  DEVICE void upcast_keys(KeyCursor &keys, int steps) {
    InFlight codes[Codes::kPasses];
    u64 own = next_address(keys), next = kSparseRows ? next_address(keys) : 0;
#pragma unroll
    for (int pass = 0; pass < Codes::kPasses; ++pass)
      fetch(codes[pass], own, pass, 0);
#pragma unroll 1
    for (; steps > 0; --steps, ring_.end_step())
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        ring_.await_space();
        if (kSparseRows)
          copy_uncoded(own, half);
        if (half == 1) {
          own = next;
          (kSparseRows ? next : own) = next_address(keys);
        }
#pragma unroll
        for (int pass = 0; pass < Codes::kPasses; ++pass) {
          store(codes[pass], pass, half);
          fetch(codes[pass], own, pass, 1 - half);
          if (kSparseRows)
            ptx::sync_warp(); // or the loads would sink below the next pass
        }
        publish();
      }
  }

  // Listed rows are scattered, so it asks L2 for them and their scales.
  DEVICE u64 next_address(KeyCursor &keys) const {
    const u64 own = keys.address(sparse_, Codes::lane() >= Codes::kPasses);
    keys.advance();
    if (!kSparseRows)
      return own;
    prefetch_codes(own, 0);
    prefetch_codes(own, 512);
    if (own != 0 && Codes::lane() >= Codes::kPasses)
      ptx::prefetch_line(reinterpret_cast<const char *>(own));
    return own;
  }

  // Four lines of each row.
  DEVICE void prefetch_codes(u64 own, int first_byte) const {
    const RowFormat &format = sparse_->format;
#pragma unroll
    for (int pass = 0; pass < Codes::kPasses; ++pass)
      Codes::prefetch(Codes::from(own, pass), first_byte,
                      max(format.tail, format.codes) + 2 * (format.channels - format.codes));
  }

  DEVICE bool codes_last_panel() const {
    return !kSparseRows || sparse_->format.codes == kValueChannels;
  }

  // A row's 64 channels of bf16 are its tail, or else its last panel.
  DEVICE void copy_uncoded(u64 own, int half) const {
    if (half == 1 && codes_last_panel())
      return;
#pragma unroll
    for (int pass = 0; pass < Codes::kPasses; ++pass) {
      const char *row = Codes::from(own, pass);
      Codes::copy(half == 0 ? ring_.tail() : ring_.half(), pass, half * (kPanels - 1),
                  row + u32(sparse_->format.tail), row != nullptr && (half == 1 || has_tail()),
                  policy());
    }
  }

  DEVICE void fetch(InFlight &codes, u64 own, int pass, int half) const {
    const char *row = Codes::from(own, pass), *first = row + u32(16 * Codes::lane());
    codes = {};
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      if (const char *source = first + i64(half * kPanels + panel) * kPanelChannels; kSparseRows)
        ptx::load_ahead(codes.of_panels[panel], source, row != nullptr);
      else
        ptx::load_streaming(codes.of_panels[panel], source, row != nullptr);
    if (!kSparseRows && half == 0)
      ptx::load_streaming(codes.of_tail, first + kValueChannels, row != nullptr);
    if (!kSparseRows && !(kFineScales && half == 1))
      return;
    const auto *scales = reinterpret_cast<const u32 *>(Codes::from(own, Codes::kPasses + pass));
    const u32 words = kSparseRows ? u32(sparse_->format.scale_bytes) / 8 : 0;
    // NOLINTNEXTLINE(bugprone-implicit-widening-of-multiplication-result): within a row.
    ptx::load_ahead(codes.scales[0], scales + half * words, scales != nullptr);
    if (kSparseRows)
      ptx::load_ahead(codes.scales[1], scales + ((half + 1) * words - 1), scales != nullptr);
  }

  template <class Format = Cache>
  DEVICE void store_panel(SharedAddress tile, int pass, int panel, uint4 codes, float scale) const {
    const u32 offset = tile - ptx::shared_address(&storage_);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint2 eight = i == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
      auto &chunk =
          *reinterpret_cast<uint4 *>(reinterpret_cast<char *>(&storage_) +
                                     Codes::place(offset, pass, panel, 2 * Codes::lane() + i));
      if constexpr (Format::kBits == 8)
        chunk = upcast_chunk<Format>(eight);
      else
        chunk = dequantised(eight.x, eight.y, scale);
    }
  }

  DEVICE void store(const InFlight &codes, int pass, int half) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      // NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only sparse rows have groups.
      const int channel = panel * kPanelChannels + 16 * Codes::lane();
      if (half == 0 || panel < kPanels - 1 || codes_last_panel())
        store_panel(ring_.half(), pass, panel, codes.of_panels[panel],
                    kSparseRows ? scale_in_word(sparse_->format, codes.scales[panel / 2],
                                                channel >> sparse_->format.group_shift)
                                : 1);
    }
    if (!kSparseRows && half == 0)
      store_panel(ring_.tail(), pass, 0, codes.of_tail, 1);
    if (kFineScales && half == 1 && Codes::lane() == 0)
      scales_[ring_.scale_stage()][pass * Codes::kRows + Codes::row()] =
          __uint_as_float(codes.scales[0]);
  }

  const AttentionParams &params_;
  const SparseRows *sparse_;
  RingStorage &storage_;
  RingScales &scales_;
  RingPlace ring_;
};
