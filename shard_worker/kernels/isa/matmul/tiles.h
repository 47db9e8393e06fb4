// A few rows times packed weights. Every output is summed in one order, whatever the tile, thread
// or batch, so a row's result depends on that row alone.
#pragma once

#include "lora.h"
#include "panels.h"

namespace shardmesh {
namespace {

// Narrow vectors take two panels a tile, and so fewer rows.
constexpr int kTileRows = kLanes > 4 ? kAccumulators / 2 : 6;
constexpr int kEightBitTileRows = kAccumulators / 4;  // each has an integer sum and a float one
static_assert(kStreams == kInputsAtOnce);  // each input of a round fetches for one

template <typename Panel>
constexpr int64_t kInputBytes = kPanelWidth * sizeof(typename Panel::Weight);

constexpr float kSwigluAlpha = 1.702f, kSwigluLimit = 7;

// The rows that a matmul writes. Tiles take it and their Prefetch by reference. A copy would load
// two fresh stores as one vector, and so wait for the last tile's results to reach the cache.
struct Out {
  float* at;
  int64_t stride;
  const LoraRow* loras = nullptr;  // one for each, if any has an adapter
  Out below(int64_t rows) const {
    return {at + rows * stride, stride, loras ? loras + rows : nullptr};
  }
};

// Off by at most 2e-7 before rounding. The normal tail's logarithm is nearly a polynomial.
SHARDMESH_INLINE Vec gelu(Vec x) {
  constexpr float kTail[] = {2.76652845e-05f, -0.00072050537f, 0.00791637134f, -0.0531511493f,
                             -0.458969802f,   -1.15113676f,    -0.999999344f};
  constexpr float kPower[] = {0.00132764921f, 0.00967554927f, 0.0555071329f,
                              0.240221196f,   0.693146967f,   1.00000007f};
  const Vec size = magnitude(x) > 6.f ? Vec{} : magnitude(x);  // where the tail is below 1e-9
  return multiply_add(-size, power_of_two(polynomial(size, kTail), kPower), maximum(x, Vec{}));
}

template <int Count>
SHARDMESH_INLINE void activate(Activation activation, Vec* values, int stride) {
  const auto each = [&](const auto& function) {
    SHARDMESH_UNROLL
    for (int i = 0; i < Count; ++i) values[i * stride] = function(values[i * stride]);
  };
  if (activation == Activation::silu) each([](Vec x) { return times_sigmoid(x, x); });
  if (activation == Activation::relu) each([](Vec x) { return maximum(x, Vec{}); });
  if (activation == Activation::gelu_tanh)
    each([](Vec x) { return times_sigmoid(x, x * (1.59576912f + 0.0713548163f * x * x)); });
  if (activation == Activation::gelu) each([](Vec x) { return gelu(x); });
  if (activation == Activation::relu2) each([](Vec x) { return x * maximum(x, Vec{}); });
  if (activation == Activation::sigmoid) each([](Vec x) { return times_sigmoid(splat(1), x); });
  if (activation == Activation::clamped_swiglu)
    each([](Vec x) {
      x = clamp(x, -kInfinity, kSwigluLimit);
      return times_sigmoid(x, kSwigluAlpha * x);
    });
}

// `sums` is [row][half].
template <int Rows>
__attribute__((noinline)) void write_panel(const Matrix& matrix, int64_t panel, Vec* sums,
                                           const Out& out) {
  const int64_t column = panel * (matrix.gated ? kLanes : kPanelWidth);
  const int64_t left = matrix.outputs - column;
  if (out.loras && left > 0) expand(out.loras, Rows, panel, sums);
  for (int half = 0; half < 2; ++half) {
    const Vec bias = matrix.bias ? load(matrix.bias + panel * kPanelWidth + half * kLanes) : Vec{};
    for (int row = 0; row < Rows; ++row) sums[2 * row + half] += bias;
    if (!half || !matrix.gated) activate<Rows>(matrix.activation, sums + half, 2);
  }
  if (matrix.activation == Activation::clamped_swiglu)
    for (int row = 0; row < Rows; ++row)
      sums[2 * row + 1] = clamp(sums[2 * row + 1], -kSwigluLimit, kSwigluLimit) + 1;
  float* const at = out.at + column;
  const int64_t stride = out.stride;
  if (matrix.gated)
    for (int row = 0; row < Rows; ++row)
      store_up_to(at + row * stride, left, sums[2 * row] * sums[2 * row + 1]);
  else if (left >= kPanelWidth)  // GCC does not unroll the loop that checks each store
    for (int row = 0; row < Rows; ++row)
      for (int half = 0; half < 2; ++half)
        store(at + row * stride + half * kLanes, sums[2 * row + half]);
  else
    for (int i = 0; i < 2 * Rows; ++i)
      store_up_to(at + i / 2 * stride + i % 2 * kLanes, left - i % 2 * kLanes, sums[i]);
}

template <int Rows, int Vectors>
SHARDMESH_INLINE void write_tile(const Matrix& matrix, int64_t panel,
                                 const Vec (&sums)[Rows][Vectors], const Out& out) {
  Vec results[Vectors / 2][2 * Rows];  // passing `sums` would keep it out of registers
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < Vectors; ++v) results[v / 2][2 * row + v % 2] = sums[row][v];
  }
  for (int p = 0; p < Vectors / 2; ++p) write_panel<Rows>(matrix, panel + p, results[p], out);
}

