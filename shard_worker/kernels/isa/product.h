// float32 rows times packed weights. Every output is one chain of multiply-adds over the inputs
// in order, whatever the tile, thread or batch, so a row's result depends on that row alone.
#pragma once

#include "panels.h"

namespace shardmesh {
namespace {

// Narrow vectors take two panels a tile, and so fewer rows.
constexpr int kTileRows = kLanes > 4 ? kAccumulators / 2 : 6;
// The panels of one task. With the widest vectors one keeps up with memory, and streams best.
constexpr int kStripPanels = kLanes < 16 ? 2 : 1;
// Rows that pass over the weights together; their inputs should stay in the L2 cache.
constexpr int64_t kBandRows = 96;

template <typename Panel>
constexpr int64_t kInputBytes = kPanelWidth * sizeof(typename Panel::Weight);

// Splits rows into tiles of nearly equal height: 8 rows run faster as 4 + 4 than as 6 + 2.
struct Tiling {
  int64_t rows, tiles;
  Tiling(int64_t rows, int64_t tile_rows) : rows(rows), tiles(divide_up(rows, tile_rows)) {}
  int64_t first_row(int64_t tile) const { return tile * rows / tiles; }
  int64_t height(int64_t tile) const { return first_row(tile + 1) - first_row(tile); }
};

// What a tile fetches as it computes: from `ahead` bytes past its panel's start, `step` an input.
struct Prefetch {
  int64_t ahead;
  int64_t step;
};

SHARDMESH_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::silu:
      return x / (1.f + exponential(-x));
    case Activation::gelu_tanh:
      return x * sigmoid(x * (1.59576912f + 0.0713548163f * x * x));
    case Activation::relu:
      return maximum(x, Vec{});
    default:
      return x;
  }
}

void write_panel(const Matrix& matrix, int64_t panel, Vec first, Vec second,
                                  float* out) {
  first += load(matrix.bias + panel * kPanelWidth);
  second += load(matrix.bias + panel * kPanelWidth + kLanes);
  const int64_t column = panel * (matrix.gated ? kLanes : kPanelWidth);
  const int64_t left = matrix.outputs - column;
  if (matrix.gated) {
    store_up_to(out + column, left, activate(matrix.activation, first) * second);
  } else {
    store_up_to(out + column, left, activate(matrix.activation, first));
    store_up_to(out + column + kLanes, left - kLanes, activate(matrix.activation, second));
  }
}

template <int Rows, int Vectors>
SHARDMESH_INLINE void write_tile(const Matrix& matrix, int64_t panel,
                                 const Vec (&sums)[Rows][Vectors], float* out) {
  Vec results[Rows][Vectors];  // indexing `sums` in a real loop would keep it out of registers
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < Vectors; ++v) results[row][v] = sums[row][v];
  }
  for (int row = 0; row < Rows; ++row)
    for (int p = 0; p < Vectors / 2; ++p)
      write_panel(matrix, panel + p, results[row][2 * p], results[row][2 * p + 1],
                  out + row * matrix.outputs);
}

template <int Rows>
__attribute__((noinline)) void multiply_four_bit_tile(const Matrix& matrix, int64_t panel,
                                                      const float* x, float* out) {
  Vec sums[Rows][2] = {};
  add_four_bit_products<Rows>(matrix, panel, x, sums);
  write_tile(matrix, panel, sums, out);
}

template <int Rows, bool Offset>
__attribute__((noinline)) void multiply_eight_bit_tile(const Matrix& matrix, int64_t panel,
                                                       const RoundedInputs* x, int64_t ahead,
                                                       float* out) {
  Vec sums[Rows][2] = {};
  add_eight_bit_products<Rows, Offset>(matrix, panel, x, ahead, sums);
  write_tile(matrix, panel, sums, out);
}

// `x` is [input][Rows].
template <typename Panel, int Rows, int Panels>
__attribute__((noinline)) void multiply_tile(const Matrix& matrix, int64_t panel, const float* x,
                                             Prefetch prefetch, float* out) {
  const int64_t inputs = matrix.inputs;
  const auto* weights = panel_at<Panel>(matrix, panel);
  const char* next = reinterpret_cast<const char*>(weights) + prefetch.ahead;
  const bool past_caches = Rows == 1 && prefers_fetching_past_caches();
  Vec sums[Rows][2 * Panels] = {};
#pragma GCC unroll 2
  for (int64_t k = 0; k < inputs; ++k, x += Rows, weights += kPanelWidth) {
    SHARDMESH_UNROLL
    for (int p = 0; p < Panels; ++p)
      for (int line = 0; line < kInputBytes<Panel>; line += kCacheLine)
        fetch(next + p * inputs * kInputBytes<Panel> + line, past_caches);
    next += prefetch.step;
    Vec columns[2 * Panels];
    SHARDMESH_UNROLL
    for (int v = 0; v < 2 * Panels; ++v)
      columns[v] = Panel::read(weights + v / 2 * inputs * kPanelWidth, v % 2);
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Vec value = splat(x[row]);
      SHARDMESH_UNROLL
      for (int v = 0; v < 2 * Panels; ++v)
        sums[row][v] = multiply_add(value, columns[v], sums[row][v]);
    }
  }
  write_tile(matrix, panel, sums, out);
}

