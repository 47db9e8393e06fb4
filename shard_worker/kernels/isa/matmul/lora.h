// LoRA: `shrink` multiplies rows by their adapters' first factors, and a matmul's tiles add the
// result times the second factors to their sums. The order of each sum depends on no other row.
#pragma once

#include "geometry.h"

namespace shardmesh {
namespace {

constexpr int kChains = 4;  // sums that take the inputs in turn, so that one row need not wait
constexpr int kLoraRows = kAccumulators / kChains;
constexpr int64_t kShrinkAhead = 4096;  // in values

// Near its end it fetches from `upcoming`, the factor that this thread is likely to take next.
template <int Rows>
void shrink_tile(const Lora& lora, int64_t first, const uint16_t* upcoming, const float* const* x,
                 int64_t inputs, float* const* out) {
  const uint16_t* const a = lora.a + first * inputs;
  fetch<true>(lora.scales + first);
  Vec sums[Rows][kChains] = {};
  const auto add = [&](int64_t k, int chain) __attribute__((always_inline)) {
    const Vec weights = widen(load<Halves>(a + k * kLanes));
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) add_product(sums[row][chain], splat(x[row][k]), weights);
  };
  int64_t k = 0;
  const uint16_t* ahead = a + kShrinkAhead;
  const int64_t ends[] = {inputs - kShrinkAhead / kLanes, inputs};
  for (const int64_t end : ends) {
    for (; k + kChains <= end; k += kChains, ahead += kChains * kLanes) {
      for (int line = 0; line < kChains * kLanes; line += kCacheLine / sizeof(uint16_t))
        fetch(ahead + line);
      SHARDMESH_UNROLL
      for (int chain = 0; chain < kChains; ++chain) add(k + chain, chain);
    }
    ahead = upcoming;
  }
  for (; k < inputs; ++k) add(k, 0);
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vec total = (sums[row][0] + sums[row][1]) + (sums[row][2] + sums[row][3]);
    store(out[row] + first, total * load(lora.scales + first));
  }
}

void shrink(ThreadPool& pool, const LoraRow* loras, const int32_t* order, int64_t count,
            const float* x, int64_t inputs) {
  // Where each tile starts in `order`, and then the end.
  int32_t* const starts = Workspace(Scratch::shared, {count + 1}).ints(0);
  int64_t tiles = 0, blocks = 0;
  for (int64_t at = 0; at < count; ++at) {
    const Lora* const lora = loras[order[at]].lora;
    if (!tiles || at - starts[tiles - 1] == kLoraRows || lora != loras[order[at - 1]].lora)
      starts[tiles++] = at;
    blocks = larger(blocks, lora->rank / kLanes);
  }
  starts[tiles] = count;
  parallel(pool, tiles * blocks, [=](int64_t task, const Place& place) {
    const int32_t* const rows = order + starts[task / blocks];
    const int64_t height = order + starts[task / blocks + 1] - rows, first = task % blocks * kLanes;
    const Lora& lora = *loras[*rows].lora;
    if (first >= lora.rank) return;
    const int64_t next = place.next < 0 ? task : place.next;
    const int32_t* const next_rows = order + starts[next / blocks];
    const uint16_t* const upcoming = loras[*next_rows].lora->a + next % blocks * kLanes * inputs;
    if (next_rows != rows)
      for (const int32_t* row = next_rows; row < order + starts[next / blocks + 1]; ++row)
        fetch_floats(x + *row * inputs, inputs);
    const float* from[kLoraRows];
    float* to[kLoraRows];
    for (int64_t i = 0; i < height; ++i)
      from[i] = x + rows[i] * inputs, to[i] = loras[rows[i]].shrunk;
    with_constant<kLoraRows>(height, [&]<int Rows>(Constant<Rows>) {
      shrink_tile<Rows>(lora, first, upcoming, from, inputs, to);
    });
  });
}

// They arrive while the tile multiplies by the base model's weights. Memory needs two tiles' time.
__attribute__((noinline)) void fetch_factors(const LoraRow* rows, int count, int64_t panel) {
  for (int row = 0; row < count; ++row) {
    const Lora* const lora = rows[row].lora;
    fetch<true>(rows[row].shrunk);
    if (!lora || (row && lora == rows[row - 1].lora)) continue;
    const int64_t values = lora->depth * kPanelWidth;
    for (int64_t at = 0; at < values; at += kCacheLine / sizeof(uint16_t))
      fetch(lora->b + (panel + 1) * values + at), fetch<true>(lora->b + panel * values + at);
    fetch<true>(lora->firsts + 2 * panel);
  }
  asm volatile("");  // or GCC would drop a function that only prefetches
}

template <int Rows>
SHARDMESH_INLINE void expand_tile(const LoraRow* rows, int64_t panel, Vec* sums) {
  const Lora& lora = *rows->lora;
  const int64_t depth = lora.depth;
  SHARDMESH_UNROLL
  for (int half = 0; half < 2; ++half) {
    const uint16_t* b = lora.b + (2 * panel + half) * depth * kLanes;
    const float* shrunk[Rows];
    for (int row = 0; row < Rows; ++row)
      shrunk[row] = rows[row].shrunk + lora.firsts[2 * panel + half];
    Vec added[Rows][2] = {};  // ranks take turns, so that one row need not wait
    const auto add = [&]<int Count>(Constant<Count>) __attribute__((always_inline)) {
      SHARDMESH_UNROLL
      for (int j = 0; j < Count; ++j) {
        const Vec weights = widen(load<Halves>(b + j * kLanes));
        SHARDMESH_UNROLL
        for (int row = 0; row < Rows; ++row)
          added[row][j % 2] = multiply_add(splat(shrunk[row][j]), weights, added[row][j % 2]);
      }
      b += Count * kLanes;
      for (int row = 0; row < Rows; ++row) shrunk[row] += Count;
    };
    int64_t left = depth;
    for (; left >= 16; left -= 16) add(Constant<16>{});
    for (; left >= 4; left -= 4) add(Constant<4>{});
    for (; left; --left) add(Constant<1>{});
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) sums[2 * row + half] += added[row][0] + added[row][1];
  }
}

// `sums` is [row][half].
__attribute__((noinline)) void expand(const LoraRow* rows, int count, int64_t panel, Vec* sums) {
  for (int row = 0, height; row < count; row += height) {
    for (height = 1; row + height < count && height < kLoraRows; ++height)
      if (rows[row + height].lora != rows[row].lora) break;
    if (rows[row].lora)
      with_constant<kLoraRows>(height, [&]<int Rows>(Constant<Rows>) {
        expand_tile<Rows>(rows + row, panel, sums + 2 * row);
      });
  }
}

}  // namespace
}  // namespace shardmesh
