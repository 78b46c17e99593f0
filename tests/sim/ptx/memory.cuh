#pragma once

#include "ptx/types.cuh"

namespace ptx {

inline char *shared_memory() {
  return sim::shared_at(0, 0);
}

inline SharedAddress shared_address(const void *pointer) {
  return SharedAddress(static_cast<const char *>(pointer) - shared_memory());
}

inline u32 unknown_zero() {
  return 0;
}

template <class T>
T load_constant(const T *address) {
  sim::check_global(address, sizeof(T));
  return *address;
}

inline u32 load_now(const int *address) {
  return u32(load_constant(address));
}

template <class T>
T load_fresh(const T *address) {
  sim::check_previous_kernel_awaited();
  return load_constant(address);
}

inline int atom_add_one(int *counter) {
  sim::check_previous_kernel_awaited();
  sim::check_global(counter, sizeof *counter);
  return (*counter)++;
}

inline void red_add_one(SharedAddress counter) {
  ++*reinterpret_cast<int *>(sim::shared_at(counter, sizeof(int)));
}

template <int kBytes>
u64 address_of_nans() {
  static_assert(kBytes <= sim::kNanBytes);
  return reinterpret_cast<u64>(sim::nans());
}

inline u64 evict_first_policy() {
  return 0;
}

inline u64 usual_policy() {
  return 0;
}

template <bool kWholeLines = false>
void cp_async(SharedAddress target, u64 source, bool present, u64 /*policy*/ = 0) {
  sim::start_copy(target, reinterpret_cast<const void *>(source), present, 16);
}

inline void cp_async_word(SharedAddress target, u64 source, bool present) {
  sim::start_copy(target, reinterpret_cast<const void *>(source), present, 4);
}

using sim::cp_async_commit;

template <int kPending>
void cp_async_wait() {
  sim::cp_async_wait(kPending);
}

} // namespace ptx