// Multiplies some tiles by a strip of panels. Several tiles share out the fetching of the next
// strip. A single tile is bound by memory, and fetches only just ahead of itself.
template <typename Panel>
void multiply_strip(const Matrix& matrix, int64_t panel, const Tiling& tiling, int64_t first_tile,
                    int64_t tiles, const float* x, float* out) {
  Prefetch prefetch = {kStripPanels * kInputBytes<Panel> * matrix.inputs,
                       divide_up(kInputBytes<Panel>, tiles)};
  if (tiles == 1) prefetch.ahead = kStreamingAhead;
  for (int64_t tile = first_tile; tile < first_tile + tiles; ++tile) {
    const int64_t row = tiling.first_row(tile);
    with_constant<kTileRows>(tiling.height(tile), [&]<int Rows>(Constant<Rows>) {
      constexpr int kPanels = 4 * Rows <= kAccumulators ? kStripPanels : 1;
      for (int p = 0; p < kStripPanels; p += kPanels)
        multiply_tile<Panel, Rows, kPanels>(matrix, panel + p, x + row * matrix.inputs,
                                            prefetch, out + row * matrix.outputs);
    });
    prefetch.ahead += prefetch.step * matrix.inputs;
  }
}

void multiply_four_bit_strip(const Matrix& matrix, int64_t panel, const Tiling& tiling,
                             int64_t first_tile, int64_t tiles, const float* x, float* out) {
  for (int64_t tile = first_tile; tile < first_tile + tiles; ++tile) {
    const int64_t row = tiling.first_row(tile);
    with_constant<kTileRows>(tiling.height(tile), [&]<int Rows>(Constant<Rows>) {
      for (int p = 0; p < kStripPanels; ++p)
        multiply_four_bit_tile<Rows>(matrix, panel + p, x + row * matrix.inputs,
                                     out + row * matrix.outputs);
    });
  }
}

// Rewrites each tile's rows as [input][row], the order in which the tile reads them.
const float* interleave(ThreadPool& pool, const Tiling& tiling, const float* x, int64_t inputs) {
  if (tiling.rows == 1) return x;
  float* interleaved = thread_scratch(tiling.rows * inputs);
  parallel(pool, tiling.tiles, [&](int64_t tile) {
    const int64_t offset = tiling.first_row(tile) * inputs;
    with_constant<kTileRows>(tiling.height(tile), [&]<int Rows>(Constant<Rows>) {
      for (int64_t k = 0; k < inputs; ++k)
        for (int row = 0; row < Rows; ++row)
          interleaved[offset + k * Rows + row] = x[offset + row * inputs + k];
    });
  });
  return interleaved;
}

void eight_bit_product(ThreadPool& pool, const Matrix& matrix, const float* x, int64_t rows,
                       float* out) {
  constexpr int kRows = kAccumulators / 4;  // each has an integer sum and a float one
  const Tiling tiling(rows, kRows), bands(tiling.tiles, 4 * kBandRows / kRows);
  const int64_t groups = divide_up(matrix.inputs, kEightBitGroup);
  auto* rounded = reinterpret_cast<RoundedInputs*>(
      thread_scratch(rows * groups * sizeof(RoundedInputs) / sizeof(float)));
  parallel(pool, tiling.tiles, [&](int64_t tile) {
    const int64_t first = tiling.first_row(tile), height = tiling.height(tile);
    for (int64_t row = 0; row < height; ++row)
      round_row(x + (first + row) * matrix.inputs, matrix.inputs, rounded + first * groups + row,
                height);
  });
  const int64_t ahead = tiling.tiles == 1 ? kStreamingAhead : matrix.panel_bytes;
  parallel(pool, bands.tiles * matrix.panel_count, [&](int64_t task) {
    const int64_t band = task / matrix.panel_count, panel = task % matrix.panel_count;
    for (int64_t tile = bands.first_row(band); tile < bands.first_row(band + 1); ++tile) {
      const int64_t row = tiling.first_row(tile);
      with_constant<kRows>(tiling.height(tile), [&]<int Rows>(Constant<Rows>) {
        (has_offset_dots() ? multiply_eight_bit_tile<Rows, true>
                           : multiply_eight_bit_tile<Rows, false>)(
            matrix, panel, rounded + row * groups, ahead, out + row * matrix.outputs);
      });
    }
  });
}

void product(ThreadPool& pool, const Matrix& matrix, const float* x, int64_t rows, float* out) {
  if (rows == 0) return;
  if (matrix.type == WeightType::eight_bit) return eight_bit_product(pool, matrix, x, rows, out);
  const Tiling tiling(rows, kTileRows);
  const Tiling bands(tiling.tiles, kBandRows / kTileRows);
  const int64_t strips = matrix.panel_count / kStripPanels;
  x = interleave(pool, tiling, x, matrix.inputs);
  auto* multiply = multiply_four_bit_strip;
  with_panel_type(matrix.type, [&]<typename Panel>(Panel) { multiply = multiply_strip<Panel>; });
  parallel(pool, bands.tiles * strips, [&](int64_t task) {
    const int64_t band = task / strips;
    multiply(matrix, task % strips * kStripPanels, tiling, bands.first_row(band),
             bands.height(band), x, out);
  });
}

}  // namespace
}  // namespace shardmesh
