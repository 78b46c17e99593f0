// tcgen05.mma and tcgen05.cp. They read their operands and write their results, in their order,
// only once some thread has waited for the mbarrier of their commit. One thread of a block starts
// them all.
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "engine/blackwell.hpp"
#include "engine/tensor_core.hpp"
#include "ptx/sm100/tcgen05.cuh"

namespace sim {
namespace {

enum class Kind : uint8_t { kCopy, k16Bits, k8Bits, kNvfp4 };

constexpr unsigned kChunkBytes = 16, kMostRows = 256;
constexpr u64 kStartField = 0x3fff;

struct Work {
  Kind kind;
  u32 d;
  u64 a, b;
  u32 how, a_scales, b_scales;
  bool adds;
  uint64_t last_fence;
};

std::vector<Work> started;
size_t ended;
const Thread *starter;

u32 field(u64 bits, int first, int count) {
  return u32(bits >> first) & ((1U << count) - 1);
}

// Of a K-major tile: with the 128-byte swizzle, or of rows of one chunk without any.
const char *chunk_of(u64 descriptor, unsigned row, unsigned chunk) {
  const u32 mode = field(descriptor, 61, 3);
  const u32 base_offset = mode == 0 ? 7 << 3 : 0; // which only shifts the pattern of a swizzle
  if ((field(descriptor, 46, 15) & ~base_offset) != 1 || (mode != 2 && (mode != 0 || chunk != 0)))
    fault("the descriptor %" PRIx64 " has a mode that is not simulated", uint64_t(descriptor));
  const u32 group = (field(descriptor, 0, 14) + row / 8 * field(descriptor, 32, 14)) * kChunkBytes;
  const u32 address = mode == 2 ? swizzled(group + row % 8 * 128 + chunk * kChunkBytes)
                                : group + row % 8 * kChunkBytes;
  const char *data = shared_at(address, kChunkBytes);
  note_async_read(address);
  return data;
}

// Each quarter of the tensor cores reads the scales in its own lanes.
u32 scales_of(u32 address, unsigned row) {
  const auto in = [&](unsigned quarter) {
    return *tensor_cells(quarter * kLanes + row % kLanes, address + row / kLanes, 1);
  };
  if (in(1) != in(0) || in(2) != in(0) || in(3) != in(0))
    fault("the scales at column %u differ between the quarters of tensor memory", address);
  return in(0);
}

template <unsigned kDepth>
void read_row(float (&values)[kDepth], const Work &work, bool of_b, unsigned row) {
  u16 codes[kChunkBytes];
  for (size_t chunk = 0; chunk < 2; ++chunk)
    memcpy(codes + 8 * chunk, chunk_of(of_b ? work.b : work.a, row, unsigned(chunk)), kChunkBytes);
  const bool is_bf16 = field(work.how, of_b ? 10 : 7, 3) == 1;
  const u32 scales = kDepth == 64 ? scales_of(of_b ? work.b_scales : work.a_scales, row) : 0;
  for (unsigned k = 0; k < kDepth; ++k)
    values[k] = kDepth == 64   ? nvfp4_value(codes, k, scales)
                : kDepth == 32 ? e4m3_value(codes[k / 2] >> k % 2 * 8)
                : is_bf16      ? bf16_value(codes[k % kChunkBytes])
                               : fp16_value(codes[k % kChunkBytes]);
}

template <unsigned kDepth>
void multiply(const Work &work) {
  static float a[kTensorLanes / 16][16][kDepth], b[kMostRows / 8][kDepth][8];
  const unsigned columns = 8 * field(work.how, 17, 6);
  for (unsigned row = 0; row < kTensorLanes; ++row)
    read_row(a[row / 16][row % 16], work, false, row);
  for (unsigned row = 0; row < columns; ++row) {
    float values[kDepth];
    read_row(values, work, true, row);
    for (unsigned k = 0; k < kDepth; ++k)
      b[row / 8][k][row % 8] = values[k];
  }
  for (unsigned lane = 0; lane < kTensorLanes; lane += 16)
    for (unsigned column = 0; column < columns; column += 8) {
      float products[16][8];
      multiply_tiles(products, a[lane / 16], b[column / 8]);
      for (unsigned row = 0; row < 16; ++row) {
        float *const sums = reinterpret_cast<float *>(tensor_cells(lane + row, work.d + column, 8));
        for (unsigned i = 0; i < 8; ++i)
          sums[i] = truncated((work.adds ? double(sums[i]) : 0) + products[row][i]);
      }
    }
}

void copy(const Work &work) {
  for (unsigned lane = 0; lane < kTensorLanes; ++lane)
    memcpy(tensor_cells(lane, work.d, 4), chunk_of(work.a, lane % kLanes, 0), kChunkBytes);
}

void land(const Transfer &commit) {
  for (; ended < commit.count; ++ended) {
    const Work &work = started[ended];
    // A fence that comes after the start does not count.
    const uint64_t last_fence = std::exchange(running->order.last_fence, work.last_fence);
    (work.kind == Kind::kCopy     ? copy
     : work.kind == Kind::k16Bits ? multiply<16>
     : work.kind == Kind::k8Bits  ? multiply<32>
                                  : multiply<64>)(work);
    running->order.last_fence = last_fence;
  }
}

// Dense, K-major and to fp32, with 128 rows. The types are fp16 or bf16; e4m3; or e2m1 with ue4m3.
bool is_simulated(const Work &work) {
  const u32 columns = 8 * field(work.how, 17, 6);
  const u32 type = work.kind == Kind::k16Bits ? field(work.how, 7, 1) : work.kind == Kind::kNvfp4;
  const u32 results = work.kind == Kind::kNvfp4 ? 0 : 1;
  return columns != 0 && columns % 16 == 0 && columns <= kMostRows &&
         work.how == (results << 4 | type << 7 | type << 10 | columns / 8 << 17 | 8 << 24);
}

void start(const char *instruction, Work work) {
  check_fenced(instruction);
  if (work.kind != Kind::kCopy && !is_simulated(work))
    fault("the instruction descriptor %x is invalid, or not simulated", work.how);
  if (starter != nullptr && starter != running)
    fault("two threads start work on the tensor cores");
  starter = running;
  note_form(instruction, work.how, work.a & ~kStartField, work.b & ~kStartField);
  work.last_fence = running->order.last_fence;
  started.push_back(work);
}

} // namespace

bool has_pending_tensor_work() {
  return ended != started.size();
}

void reset_tensor_work() {
  started.clear();
  ended = 0;
  starter = nullptr;
}

void note_form(const char *instruction, u64 how, u64 a, u64 b) {
  static const bool is_wanted = getenv("CUBINET_SIM_FORMS") != nullptr;
  static std::set<std::tuple<const char *, u64, u64, u64>> seen;
  if (is_wanted && seen.emplace(instruction, how, a, b).second)
    fprintf(stderr, "form: %s %" PRIx64 " %" PRIx64 " %" PRIx64 "\n", instruction, uint64_t(how),
            uint64_t(a), uint64_t(b));
}

} // namespace sim

namespace ptx {

using namespace sim;

void tcgen05_mma_16_bits(u32 d, u64 a, u64 b, u32 how, bool adds) {
  start("tcgen05.mma.kind::f16", {Kind::k16Bits, d, a, b, how, 0, 0, adds});
}

void tcgen05_mma_8_bits(u32 d, u64 a, u64 b, u32 how, bool adds) {
  start("tcgen05.mma.kind::f8f6f4", {Kind::k8Bits, d, a, b, how, 0, 0, adds});
}

void tcgen05_mma_nvfp4(u32 d, u64 a, u64 b, u32 how, u32 a_scales, u32 b_scales, bool adds) {
  start("tcgen05.mma.kind::mxf4nvf4", {Kind::kNvfp4, d, a, b, how, a_scales, b_scales, adds});
}

void tcgen05_cp(u32 target, u64 source) {
  start("tcgen05.cp.warpx4.32x128b", {Kind::kCopy, target, source});
}

void tcgen05_commit(SharedAddress barrier) {
  note_form("tcgen05.commit");
  const size_t count = running == starter ? started.size() : 0;
  complete_on(barrier, {.land = land, .block = running->block, .count = uint32_t(count)}, 0);
}

} // namespace ptx
