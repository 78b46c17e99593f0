#include "engine/fiber.hpp"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef __x86_64__
// swapcontext makes a system call, and a warp switches 31 times for each matrix instruction.
extern "C" void sim_swap_stacks(void **save, void *restore);
asm(".pushsection .text\n"
    ".hidden sim_swap_stacks\n"
    ".globl sim_swap_stacks\n"
    "sim_swap_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n"
    ".popsection");
#endif

namespace sim {
namespace {

constexpr size_t kStackBytes = 128 << 10;
constexpr size_t kFenceBytes = 64 << 10;

Fiber *leaving, *arriving;

char *map_stack() {
  void *block = mmap(nullptr, kFenceBytes + kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (block == MAP_FAILED || mprotect(block, kFenceBytes, PROT_NONE) != 0) {
    perror("simulated GPU: no memory for a thread's stack");
    abort();
  }
  return static_cast<char *>(block) + kFenceBytes;
}

} // namespace

void Fiber::start(void (*body)()) {
  if (stack_ == nullptr) {
    // Tops at the same offset in a page would all compete for the same few cache lines.
    static size_t stagger;
    stack_ = map_stack();
    stack_bytes_ = kStackBytes - stagger++ % 32 * 1088;
  }
  body_ = body;
  char *bottom = static_cast<char *>(const_cast<void *>(stack_));
#ifdef __SANITIZE_ADDRESS__
  ASAN_UNPOISON_MEMORY_REGION(bottom, stack_bytes_);
#endif
#ifdef __x86_64__
  // Six registers, where to return, and the null return address of `enter` itself.
  void (*const frame[8])() = {nullptr, nullptr, nullptr, nullptr, nullptr, nullptr, enter};
  stack_pointer_ = memcpy(bottom + stack_bytes_ - sizeof frame, frame, sizeof frame);
#else
  getcontext(&context_);
  context_.uc_stack = {bottom, 0, stack_bytes_};
  makecontext(&context_, enter, 0);
#endif
}

void Fiber::switch_to(Fiber &next) {
  leaving = this;
  arriving = &next;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&sanitizer_stack_, next.stack_, next.stack_bytes_);
#endif
#ifdef __x86_64__
  sim_swap_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  finish_switch();
}

void Fiber::finish_switch() {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(sanitizer_stack_, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

void Fiber::enter() {
  arriving->finish_switch();
  arriving->body_();
}

} // namespace sim
