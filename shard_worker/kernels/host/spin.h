// Short waits. Kernels follow each other within microseconds, far less than a wake-up costs.
#pragma once

#include <sched.h>

#include <chrono>

namespace shardmesh {

// Polls until `done` or for `limit`, and says which. It gives way to any other runnable thread,
// which may be the one that it waits for.
template <typename Condition>
bool spin_until(const Condition& done, std::chrono::microseconds limit) {
  if (done()) return true;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  do {
    for (int poll = 0; poll < 256; ++poll) {
      if (done()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
    sched_yield();
  } while (std::chrono::steady_clock::now() < deadline);
  return done();
}

}  // namespace shardmesh