// A bias or a store that misses the caches would hold up all that follows it.
SHARDMESH_INLINE void fetch_outputs(const Matrix& matrix, int64_t panel, int rows, Out out) {
  for (int half = 0; half < 2 && matrix.bias; ++half)
    fetch<true>(matrix.bias + panel * kPanelWidth + half * kLanes);
  const int64_t column = panel * (matrix.gated ? kLanes : kPanelWidth);
  if (out.loras && column < matrix.outputs) fetch_factors(out.loras, rows, panel);
  out.at += column;
  for (int row = 0; row < rows; ++row, out.at += out.stride) {
    fetch(out.at);
    if (!matrix.gated) fetch(out.at + kLanes);
  }
}

template <int Rows, bool Vnni>
__attribute__((noinline)) void multiply_eight_bit_tile(const Matrix& matrix, int64_t panel,
                                                       const RoundedInputs* x,
                                                       const Prefetch& prefetch, const Out& out) {
  fetch_outputs(matrix, panel, Rows, out);
  Vec sums[Rows][2] = {};
  accumulate_eight_bit<Rows, Vnni>(matrix, panel, x, prefetch, sums);
  write_tile(matrix, panel, sums, out);
}

template <typename Round, int Rows, bool Vnni>
__attribute__((noinline)) void multiply_sixteen_bit_tile(const Matrix& matrix, int64_t panel,
                                                         const SixteenBitPanel& weights,
                                                         const RoundedGroup* x,
                                                         const Prefetch& prefetch, const Out& out) {
  fetch_outputs(matrix, panel, Rows, out);
  Vec sums[Rows][2] = {};
  weights.accumulate<Round, Rows, Vnni>(x, prefetch, sums);
  write_panel<Rows>(matrix, panel, sums[0], out);
}

template <typename Panel, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const Matrix& matrix, int64_t panel,
                                             const typename Panel::Strip& strip, const float* x,
                                             const Prefetch& first, const Out& out) {
  fetch_outputs(matrix, panel, Rows, out);
  Prefetch prefetch = first;
  Vec sums[Rows][2 * Panels] = {};
  strip.template for_each_round<Panels>([&](const auto& round) __attribute__((always_inline)) {
    SHARDMESH_UNROLL
    for (int k = 0; k < kInputsAtOnce; ++k) {
      for (int line = 0; line < Panels * kInputBytes<Panel>; line += kCacheLine)
        fetch<Rows == 1>(prefetch.at + k * prefetch.apart + line);
      Vec columns[2 * Panels];
      SHARDMESH_UNROLL
      for (int v = 0; v < 2 * Panels; ++v) columns[v] = round.read(v / 2, k, v % 2);
      SHARDMESH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Vec value = splat(x[row * kInputsAtOnce + k]);
        SHARDMESH_UNROLL
        for (int v = 0; v < 2 * Panels; ++v) add_product(sums[row][v], value, columns[v]);
      }
    }
    x += Rows * kInputsAtOnce;
    prefetch.at += prefetch.step;
  });
  write_tile(matrix, panel, sums, out);
}

}  // namespace
}  // namespace shardmesh
