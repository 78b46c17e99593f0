// The asynchronous MMAs of int8: as in wgmma.cuh, but 32 values deep. The sums are signed, and
// wrap.
#pragma once

#include "ptx/sm90/wgmma.cuh"

namespace ptx {

template <int kPending, int kFragments>
DEVICE void wgmma_wait(u32 (&c)[kFragments][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(c);
}

template <int kColumns>
struct WgmmaS8;

// clang-format off
#undef PTX_FRAGMENT
#define PTX_FRAGMENT(i) "+r"(c[i][0]), "+r"(c[i][1]), "+r"(c[i][2]), "+r"(c[i][3])
#define PTX_DEFINE_S8(columns, operands)                                                           \
  template <>                                                                                      \
  struct WgmmaS8<columns> {                                                                        \
    template <bool kAdds>                                                                          \
    static DEVICE void start(u32 (*c)[4], u64 a, u64 b) {                                          \
      asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.s32.s8.s8"                    \
                   " {" PTX_NAMES_##columns "}, " operands ";"                                     \
                   : PTX_SUMS_##columns : "l"(a), "l"(b), "n"(int(kAdds)));                        \
    }                                                                                              \
  };
PTX_DEFINE_S8(16, "%8, %9, %10")
PTX_DEFINE_S8(32, "%16, %17, %18")
PTX_DEFINE_S8(64, "%32, %33, %34")
PTX_DEFINE_S8(128, "%64, %65, %66")
PTX_DEFINE_S8(192, "%96, %97, %98")
PTX_DEFINE_S8(256, "%128, %129, %130")
#undef PTX_DEFINE_S8
// clang-format on

} // namespace ptx
