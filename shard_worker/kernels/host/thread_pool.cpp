#include "thread_pool.h"

#include <algorithm>

#include "spin.h"

namespace shardmesh {

using namespace std::chrono_literals;

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  for (int helper = 1; helper < threads; ++helper) helpers_.emplace_back([this] { serve(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (auto& helper : helpers_) helper.join();
}

void ThreadPool::run(int64_t count, RangeTask task, const void* context) {
  if (count <= 1 || threads_ == 1) return task(context, 0, count);
  task_ = task;
  context_ = context;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  if (sleepers_ > 0) {
    { const std::lock_guard lock(mutex_); }  // a helper that is falling asleep gets there first
    wake_.notify_all();
  }
  work();
  while (!spin_until([&] { return unfinished_ == 0; }, 2ms)) std::this_thread::sleep_for(50us);
}

// Ranges shrink as the work runs out: long ones stream memory well, short ones even out the end.
void ThreadPool::work() {
  for (int64_t left = unclaimed_; left > 0;) {
    const int64_t size = std::max<int64_t>(1, left / (2 * threads_));
    if (!unclaimed_.compare_exchange_weak(left, left - size)) continue;
    // The job cannot change while this range is unfinished, so only now is it safe to read.
    task_(context_, count_ - left, count_ - left + size);
    unfinished_ -= size;
    left = unclaimed_;
  }
}

void ThreadPool::serve() {
  const auto needed = [&] { return unclaimed_ > 0 || stopping_; };
  while (!stopping_) {
    if (!spin_until(needed, 300us)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, needed);
      --sleepers_;
    }
    work();
  }
}

void run_ranges(ThreadPool& pool, int64_t count, RangeTask task, const void* context) {
  pool.run(count, task, context);
}

float* thread_scratch(int64_t floats) {
  struct alignas(64) Line {
    float values[16];
  };
  thread_local std::vector<Line> scratch;
  const size_t lines = floats / 16 + 1;
  if (scratch.size() < lines) scratch.resize(lines);
  return scratch.data()->values;
}

}  // namespace shardmesh
