// Zeroed memory for packed weights. Matrices lie end to end, in the order of their use, so that
// even small ones get huge pages.
//
// With a file, the same calls of `take` give the same bytes of it in any process.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "../weights.h"

namespace shardmesh {

class WeightArena {
 public:
  static constexpr int64_t kHugePage = 2 << 20;  // a file's first one is left to its owner

  void use_file(int descriptor, bool is_filled) { file_ = descriptor, is_filled_ = is_filled; }

  std::shared_ptr<char> take(int64_t bytes) {
    bytes = round_up(bytes, 64);
    if (!region_ || used_ + bytes > size_) map_region(std::max(bytes, kRegionBytes));
    if (file_ >= 0) extend(used_ + bytes);
    used_ += bytes;
    return {region_, region_.get() + used_ - bytes};
  }

  // A stray write would otherwise outlast the process that it has come from.
  void seal() {
    for (const auto& [region, size] : mapped_)
      if (const auto held = region.lock()) mprotect(held.get(), size, PROT_READ);
  }

 private:
  static constexpr int64_t kRegionBytes = int64_t{1} << 30;  // only touched pages take memory
  static constexpr int kCollapse = 25;                       // MADV_COLLAPSE, from Linux 6.1

  void map_region(int64_t size) {
    size = round_up(size, kHugePage);
    const int64_t reserved = size + kHugePage;
    void* const start = mmap(nullptr, reserved, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    char* const aligned = static_cast<char*>(start) + -uintptr_t(start) % kHugePage;
    region_.reset(aligned, [start, reserved](char*) { munmap(start, reserved); });
    offset_ += extended_;
    size_ = size, used_ = extended_ = 0;
    if (file_ >= 0) {
      const int access = is_filled_ ? PROT_READ : PROT_READ | PROT_WRITE;
      if (mmap(aligned, size, access, MAP_SHARED | MAP_FIXED, file_, offset_) == MAP_FAILED)
        throw std::bad_alloc();
      mapped_.push_back({region_, size});
    }
    madvise(aligned, size, MADV_HUGEPAGE);
  }

  void extend(int64_t end) {
    end = round_up(end, kHugePage);
    if (end <= extended_) return;
    if (!is_filled_) {
      if (ftruncate(file_, offset_ + end)) throw std::bad_alloc();
      // Most hosts give shared memory no huge pages by themselves. Each needs one small page first.
      for (int64_t page = extended_; page < end; page += kHugePage) region_.get()[page] = 0;
      madvise(region_.get() + extended_, end - extended_, kCollapse);
    }
    extended_ = end;
  }

  int file_ = -1;
  bool is_filled_ = false;
  std::shared_ptr<char> region_;
  std::vector<std::pair<std::weak_ptr<char>, int64_t>> mapped_;
  int64_t size_ = 0, used_ = 0;
  int64_t offset_ = kHugePage, extended_ = 0;  // the region's place in the file, and its part there
};

}  // namespace shardmesh
