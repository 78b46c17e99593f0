// A stack, and a point of execution on it.
#pragma once

#include <cstddef>

#ifndef __x86_64__
#include <ucontext.h>
#endif

namespace sim {

// One that was never started stands for the calling thread's own stack.
class Fiber {
public:
  // Discards whatever was on the stack. `body` never returns.
  void start(void (*body)());

  // Suspends this fiber, which is running, until another switches back to it.
  void switch_to(Fiber &next);

private:
  static void enter();
  void finish_switch();

  void (*body_)() = nullptr;
  const void *stack_ = nullptr;
  size_t stack_bytes_ = 0;
  [[maybe_unused]] void *sanitizer_stack_ = nullptr;
#ifdef __x86_64__
  void *stack_pointer_ = nullptr;
#else
  ucontext_t context_ = {};
#endif
};

} // namespace sim
