// The main loop of the kernels for sm_100a and sm_103a. They have the tiles, the loads and the
// epilogue of the portable ones (portable.cuh). The weights are the MMA's A, so a thread's lane of
// tensor memory is its channel, and the columns are tokens. Two blocks share an SM, and hide each
// other's epilogues.
//
// In each step, a thread waits for its own copies and may rewrite them. A barrier publishes the
// stage, and thread 0 starts its MMAs. All then wait for those of the step before, at one of two
// mbarriers, and refill that step's stage.
//
// A variant defines TOKENS.
#pragma once

#include "gemm/portable.cuh"
#include "ptx/sm100/tcgen05.cuh"
#include "ptx/sm90/barriers.cuh"

constexpr int kBackend = 100, kBlocksPerSm = 2;
constexpr int kSwizzleBytes = 8 * kRowBytes, kMmaBytes = 32, kStepMmas = kRowBytes / kMmaBytes;

using TokenSums = float[TOKENS / 32][32];

// A tile in shared memory, whose groups of eight rows are so many bytes apart.
DEVICE u64 describe_rows(const void *start, u32 group_bytes) {
  constexpr u64 kVersion = u64(1) << 46;
  return kVersion | u64(group_bytes / 16) << 32 | ptx::shared_address(start) / 16 % (1 << 14);
}

// One MMA's part of a RowTile.
DEVICE u64 describe_operand(const void *tile, int mma) {
  constexpr u64 kSwizzled128 = u64(2) << 61;
  return (describe_rows(tile, kSwizzleBytes) | kSwizzled128) + u32(mma * kMmaBytes / 16);
}

// The type is that of both operands, as the kind of MMA numbers it.
DEVICE constexpr u32 describe_mma(u32 type, bool has_scales) {
  constexpr u32 kFp32Results = 1 << 4;
  return (has_scales ? 0 : kFp32Results) | type << 7 | type << 10 | TOKENS / 8 << 17 |
         kChannels / 16 << 24;
}

struct Nothing {};

// The ring uses kColumns of tensor memory. A `Slow` stays until the step after next has begun.
template <class Stage, int kColumns, class Slow = Nothing>
class TensorRing {
  static constexpr int kFit = 108 * 1024 / int(sizeof(Stage));
  static_assert(sizeof(Stage) % kSwizzleBytes == 0);

public:
  static constexpr int kStages = kFit < 6 ? kFit : 6;

  struct Storage {
    union {
      Stage stages[kStages];
      float sums[kWarps][16][kWarpChannels + 4];
    };
    EpilogueTerms epilogue_terms[kChannels];
    Slow slow[kStages + 1];
    u64 ended[2];
    u32 tensor_memory;
  };

  static constexpr int kSharedBytes = sizeof(Storage) + kSwizzleBytes;

  DEVICE TensorRing(const GemmParams &params, const Tile &tile)
      : params_(params), tile_(tile), warp_(find_warp_index()), shared_(aligned_storage()) {
    if (warp_ == 0) {
      ptx::tcgen05_alloc(ptx::shared_address(&shared_.tensor_memory), kColumns);
      ptx::tcgen05_relinquish();
    }
    if (threadIdx.x < 2)
      ptx::mbarrier_init(ended(int(threadIdx.x)), 1);
  }

  // Once run() has begun a step.
  DEVICE u32 column(int number) const { return shared_.tensor_memory + u32(number); }

  DEVICE Slow &slow(int step) const { return shared_.slow[u32(step) % (kStages + 1)]; }

