// The adapters of one matrix, and which of them each row of a step has.
#pragma once

#include <algorithm>
#include <vector>

#include "../kernels.h"
#include "arrays.h"

namespace shardmesh {

// Slot 0 stands for the base model.
struct LoraStep {
  std::vector<uint32_t> slots;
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
    slots_.resize(std::max(slot + size_t{1}, slots_.size()));
    arrays_.resize(slots_.size());
    slots_[slot] = {lora, int32_t(a.shape(1)), int32_t(a.shape(2)), int64_t(b.shape(0))};
    arrays_[slot] = {a, b, scales, firsts};
  }

  void clear(uint32_t slot) {
    if (slot < slots_.size()) slots_[slot] = {}, arrays_[slot] = {};
  }

  // Null if the slot's adapter leaves this matrix as it is.
  const Lora* find(uint32_t slot, const Matrix& matrix, int64_t lanes, int64_t inputs) const {
    if (slot >= slots_.size() || !slots_[slot].lora.a) return nullptr;
    const Slot& held = slots_[slot];
    const int64_t panels = divide_up(matrix.outputs, matrix.gated ? lanes : 2 * lanes);
    require(held.inputs == inputs && held.lanes == lanes && held.vectors == 2 * panels,
            "the adapter does not match the matrix");
    return &held.lora;
  }

 private:
  // One cache line, because weights have evicted it since the step before.
  struct alignas(64) Slot {
    Lora lora;
    int32_t inputs, lanes;
    int64_t vectors;
  };
  struct Arrays {
    Factor a, b;
    Vector scales;
    Array<const int32_t, 1> firsts;
  };

  std::vector<Slot> slots_;
  std::vector<Arrays> arrays_;
};

// Those of each head, or of a MoE layer's router and then of each expert's two matrices.
struct LoraStack {
  explicit LoraStack(size_t count) : matrices(count) {}
  std::vector<PackedLoras> matrices;
};

// Each row's adapter, and its inputs times that adapter's first factor.
class ShrunkRows {
 public:
  // `lora_of(row)` gives a row's adapter, or null. The result is null if no row has any.
  template <typename Find>
  LoraRow* fill(const KernelSet& set, ThreadPool& pool, const float* x, int64_t width, size_t rows,
                const Find& lora_of) {
    by_row_.assign(rows, {});
    order_.clear();
    size_t floats = 0, runs = 0;
    for (size_t row = 0; row < rows; ++row)
      if ((by_row_[row].lora = lora_of(row))) {
        floats += by_row_[row].lora->rank;
        runs += order_.empty() || by_row_[order_.back()].lora != by_row_[row].lora;
        order_.push_back(row);
      }
    if (order_.empty()) return nullptr;
    // Long runs are prompts, whose rows should stay with the threads that wrote them.
    if (order_.size() < kLongRun * runs)
      std::ranges::sort(order_, {}, [&](int32_t row) { return std::pair(by_row_[row].lora, row); });
    shrunk_.resize(std::max(floats, shrunk_.size()));
    for (const int32_t row : order_)
      by_row_[row].shrunk = &shrunk_[floats -= by_row_[row].lora->rank];
    set.shrink(pool, by_row_.data(), order_.data(), order_.size(), x, width);
    return by_row_.data();
  }

 private:
  static constexpr size_t kLongRun = 12;
  std::vector<LoraRow> by_row_;
  std::vector<int32_t> order_;
  std::vector<float> shrunk_;
};

}  // namespace shardmesh
