// How a kernel presents itself to the table. The cubin compiler defines KERNEL_NAME and
// KERNEL_SOURCE_DIGEST.
#pragma once

#include "common/traits.h"
#include "ptx/launch.cuh"

#define KERNEL_JOIN_TOKENS(a, b) a##b
#define KERNEL_JOIN(a, b) KERNEL_JOIN_TOKENS(a, b)

// Exports the kernel's KernelTraits, given as designated initialisers, and its KernelOrigin.
#define KERNEL_TRAITS(...)                                                                         \
  extern "C" {                                                                                     \
  __constant__ KernelTraits KERNEL_JOIN(KERNEL_NAME, _traits) = {__VA_ARGS__};                     \
  __constant__ KernelOrigin KERNEL_JOIN(KERNEL_NAME, _origin) = {                                  \
      __CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10, KERNEL_SOURCE_DIGEST};              \
  }

// Exports the requests that it serves, as a struct from DECLARE_ROLE.
#define KERNEL_PROPERTIES(Properties, ...)                                                         \
  static_assert(sizeof(Properties) <= KERNEL_MAX_PROPERTIES * sizeof(KernelProperty));             \
  extern "C" {                                                                                     \
  __constant__ Properties KERNEL_JOIN(KERNEL_NAME, _properties) = {__VA_ARGS__};                   \
  }

// Opens the entry point, whose one argument is called `params`. Given more registers than it needs,
// the compiler fills them with parameters of rare paths, so each kernel states its limit.
#define KERNEL_ENTRY(Params, registers)                                                            \
  extern "C" __global__ void __maxnreg__(registers)                                                \
      KERNEL_NAME(const __grid_constant__ Params params)

// Lays this case after its `else`, if the condition is an inequality. A kernel's first instructions
// are at hand when it starts, but a miss on later ones waits behind its own loads: on an H200, that
// costs a short call up to 3 us.
#define LAID_LAST(condition) __builtin_expect(condition, 0)

// A kernel that can be the first of a call does this in all threads before it touches global
// memory, since it may have started under any kernel of the caller's (PDL). It lets the next one
// start only now, so that a combining kernel can read the call's inputs before its own wait.
DEVICE void await_previous_kernel() {
  ptx::griddep_wait();
  ptx::griddep_launch_dependents();
}
