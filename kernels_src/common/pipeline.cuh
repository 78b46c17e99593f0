// A ring of buffers in shared memory between warps that fill them and warps that use them.
#pragma once

#include "common/warp.cuh"
#include "ptx/memory.cuh"
#include "ptx/sm90/barriers.cuh"

template <int kStages>
struct PipelineBarriers {
  u64 full[kStages];
  u64 empty[kStages];

  // Both count threads.
  DEVICE void create(int fillers, int users) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      ptx::mbarrier_init(ptx::shared_address(&full[stage]), fillers);
      ptx::mbarrier_init(ptx::shared_address(&empty[stage]), users);
    }
  }
};

// One thread's place in the ring.
template <int kStages>
class Pipeline {
public:
  DEVICE explicit Pipeline(const PipelineBarriers<kStages> &barriers)
      : start_(ptx::shared_address(&barriers)) {}

  DEVICE int stage() const { return stage_; }

  // In a ring of twice the stages, which moves with this one.
  DEVICE int double_stage() const { return stage_ + kStages * int(parity_); }

  DEVICE void await_space() const { ptx::mbarrier_wait(empty(), parity_ ^ 1); }
  DEVICE void await_data() const { ptx::mbarrier_wait(full(), parity_); }

  // What this thread has stored.
  DEVICE void publish() const { ptx::mbarrier_arrive(full()); }

  // What this thread is copying, once it has landed. Moves on.
  DEVICE void publish_copies() {
    ptx::cp_async_mbarrier_arrive(full());
    advance();
  }

  // Moves on.
  DEVICE void release() {
    ptx::mbarrier_arrive(empty());
    advance();
  }

  // All threads may agree to use only the first `depth` stages.
  DEVICE void advance(int stages = 1, int depth = kStages) {
    const bool wraps = stage_ + stages >= depth;
    stage_ += wraps ? stages - depth : stages;
    parity_ ^= u32(wraps);
  }

  DEVICE SharedAddress full() const { return start_ + 8 * stage_; }
  DEVICE SharedAddress empty() const { return full() + 8 * kStages; }

private:
  SharedAddress start_;
  int stage_ = 0;
  u32 parity_ = 0;
};
