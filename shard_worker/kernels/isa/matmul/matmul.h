// Cuts matmuls into tasks for the threads: bands of rows, times strips of panels.
#pragma once

#include "blocked.h"
#include "strips.h"

namespace shardmesh {
namespace {

constexpr int64_t kMostBands = 64;

inline int64_t tile_rows(const Matrix& matrix) {
  return matrix.type == WeightType::eight_bit ? kEightBitTileRows : kTileRows;
}

// Rows that pass over a matrix together.
struct Band {
  Matrix matrix;
  const float* x;
  int64_t stride;
  const int32_t* picked;  // its rows of x, unless they are the first ones
  int64_t rows;
  Out out;

  const float* row(int64_t index) const { return x + (picked ? picked[index] : index) * stride; }
  bool is_blocked() const { return should_block(matrix, rows); }
  Tiling tiling() const { return {rows, is_blocked() ? rows : tile_rows(matrix)}; }
  int64_t strip_width() const { return is_blocked() ? kBlockedPanels : strip_panels(matrix.type); }
};

// Calls body(first row, rows).
template <typename Body>
void for_each_band(const Matrix& matrix, int64_t rows, const Body& body) {
  const Tiling tiles(rows, tile_rows(matrix)), bands(tiles.tiles, kBandRows / tile_rows(matrix));
  for (int64_t band = 0; band < bands.tiles; ++band) {
    const int64_t first = tiles.first_row(bands.first_row(band));
    body(first, tiles.first_row(bands.first_row(band + 1)) - first);
  }
}

// Rewrites each tile's rows as [input / 4][row][4], the order in which the tile reads them.
const float* interleaved(const Band& band) {
  const int32_t* const order = band.matrix.order;
  const int64_t inputs = band.matrix.inputs, padded = padded_inputs(band.matrix);
  const int64_t whole = order ? 0 : inputs / kInputsAtOnce * kInputsAtOnce;
  const Tiling tiling = band.tiling();
  float* const all = thread_scratch(band.rows * padded);
  for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
    const int64_t first = tiling.first_row(tile), height = tiling.height(tile);
    const float* from[kTileRows];
    for (int64_t row = 0; row < height; ++row) from[row] = band.row(first + row);
    with_constant<kTileRows>(height, [&]<int Rows>(Constant<Rows>) {
      float* to = all + first * padded;
      for (int64_t k = 0; k < whole; k += kInputsAtOnce)
        for (int row = 0; row < Rows; ++row, to += kInputsAtOnce)
          __builtin_memcpy(to, from[row] + k, kInputsAtOnce * sizeof(float));
    });
    float* to = all + first * padded + whole * height;
    for (int64_t round = whole; round < padded; round += kInputsAtOnce)
      for (int64_t row = 0; row < height; ++row)
        for (int64_t k = round; k < round + kInputsAtOnce; ++k)
          *to++ = k < inputs ? from[row][order ? order[k] : k] : 0;
  }
  return all;
}

// Gives each tile's rows as [group][row].
template <typename Group>
const float* rounded(const Band& band) {
  const int64_t groups = divide_up(band.matrix.inputs, Group::kInputs);
  const Tiling tiling = band.tiling();
  float* const all = thread_scratch(band.rows * groups * sizeof(Group) / sizeof(float));
  for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
    const int64_t first = tiling.first_row(tile), height = tiling.height(tile);
    const float* rows[kBandRows];
    for (int64_t row = 0; row < height; ++row) rows[row] = band.row(first + row);
    round_rows(band.matrix, rows, height, reinterpret_cast<Group*>(all) + first * groups);
  }
  return all;
}

const float* prepared(const Band& band) {
  if (is_sixteen_bit(band.matrix.type)) return rounded<RoundedGroup>(band);
  if (band.matrix.type == WeightType::eight_bit) return rounded<RoundedInputs>(band);
  return interleaved(band);
}

