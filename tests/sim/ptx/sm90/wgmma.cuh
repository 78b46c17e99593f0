#pragma once

#include "ptx/matrix.cuh"

namespace sim {

enum class MmaType { kFp16, kBf16, kE4m3, kS8 };

// One thread's part of a wgmma.
struct Mma {
  void *c;  // fragments of float, or for kS8 of u32
  u64 a, b; // descriptors
  u32 a_registers[4];
  unsigned columns;
  MmaType type;
  bool adds, is_a_in_registers, is_b_transposed;
  unsigned group;
  u64 last_fence;
};

void start_mma(const Mma &mma);
void wgmma_wait(unsigned pending_groups);

template <int kColumns, MmaType kType>
struct Wgmma {
  template <bool kAdds, bool kTransposed = false>
  static void start(void *c, u64 a, u64 b) {
    start_mma({c, a, b, {}, kColumns, kType, kAdds, false, kTransposed});
  }

  template <bool kAdds, bool kTransposed = false>
  static void start(float (*c)[4], const u32 (&a)[4], u64 b) {
    start_mma({c, 0, b, {a[0], a[1], a[2], a[3]}, kColumns, kType, kAdds, true, kTransposed});
  }
};

} // namespace sim

namespace ptx {

// The fields, as the PTX manual lays them out: start, leading offset, stride and swizzle.
inline u64 wgmma_descriptor(SharedAddress start, u32 panel_bytes) {
  return start >> 4 | u64(panel_bytes >> 4) << 16 | u64(1024 >> 4) << 32 | u64(1) << 62;
}

void stmatrix(SharedAddress row, const u32 (&m)[4]);

inline void stmatrix_trans(SharedAddress row, const u32 (&m)[4]) {
  stmatrix(row, {movmatrix(m[0]), movmatrix(m[1]), movmatrix(m[2]), movmatrix(m[3])});
}

void wgmma_fence();
void wgmma_commit();

template <class Registers>
void pin(Registers & /*registers*/) {}

template <int kPending, int kFragments>
void wgmma_wait(float (&/*c*/)[kFragments][4]) {
  sim::wgmma_wait(kPending);
}

template <int kColumns, bool kBf16>
using Wgmma = sim::Wgmma<kColumns, kBf16 ? sim::MmaType::kBf16 : sim::MmaType::kFp16>;

template <int kColumns>
using WgmmaE4m3 = sim::Wgmma<kColumns, sim::MmaType::kE4m3>;

} // namespace ptx
