// The adapters of one matrix, and which of them each row of a step has.
#pragma once

#include <algorithm>
#include <map>
#include <vector>

#include "../kernels.h"
#include "arrays.h"

namespace shardmesh {

// Slot 0 stands for the base model.
struct LoraStep {
  explicit LoraStep(std::vector<uint32_t> row_slots) : slots(std::move(row_slots)) {
    for (size_t row = 0; row < slots.size(); ++row)
      if (slots[row]) order.push_back(row);
    std::ranges::stable_sort(order, {}, [&](int32_t row) { return slots[row]; });
  }

  std::vector<uint32_t> slots;
  std::vector<int32_t> order;
};

class PackedLoras {
 public:
  using Factor = Array<const uint16_t, 3>;

  // The arrays are those of `Lora`, and are kept alive.
  void set(uint32_t slot, const Factor& a, const Vector& scales, const Factor& b,
           const Array<const int32_t, 1>& firsts) {
    const int64_t rank = a.shape(0) * a.shape(2), depth = b.shape(1);
    require(b.shape(2) == a.shape(2) && int64_t(scales.size()) == rank &&
                firsts.size() == b.shape(0) &&
                std::all_of(firsts.data(), firsts.data() + firsts.size(),
                            [&](int32_t first) { return first >= 0 && first + depth <= rank; }),
            "the factors do not match");
    const Lora lora = {a.data(), scales.data(), b.data(), firsts.data(), rank, depth};
    held_.insert_or_assign(slot, Held{lora, a, b, scales, firsts});
  }

  void clear(uint32_t slot) { held_.erase(slot); }

  // Null if the slot's adapter leaves this matrix as it is.
  const Lora* find(uint32_t slot, const Matrix& matrix, int64_t lanes, int64_t inputs) const {
    const auto found = held_.find(slot);
    if (found == held_.end()) return nullptr;
    const Held& held = found->second;
    const int64_t panels = divide_up(matrix.outputs, matrix.gated ? lanes : 2 * lanes);
    require(int64_t(held.a.shape(1)) == inputs && int64_t(held.a.shape(2)) == lanes &&
                int64_t(held.b.shape(0)) == 2 * panels,
            "the adapter does not match the matrix");
    return &held.lora;
  }

 private:
  struct Held {
    Lora lora;
    Factor a, b;
    Vector scales;
    Array<const int32_t, 1> firsts;
  };

  std::map<uint32_t, Held> held_;
};

}  // namespace shardmesh