// The matmul after this one, for which a thread fetches during its last task.
struct Following {
  Panels panels;  // those of all its bands, unless the bands are known; or none
  int64_t band_count = 1;
  const Band* bands = nullptr;

  Panels of_band(int64_t index) const {
    if (!bands) return panels;
    const Matrix& matrix = bands[index].matrix;
    return {panel_start(matrix, 0), matrix.panel_count, matrix.panel_bytes, matrix.type};
  }
};

// Matmuls that the threads share as one. Their matrices have equally many panels.
class Bands {
 public:
  bool is_full() const { return count_ == kMostBands; }
  void add(const Band& band) {
    width_ = larger(count_ ? width_ : 0, band.strip_width());
    bands_[count_++] = band;
  }
  Following as_following() const { return {{}, count_, bands_}; }

  // It is empty afterwards.
  void run(ThreadPool& pool, const Following& following) {
    if (!count_) return;
    const int64_t strips = bands_[0].matrix.panel_count / width_;
    const Prepared inputs(count_);
    parallel(pool, count_ * strips, [=, this](int64_t task, const Place& place) {
      const Band& band = bands_[task / strips];
      const float* x = inputs.get(task / strips, [&] { return prepared(band); });
      const int64_t next = place.next < 0 ? task : place.next;
      const char* upcoming = panel_start(bands_[next / strips].matrix, next % strips * width_);
      if (const Panels all = following.of_band(0); place.next < 0 && all.count) {
        const int64_t width = strip_panels(all.type), theirs = all.count / width;
        const int64_t tasks = following.band_count * theirs;
        const int64_t first = share_start(tasks, place.thread, place.threads) % tasks;
        const Panels panels = following.of_band(first / theirs);
        upcoming = panels.start + first % theirs * width * panels.bytes;
        fetch_when_idle(upcoming + width_ * band.matrix.panel_bytes,
                        panels.count * panels.bytes / place.threads);
      }
      for (int64_t p = 0; p < width_; p += band.strip_width()) {
        const Strip strip = {band.matrix, task % strips * width_ + p,
                             upcoming + p * band.matrix.panel_bytes, band.tiling(), band.out};
        band.is_blocked() ? multiply_blocked(strip, x) : multiply(strip, x);
      }
    });
    count_ = 0;
  }

 private:
  int64_t count_ = 0;
  int64_t width_ = 0;  // the panels of a task: the widest strip, should the types differ
  Band bands_[kMostBands];
};

// Adds the bands of a whole matmul, and runs those that fill `bands`. Gives their number.
int64_t add_matmul(ThreadPool& pool, Bands& bands, const Matrix& matrix, const float* x,
                   int64_t stride, int64_t rows, Out out) {
  int64_t added = 0;
  for_each_band(matrix, rows, [&](int64_t first, int64_t count) {
    if (bands.is_full()) bands.run(pool, {});
    bands.add({matrix, x + first * stride, stride, nullptr, count, out.below(first)});
    ++added;
  });
  return added;
}

void matmul(ThreadPool& pool, const Matrix& matrix, const float* x, int64_t width, int64_t rows,
            const LoraRow* loras, float* out) {
  Bands bands;
  const Out all = {out, matrix.outputs, loras};
  bands.run(pool, {matrix.next, add_matmul(pool, bands, matrix, x, width, rows, all)});
}

void matmul_per_head(ThreadPool& pool, const Matrix& matrix, int64_t heads, int64_t outputs,
                     const float* x, int64_t rows, const LoraRow* loras, float* out) {
  if (!rows) return;
  Bands bands;
  Matrix own = matrix;
  own.outputs = outputs;
  own.panel_count /= heads;
  for (int64_t head = 0; head < heads; ++head) {
    own.panels = panel_start(matrix, head * own.panel_count);
    add_matmul(pool, bands, own, x + head * matrix.inputs, heads * matrix.inputs, rows,
               {out + head * outputs, heads * outputs, loras ? loras + head * rows : nullptr});
  }
  bands.run(pool, {matrix.next});
}

}  // namespace
}  // namespace shardmesh
