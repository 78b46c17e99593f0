// The asynchronous matrix products of sm_90a: c[64 x N] += a[64 x 16] * b[16 x N], by four warps.
// Each warp has 16 rows of `c`, as N / 8 fragments like those of matrix.cuh. The simulated driver
// has none of this.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

// An operand in shared memory: rows of 128 bytes, whose 16-byte chunks are XOR-swizzled with bits 7
// to 9 of their address. The next 64 columns of a transposed operand lie `panel_bytes` further on.
DEVICE u64 describe_operand(SharedAddress start, u32 panel_bytes) {
  constexpr u64 kEightRows = u64(1024 / 16) << 32, kSwizzle = u64(1) << 62;
  return kSwizzle | kEightRows | (start / 16 + (panel_bytes / 16 << 16));
}

// The reverse of load_matrices, for an operand that was in registers.
DEVICE void store_matrices(SharedAddress row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

DEVICE void store_matrices_transposed(SharedAddress row, const u32 (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
               : "memory");
}

// Comes before a group of products whose registers other instructions have used.
DEVICE void open_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void commit_products() {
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
DEVICE void await_products(float (&c)[kFragments][4]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  pin(c);
}

// clang-format off
#define PTX_FRAGMENT(i) "+f"(c[i][0]), "+f"(c[i][1]), "+f"(c[i][2]), "+f"(c[i][3])
#define PTX_SUMS_16 PTX_FRAGMENT(0), PTX_FRAGMENT(1)
#define PTX_SUMS_32 PTX_SUMS_16, PTX_FRAGMENT(2), PTX_FRAGMENT(3)
#define PTX_SUMS_64 PTX_SUMS_32, PTX_FRAGMENT(4), PTX_FRAGMENT(5), PTX_FRAGMENT(6), PTX_FRAGMENT(7)
#define PTX_SUMS_128                                                                               \
  PTX_SUMS_64, PTX_FRAGMENT(8), PTX_FRAGMENT(9), PTX_FRAGMENT(10), PTX_FRAGMENT(11),               \
  PTX_FRAGMENT(12), PTX_FRAGMENT(13), PTX_FRAGMENT(14), PTX_FRAGMENT(15)
#define PTX_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define PTX_NAMES_32 PTX_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define PTX_NAMES_64                                                                               \
  PTX_NAMES_32 ", " "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define PTX_NAMES_128                                                                              \
  PTX_NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, "     \
  "%47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define PTX_SHARED_16 "%8, %9, %10, 1, 1"
#define PTX_SHARED_32 "%16, %17, %18, 1, 1"
#define PTX_SHARED_64 "%32, %33, %34, 1, 1"
#define PTX_SHARED_128 "%64, %65, %66, 1, 1"
#define PTX_REGISTERS_16 "{%8, %9, %10, %11}, %12, %13, 1, 1, %14;"
#define PTX_REGISTERS_32 "{%16, %17, %18, %19}, %20, %21, 1, 1, %22;"
#define PTX_REGISTERS_64 "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
#define PTX_REGISTERS_128 "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;"
#define PTX_PRODUCT(columns, depth, type)                                                          \
  "wgmma.mma_async.sync.aligned.m64n" #columns "k" #depth ".f32." #type "." #type                   \
  " {" PTX_NAMES_##columns "}, "

#define PTX_DEFINE_PRODUCTS(columns, is_bf16, type)                                                \
  template <>                                                                                      \
  struct GroupProduct<columns, is_bf16> {                                                          \
    template <bool kAdds>                                                                          \
    static DEVICE void start(float (*c)[4], u64 a, u64 b) {                                        \
      asm volatile(PTX_PRODUCT(columns, 16, type) PTX_SHARED_##columns ", 0, 0;"                   \
                   : PTX_SUMS_##columns : "l"(a), "l"(b), "n"(int(kAdds)));                        \
    }                                                                                              \
    template <bool kAdds, bool kTransposed = false>                                                \
    static DEVICE void start(float (*c)[4], const u32 (&a)[4], u64 b) {                            \
      asm volatile(PTX_PRODUCT(columns, 16, type) PTX_REGISTERS_##columns                          \
                   : PTX_SUMS_##columns                                                            \
                   : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(kAdds)),          \
                     "n"(int(kTransposed)));                                                       \
    }                                                                                              \
  };

#define PTX_DEFINE_COLUMNS(columns)                                                                \
  PTX_DEFINE_PRODUCTS(columns, false, f16)                                                         \
  PTX_DEFINE_PRODUCTS(columns, true, bf16)                                                         \
  template <>                                                                                      \
  struct E4m3Product<columns> {                                                                    \
    template <bool kAdds>                                                                          \
    static DEVICE void start(float (*c)[4], u64 a, u64 b) {                                        \
      asm volatile(PTX_PRODUCT(columns, 32, e4m3) PTX_SHARED_##columns ";"                         \
                   : PTX_SUMS_##columns : "l"(a), "l"(b), "n"(int(kAdds)));                        \
    }                                                                                              \
  };
// clang-format on

// start() takes `a` from shared memory or from registers. The rows of `b` in shared memory are its
// columns or, if kTransposed, its rows. Unless kAdds, `c` is overwritten.
template <int kColumns, bool kBf16>
struct GroupProduct;

// The same, 32 codes deep. Its sums keep about 14 bits.
template <int kColumns>
struct E4m3Product;

PTX_DEFINE_COLUMNS(16)
PTX_DEFINE_COLUMNS(32)
PTX_DEFINE_COLUMNS(64)
PTX_DEFINE_COLUMNS(128)

} // namespace ptx
