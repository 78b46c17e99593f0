// What the parts of the model of Blackwell's tensor cores share.
#pragma once

#include "engine/state.hpp"
#include "ptx/arithmetic.cuh"

namespace sim {

constexpr unsigned kTensorLanes = 128;

// tensor_memory.cpp. Faults unless the block has allocated those columns.
u32 *tensor_cells(unsigned lane, unsigned first_column, unsigned count);

// Faults if the thread has passed a barrier since its last tcgen05.fence::after_thread_sync.
void check_fenced(const char *instruction);

// tcgen05_mma.cpp
bool has_pending_tensor_work();
void reset_tensor_work();

// With CUBINET_SIM_FORMS set, each different text goes to stderr once. So a test can tell whether
// a kernel uses only what other code has validated.
void note_form(const char *instruction, u64 how = 0, u64 a = 0, u64 b = 0);

inline float e4m3_value(u32 code) {
  return fp16_value(u16(e4m3_as_fp16(code & 0xff)));
}

// Code `index` of the bytes, low half first, times its unsigned e4m3 scale.
inline float nvfp4_value(const void *codes, unsigned index, u32 four_scales) {
  static constexpr float kSizes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
  const unsigned code = static_cast<const unsigned char *>(codes)[index / 2] >> index % 2 * 4;
  const u32 scale = four_scales >> index / 16 * 8;
  if (scale & 0x80)
    fault("a block scale has its top bit set");
  return (code & 8 ? -kSizes[code & 7] : kSizes[code & 7]) * e4m3_value(scale);
}

} // namespace sim
