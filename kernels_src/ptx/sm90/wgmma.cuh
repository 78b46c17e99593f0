// The asynchronous MMAs of sm_90a: c[64 x N] += a[64 x 16] * b[16 x N], by four warps. Each warp
// has 16 rows of `c`, as N / 8 fragments like those of matrix.cuh.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// An operand in shared memory: rows of 128 bytes, whose 16-byte chunks are XOR-swizzled with bits 7
// to 9 of their address. The next 64 columns of a transposed operand lie `panel_bytes` further on.
DEVICE u64 wgmma_descriptor(SharedAddress start, u32 panel_bytes) {
  constexpr u64 kEightRows = u64(1024 / 16) << 32, kSwizzle = u64(1) << 62;
  return kSwizzle | kEightRows | (start / 16 + (panel_bytes / 16 << 16));
}

// The reverse of ldmatrix, for an operand that was in registers.
DEVICE void stmatrix(SharedAddress row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

DEVICE void stmatrix_trans(SharedAddress row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// Comes before a group of MMAs whose registers other instructions have used.
DEVICE void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Keeps the compiler from moving work on `c` across this point.
template <int kFragments>
DEVICE void pin(float (&c)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < kFragments; ++i)
    asm volatile("" : "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])::"memory");
}

template <int kFragments>
DEVICE void pin(u32 (&a)[kFragments][4]) {
#pragma unroll
  for (int i = 0; i < kFragments; ++i)
    asm volatile("" : "+r"(a[i][0]), "+r"(a[i][1]), "+r"(a[i][2]), "+r"(a[i][3])::"memory");
}

// Waits for all but the warp's newest kPending groups, after which `c` may be used.
template <int kPending, int kFragments>
DEVICE void wgmma_wait(float (&c)[kFragments][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(c);
}

// clang-format off
#define PTX_FRAGMENT(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define PTX_PAIR(i) PTX_FRAGMENT(i), PTX_FRAGMENT((i) + 1)
#define PTX_SUMS_16 PTX_PAIR(0)
#define PTX_SUMS_32 PTX_SUMS_16, PTX_PAIR(2)
#define PTX_SUMS_64 PTX_SUMS_32, PTX_PAIR(4), PTX_PAIR(6)
#define PTX_SUMS_80 PTX_SUMS_64, PTX_PAIR(8)
#define PTX_SUMS_96 PTX_SUMS_80, PTX_PAIR(10)
#define PTX_SUMS_128 PTX_SUMS_96, PTX_PAIR(12), PTX_PAIR(14)
#define PTX_SUMS_144 PTX_SUMS_128, PTX_PAIR(16)
#define PTX_SUMS_160 PTX_SUMS_144, PTX_PAIR(18)
#define PTX_SUMS_192 PTX_SUMS_160, PTX_PAIR(20), PTX_PAIR(22)
#define PTX_SUMS_208 PTX_SUMS_192, PTX_PAIR(24)
#define PTX_SUMS_224 PTX_SUMS_208, PTX_PAIR(26)
#define PTX_SUMS_256 PTX_SUMS_224, PTX_PAIR(28), PTX_PAIR(30)
#define PTX_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PTX_NAMES_32 PTX_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PTX_NAMES_64 PTX_NAMES_32                                                                  \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PTX_NAMES_80 PTX_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define PTX_NAMES_96 PTX_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define PTX_NAMES_128 PTX_NAMES_96                                                                 \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PTX_NAMES_144 PTX_NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define PTX_NAMES_160 PTX_NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define PTX_NAMES_192 PTX_NAMES_160                                                                \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define PTX_NAMES_208 PTX_NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define PTX_NAMES_224 PTX_NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define PTX_NAMES_256 PTX_NAMES_224                                                                \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126,"    \
  " %127"
#define PTX_PRODUCT(columns, depth, type)                                                          \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k" #depth ".f32." #type "." #type                   \
  " {" PTX_NAMES_##columns "}, "

// n0 to n6 are the numbers of the operands that follow the sums.
#define PTX_SHARED(n0, n1, n2, n3, n4, n5, n6) "%" #n0 ", %" #n1 ", %" #n2 ", 1, 1"
#define PTX_LAYOUTS(n0, n1, n2, n3, n4, n5, n6) ", 0, %" #n3 ";"
#define PTX_REGISTERS(n0, n1, n2, n3, n4, n5, n6)                                                  \
  "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", %" #n5 ", 1, 1, %" #n6 ";"

#define PTX_DEFINE_PRODUCTS(columns, is_bf16, type, numbers)                                       \
  template <>                                                                                      \
  struct Wgmma<columns, is_bf16> {                                                          \
    template <bool kAdds, bool kTransposed = false>                                                \
    static DEVICE void start(float (*c)[4], u64 a, u64 b) {                                        \
      asm volatile(PTX_PRODUCT(columns, 16, type) PTX_SHARED numbers PTX_LAYOUTS numbers           \
                   : PTX_SUMS_##columns                                                            \
                   : "l"(a), "l"(b), "n"(int(kAdds)), "n"(int(kTransposed)));                      \
    }                                                                                              \
    template <bool kAdds, bool kTransposed = false>                                                \
    static DEVICE void start(float (*c)[4], const u32 (&a)[4], u64 b) {                            \
      asm volatile(PTX_PRODUCT(columns, 16, type) PTX_REGISTERS numbers                            \
                   : PTX_SUMS_##columns                                                            \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdds)),          \
                     "n"(int(kTransposed)));                                                       \
    }                                                                                              \
  };

#define PTX_DEFINE_COLUMNS(columns, numbers)                                                       \
  PTX_DEFINE_PRODUCTS(columns, false, f16, numbers)                                                \
  PTX_DEFINE_PRODUCTS(columns, true, bf16, numbers)                                                \
  template <>                                                                                      \
  struct WgmmaE4m3<columns> {                                                                    \
    template <bool kAdds>                                                                          \
    static DEVICE void start(float (*c)[4], u64 a, u64 b) {                                        \
      asm volatile(PTX_PRODUCT(columns, 32, e4m3) PTX_SHARED numbers ";"                           \
                   : PTX_SUMS_##columns : "l"(a), "l"(b), "n"(int(kAdds)));                        \
    }                                                                                              \
  };
// clang-format on

// start() takes `a` from shared memory or from registers. The rows of `b` in shared memory are its
// columns or, if kTransposed, its rows. Unless kAdds, `c` is overwritten.
template <int kColumns, bool kBf16>
struct Wgmma;

// The same, 32 codes deep. Its sums keep about 14 bits.
template <int kColumns>
struct WgmmaE4m3;

PTX_DEFINE_COLUMNS(16, (8, 9, 10, 11, 12, 13, 14))
PTX_DEFINE_COLUMNS(32, (16, 17, 18, 19, 20, 21, 22))
PTX_DEFINE_COLUMNS(64, (32, 33, 34, 35, 36, 37, 38))
PTX_DEFINE_COLUMNS(80, (40, 41, 42, 43, 44, 45, 46))
PTX_DEFINE_COLUMNS(96, (48, 49, 50, 51, 52, 53, 54))
PTX_DEFINE_COLUMNS(128, (64, 65, 66, 67, 68, 69, 70))
PTX_DEFINE_COLUMNS(144, (72, 73, 74, 75, 76, 77, 78))
PTX_DEFINE_COLUMNS(160, (80, 81, 82, 83, 84, 85, 86))
PTX_DEFINE_COLUMNS(192, (96, 97, 98, 99, 100, 101, 102))
PTX_DEFINE_COLUMNS(208, (104, 105, 106, 107, 108, 109, 110))
PTX_DEFINE_COLUMNS(224, (112, 113, 114, 115, 116, 117, 118))
PTX_DEFINE_COLUMNS(256, (128, 129, 130, 131, 132, 133, 134))

} // namespace ptx
