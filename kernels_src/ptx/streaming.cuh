// Global loads that run ahead of their use. They take no branch, and unless `present` they leave
// `value` as it is. The compiler moves them about, but not across a warp barrier.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

#define PTX_LOAD_CHUNK(name, how)                                                                  \
  DEVICE void name(uint4 &value, const void *address, bool present) {                              \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %5, 0;\n"                                         \
                 "@p ld.global" how ".v4.b32 {%0, %1, %2, %3}, [%4]; }"                            \
                 : "+r"(value.x), "+r"(value.y), "+r"(value.z), "+r"(value.w)                      \
                 : "l"(address), "r"(u32(present))                                                 \
                 : "memory");                                                                      \
  }
PTX_LOAD_CHUNK(load_ahead, "")
// Its lines are the first to leave L2.
PTX_LOAD_CHUNK(load_streaming, ".cs")
// For data that is read once: it takes no room in L1.
PTX_LOAD_CHUNK(load_once, ".L1::no_allocate")
// The same, and L2 fetches the 256 bytes around it.
PTX_LOAD_CHUNK(load_lines_once, ".L1::no_allocate.L2::256B")
#undef PTX_LOAD_CHUNK

#define PTX_LOAD_ITEM(type)                                                                        \
  DEVICE void load_ahead(u32 &value, const type *address, bool present) {                          \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global." #type " %0, [%1]; }"        \
                 : "+r"(value)                                                                     \
                 : "l"(address), "r"(u32(present))                                                 \
                 : "memory");                                                                      \
  }
PTX_LOAD_ITEM(u16)
PTX_LOAD_ITEM(u32)
#undef PTX_LOAD_ITEM

} // namespace ptx
