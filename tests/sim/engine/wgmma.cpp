// wgmma. An MMA reads its operands in shared memory, and updates its accumulators, only at the wait
// that covers it. Each warp works out its own 16 rows.
#include "ptx/sm90/wgmma.cuh"

#include <array>
#include <utility>

#include "engine/state.hpp"
#include "engine/tensor_core.hpp"

namespace sim {
namespace {

constexpr unsigned kMostMmas = 128, kRows = 16, kChunkBytes = 16;

struct Queue {
  unsigned started, finished, open_group;
  bool is_fenced;
  Mma mmas[kMostMmas];
} queues[kMostThreads];

const auto kE4m3Values = []() noexcept {
  std::array<float, 256> values = {};
  for (u32 code = 0; code < values.size(); ++code)
    values[code] = fp16_value(u16(e4m3_as_fp16(code)));
  return values;
}();

// The 32 bytes of K that an MMA covers, of every row of `a` or column of `b`.
template <MmaType kType>
struct Operand {
  static constexpr unsigned kDepth = kType >= MmaType::kE4m3 ? 32 : 16;
  using Code = std::conditional_t<kDepth == 32, unsigned char, u16>;
  static constexpr unsigned kChunkCodes = kChunkBytes / sizeof(Code);

  static float value(Code code) {
    return kType == MmaType::kE4m3   ? kE4m3Values[code & 0xff]
           : kType == MmaType::kS8   ? float(static_cast<signed char>(code))
           : kType == MmaType::kBf16 ? bf16_value(code)
                                     : fp16_value(code);
  }

  // 16 bytes of a row of the operand in shared memory.
  static const Code *chunk(u64 descriptor, unsigned row, unsigned byte) {
    const auto field = [&](int shift) { return uint32_t(descriptor >> shift & 0x3fff) * 16; };
    if (descriptor >> 62 != 1)
      fault("only the 128-byte swizzle is simulated");
    const uint32_t address = swizzled(field(0) + row / 8 * field(32) + row % 8 * 128 +
                                      byte / 128 * field(16) + byte % 128);
    const char *data = shared_at(address, kChunkBytes);
    note_async_read(address);
    return reinterpret_cast<const Code *>(data);
  }

  static void read_a(float (&a)[kRows][kDepth], const Mma *const (&lanes)[kLanes]) {
    Code codes[kRows][kDepth];
    const unsigned first_row = thread_index.x / kLanes % 4 * kRows;
    for (unsigned i = 0; i < 2 * kRows && !lanes[0]->is_a_in_registers; ++i)
      memcpy(&codes[i / 2][i % 2 * kChunkCodes],
             chunk(lanes[0]->a, first_row + i / 2, i % 2 * kChunkBytes), kChunkBytes);
    for (unsigned i = 0; i < 4 * kLanes && lanes[0]->is_a_in_registers; ++i)
      memcpy(&codes[i / 16 + i % 2 * 8][(i % 4 / 2 * kChunkBytes + i / 4 % 4 * 4) / sizeof(Code)],
             &lanes[i / 4]->a_registers[i % 4], 4);
    for (unsigned row = 0; row < kRows; ++row)
      for (unsigned k = 0; k < kDepth; ++k)
        a[row][k] = value(codes[row][k]);
  }

  using Sum = std::conditional_t<kType == MmaType::kS8, u32, float>;

  // Eight columns, from `first` on.
  static void read_b(float (&b)[kDepth][8], const Mma &mma, unsigned first) {
    Code codes[kDepth][8];
    for (unsigned k = 0; k < kDepth && mma.is_b_transposed; ++k)
      memcpy(codes[k], chunk(mma.b, k, 2 * first), sizeof codes[k]);
    for (unsigned i = 0; i < 16 && !mma.is_b_transposed; ++i) {
      const Code *own = chunk(mma.b, first + i / 2, i % 2 * kChunkBytes);
      for (unsigned k = 0; k < kChunkCodes; ++k)
        codes[i % 2 * kChunkCodes + k][i / 2] = own[k];
    }
    for (unsigned k = 0; k < kDepth; ++k)
      for (unsigned column = 0; column < 8; ++column)
        b[k][column] = value(codes[k][column]);
  }

  static void multiply(const Mma *const (&lanes)[kLanes]) {
    float a[kRows][kDepth], b[kDepth][8];
    read_a(a, lanes);
    for (unsigned fragment = 0; fragment < lanes[0]->columns / 8; ++fragment) {
      read_b(b, *lanes[0], 8 * fragment);
      float products[kRows][8];
      multiply_tiles(products, a, b);
      for (unsigned lane = 0; lane < kLanes; ++lane)
        accumulate(static_cast<Sum(*)[4]>(lanes[lane]->c)[fragment], products, lane,
                   lanes[0]->adds);
    }
  }
};

// Each lane's operand is the number of groups that may stay pending.
void finish_mmas(void *const (&operands)[kLanes]) {
  Queue *const warp = &queues[running->number - running->number % kLanes];
  for (unsigned lane = 0; lane < kLanes; ++lane)
    if (warp[lane].started != warp->started)
      fault("the lanes of a warp have started different MMAs");
  const unsigned pending_groups = *static_cast<const unsigned *>(operands[0]);
  for (; warp->finished != warp->started; ++warp->finished) {
    const Mma *lanes[kLanes];
    for (unsigned lane = 0; lane < kLanes; ++lane)
      lanes[lane] = &warp[lane].mmas[warp->finished % kMostMmas];
    if (lanes[0]->group + pending_groups >= warp->open_group)
      break;
    // A fence that comes after the MMA has started does not count.
    const uint64_t last_fence = std::exchange(running->order.last_fence, lanes[0]->last_fence);
    (lanes[0]->type == MmaType::kE4m3   ? Operand<MmaType::kE4m3>::multiply
     : lanes[0]->type == MmaType::kS8   ? Operand<MmaType::kS8>::multiply
     : lanes[0]->type == MmaType::kBf16 ? Operand<MmaType::kBf16>::multiply
                                        : Operand<MmaType::kFp16>::multiply)(lanes);
    running->order.last_fence = last_fence;
  }
}

} // namespace

void reset_mmas(const Thread &thread) {
  Queue &queue = queues[thread.number];
  queue.started = queue.finished = queue.open_group = 0;
  queue.is_fenced = false;
}

void start_mma(const Mma &mma) {
  Queue &queue = queues[running->number];
  if (!queue.is_fenced)
    fault("a wgmma has no wgmma.fence since the last wait");
  if (queue.started - queues[running->number - running->number % kLanes].finished == kMostMmas)
    fault("more than %u MMAs have not been waited for", kMostMmas);
  Mma &own = queue.mmas[queue.started++ % kMostMmas] = mma;
  own.group = queue.open_group;
  own.last_fence = running->order.last_fence;
}

void wgmma_wait(unsigned pending_groups) {
  queues[running->number].is_fenced = false;
  meet_warp(finish_mmas, &pending_groups);
}

} // namespace sim

namespace ptx {

void wgmma_fence() {
  sim::queues[sim::running->number].is_fenced = true;
}

void wgmma_commit() {
  ++sim::queues[sim::running->number].open_group;
}

} // namespace ptx
