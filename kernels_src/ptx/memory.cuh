// Shared memory, global loads with a cache policy, and asynchronous copies between the two.
#pragma once

#include "ptx/types.cuh"

namespace ptx {

DEVICE char *shared_memory() {
  extern __shared__ __align__(128) char dynamic_shared[];
  return dynamic_shared;
}

DEVICE SharedAddress shared_address(const void *pointer) {
  return SharedAddress(__cvta_generic_to_shared(pointer));
}

// Zero, but the compiler cannot tell. An array that is indexed with it stays in local memory, where
// even a volatile one would be moved to registers and push others out.
DEVICE u32 unknown_zero() {
  u32 bytes;
  asm volatile("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes >> 31;
}

// Loads data that nothing writes while the kernel runs.
template <class T>
DEVICE T load_constant(const T *address) {
  return __ldg(address);
}

// Unlike load_constant, it is issued where it stands, and not moved down to its first use.
DEVICE u32 load_now(const int *address) {
  u32 value;
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Loads from L2, for data that an overlapping kernel wrote.
template <class T>
DEVICE T load_fresh(const T *address) {
  return __ldcg(address);
}

// Adds one to a counter in global memory, and returns what it held.
DEVICE int atom_add_one(int *counter) {
  int ticket;
  asm volatile("atom.relaxed.gpu.global.add.s32 %0, [%1], 1;"
               : "=r"(ticket)
               : "l"(counter)
               : "memory");
  return ticket;
}

// Adds one to a counter in shared memory. Only the unsigned form takes the lanes that name one
// counter together.
DEVICE void red_add_one(SharedAddress counter) {
  asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(counter) : "memory");
}

// The global address of so many bytes that are NaN in every floating-point format.
template <int kBytes>
DEVICE u64 address_of_nans() {
  struct alignas(16) Nans {
    u32 words[kBytes / 4] = {};
    __host__ __device__ constexpr Nans() {
      for (u32 &word : words)
        word = ~0U;
    }
  };
  static const Nans nans;
  return u64(&nans);
}

// A policy for data that is read once: its lines are the first to leave L2.
DEVICE u64 evict_first_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Not evict_normal: with that, blocks that load the same boxes take up to a fifth longer.
DEVICE u64 usual_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Starts a 16-byte copy. Unless `present`, it writes zeros and does not touch `source`. With
// kWholeLines, L2 fetches all 128 bytes around it.
//
// `target` must not be a sum with a term that the whole warp shares. From sm_90 on, CUDA 13.0 turns
// that into an illegal instruction when there is a policy; the cubin compiler refuses the result.
template <bool kWholeLines = false>
DEVICE void cp_async(SharedAddress target, u64 source, bool present, u64 policy) {
  if (kWholeLines)
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, absent, %3; }"
                 :
                 : "r"(target), "l"(source), "r"(u32(present)), "l"(policy)
                 : "memory");
  else
    asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, absent, %3; }"
                 :
                 : "r"(target), "l"(source), "r"(u32(present)), "l"(policy)
                 : "memory");
}

// The same, for data that other blocks will read too.
DEVICE void cp_async(SharedAddress target, u64 source, bool present) {
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
               "cp.async.cg.shared.global [%0], [%1], 16, absent; }"
               :
               : "r"(target), "l"(source), "r"(u32(present))
               : "memory");
}

// The same, for four bytes.
DEVICE void cp_async_word(SharedAddress target, u64 source, bool present) {
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0;\n"
               "cp.async.ca.shared.global [%0], [%1], 4, absent; }"
               :
               : "r"(target), "l"(source), "r"(u32(present))
               : "memory");
}

// Closes a group of the thread's copies; the group may be empty.
DEVICE void cp_async_commit() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all but the thread's newest kPending groups.
template <int kPending>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

} // namespace ptx
