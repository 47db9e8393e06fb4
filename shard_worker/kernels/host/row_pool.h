// Memory for activations. numpy's own starts in the middle of a cache line, and a large array of
// its is mapped anew for each layer, a page fault at a time.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <new>
#include <vector>

namespace shardmesh {

// Only used under Python's lock.
class RowPool {
 public:
  // The last one given back goes out first, since it may still be in a cache.
  static float* take(size_t floats) {
    const size_t order = std::bit_width(std::max<size_t>(floats * sizeof(float) + kHeader, 4095));
    auto& kept = kept_[order];
    if (kept.empty()) kept.push_back(allocate(order));
    char* const block = kept.back();
    kept.pop_back();
    return reinterpret_cast<float*>(block + kHeader);
  }

  static void give_back(void* floats) noexcept {
    char* const block = static_cast<char*>(floats) - kHeader;
    auto& kept = kept_[size_t(block[0])];
    kept.size() < kMostKept ? kept.push_back(block) : std::free(block);
  }

 private:
  static constexpr size_t kHeader = 64, kHugePage = size_t{2} << 20, kMostKept = 6;

  static char* allocate(size_t order) {
    const size_t bytes = size_t{1} << order;
    auto* block = static_cast<char*>(std::aligned_alloc(std::min(bytes, kHugePage), bytes));
    if (!block) throw std::bad_alloc();
    if (bytes >= kHugePage) madvise(block, bytes, MADV_HUGEPAGE);
    block[0] = order;
    return block;
  }

  static inline std::vector<char*> kept_[64];
};

}  // namespace shardmesh
