// Threads that poll between the kernels of a step and sleep when the rank is idle.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "../kernels.h"

namespace shardmesh {

// One caller at a time. The caller works too, and never waits for a thread that has not started
// on a range: a thread that lost its core delays only the range in its hands.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();
  void run(int64_t count, RangeTask task, const void* context);

 private:
  void serve();
  void work();

  const int threads_;
  RangeTask task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  alignas(64) std::atomic<int64_t> unclaimed_{0};
  alignas(64) std::atomic<int64_t> unfinished_{0};
  alignas(64) std::atomic<int> sleepers_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::vector<std::thread> helpers_;
};

}  // namespace shardmesh