  // Calls fetch(stage, step), rewrite(stage), in thread 0 multiply(stage, step), and once those
  // MMAs have ended use(step).
  template <class Fetch, class Rewrite, class Multiply, class Use>
  DEVICE void run(int steps, Fetch fetch, Rewrite rewrite, Multiply multiply, Use use) const {
#pragma unroll 1
    for (int step = 0; step < kStages - 1; ++step) {
      if (step < steps)
        fetch(stage(step), step);
      ptx::cp_async_commit();
    }
    shared_.epilogue_terms[threadIdx.x] =
        EpilogueInputs(params_,
                       channel_of_tile<kChannels>(params_, tile_.channel, int(threadIdx.x)))
            .terms(params_);
#pragma unroll 1
    for (int step = 0; step <= steps; ++step) {
      if (step < steps) {
        ptx::cp_async_wait<kStages - 2>();
        rewrite(stage(step));
        ptx::fence_proxy_async();
        sync();
        if (threadIdx.x == 0) {
          multiply(stage(step), step);
          ptx::tcgen05_commit(ended(step));
        }
        ptx::sync_warp();
      }
      if (step > 0)
        await(step - 1);
      if (step + kStages - 1 < steps)
        fetch(stage(step + kStages - 1), step + kStages - 1);
      ptx::cp_async_commit();
      if (step > 0)
        use(step - 1);
    }
  }

  DEVICE void read(float (&values)[32], int first_column) const {
    ptx::tcgen05_ld(values, column(first_column) + u32(warp_ * kWarpLanes << 16));
  }

  // For a kernel whose MMAs have added all steps in the first columns.
  DEVICE void deliver(float factor = 1) const {
    TokenSums sums;
#pragma unroll
    for (int part = 0; part < TOKENS / 32; ++part) {
      read(sums[part], 32 * part);
#pragma unroll
      for (float &sum : sums[part])
        sum *= factor;
    }
    deliver(sums);
  }

  DEVICE void deliver(const TokenSums &sums) const {
    sync();
    if (warp_ == 0)
      ptx::tcgen05_dealloc(column(0), kColumns);
    ptx::tcgen05_fence_before();
    const auto meet = [&] { params_.is_gated ? ptx::sync_block() : ptx::sync_warp(); };
#pragma unroll 1
    for (int first = 0; first < min(TOKENS, params_.m - tile_.token); first += 16) {
#pragma unroll
      for (int token = 0; token < TOKENS; ++token)
        if (token / 16 * 16 == first)
          shared_.sums[warp_][token % 16][lane_index()] = sums[token / 32][token % 32];
      meet();
      deliver_rows(shared_, params_, {tile_.token + first, tile_.channel}, warp_);
      meet();
    }
  }

private:
  static DEVICE Storage &aligned_storage() {
    char *const start = ptx::shared_memory();
    return *reinterpret_cast<Storage *>(start + -ptx::shared_address(start) % kSwizzleBytes);
  }

  DEVICE Stage &stage(int step) const {
    return shared_.stages[u32(step) % kStages];
  }
  DEVICE SharedAddress ended(int step) const {
    return ptx::shared_address(&shared_.ended[step & 1]);
  }

  static DEVICE void sync() {
    ptx::tcgen05_fence_before();
    ptx::sync_block();
    ptx::tcgen05_fence_after();
  }

  DEVICE void await(int step) const {
    ptx::mbarrier_wait(ended(step), u32(step) / 2 % 2);
    ptx::sync_warp();
    ptx::tcgen05_fence_after();
  }

  const GemmParams &params_;
  Tile tile_;
  int warp_;
  Storage &shared_;
};

// A stage of 128 bytes of each row.
struct PlainStage {
  WeightTile w;
  RowTile<TOKENS> x;
};

template <class Format>
DEVICE void multiply_16_bits(u32 sums, const PlainStage &stage, bool adds) {
#pragma unroll
  for (int i = 0; i < kStepMmas; ++i)
    ptx::tcgen05_mma_16_bits(sums, describe_operand(&stage.w, i), describe_operand(&stage.x, i),
                             describe_mma(Format::kDtype == CUBINET_BF16, false), adds || i > 0);
}

#define TENSOR_RING_TRAITS(Ring)                                                                   \
  KERNEL_TRAITS(.op = GEMM_OPERATOR, .role = GEMM_OPERATOR, .backend = kBackend,                   \
                .params_bytes = sizeof(EntryParams), .threads = kThreads,                          \
                .shared_bytes = Ring::kSharedBytes, .blocks_per_sm = kBlocksPerSm,                 \
                .is_dependent_launch = true)
