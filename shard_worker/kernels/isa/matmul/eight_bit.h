// 8-bit weights, with integer dot products. A panel holds its columns' scales, and then a lane of
// 32 bits for each column and four inputs. A row's inputs are rounded to 8 bits too, in groups with
// a scale each, because a few of them are hundreds of times the size of the others.
#pragma once

#include "geometry.h"

namespace shardmesh {
namespace {

constexpr int kWordsPerGroup = kEightBitGroup / 4;

struct RoundedInputs {
  static constexpr int64_t kInputs = kEightBitGroup;
  int32_t words[kWordsPerGroup];
  int32_t start;  // takes the weights' offset out of a sum
  float scale;
};

void pack_eight_bit_column(const Matrix& matrix, char* panel, int half, int lane,
                           const float* weights) {
  float largest = 0;
  for (int64_t k = 0; k < matrix.inputs; ++k)
    largest = __builtin_fabsf(weights[k]) > largest ? __builtin_fabsf(weights[k]) : largest;
  char* at = panel + (half * kLanes + lane) * 4;
  store(at, largest / 127);
  const float factor = largest > 0 ? 127 / largest : 0;
  for (int64_t k = 0; k < round_up(matrix.inputs, kEightBitGroup); ++k) {
    const int code = k < matrix.inputs ? __builtin_lrintf(weights[k] * factor) : 0;
    at[(1 + k / 4) * 2 * sizeof(Ints) + k % 4] = code + (matrix.has_vnni ? 128 : 0);
  }
}

// Writes one for each group, `stride` apart.
void round_row(const Matrix& matrix, const float* x, RoundedInputs* out, int64_t stride) {
  const int64_t inputs = matrix.inputs;
  constexpr int kVectors = kEightBitGroup / kLanes;
  for (int64_t first = 0; first < inputs; first += kEightBitGroup, out += stride) {
    Vec values[kVectors], sizes = {};
    for (int v = 0; v < kVectors; ++v) {
      values[v] = load_up_to(x + first + v * kLanes, inputs - first - v * kLanes);
      sizes = maximum(maximum(values[v], -values[v]), sizes);
    }
    const float largest = largest_lane(sizes), factor = largest > 1e-30f ? 127 / largest : 0;
    Vec total = {};
    for (int v = 0; v < kVectors; ++v) {
      const Vec rounded = (values[v] * factor + kRounder) - kRounder;
      total += rounded;
      const Bytes codes = __builtin_convertvector(__builtin_convertvector(rounded, Ints), Bytes);
      store(reinterpret_cast<char*>(out->words) + v * kLanes, codes);
    }
    out->start = matrix.has_vnni ? -128 * int32_t(sum_of(total)) : 0;
    out->scale = largest / 127;
  }
}

void round_rows(const Matrix& matrix, const float* const* rows, int64_t height, RoundedInputs* out) {
  for (int64_t row = 0; row < height; ++row) round_row(matrix, rows[row], out + row, height);
}

// `x` is [group][Rows].
template <int Rows, bool Vnni>
SHARDMESH_INLINE void accumulate_eight_bit(const Matrix& matrix, int64_t panel,
                                           const RoundedInputs* x, Prefetch prefetch,
                                           Vec (&sums)[Rows][2]) {
  const char* const scales = panel_start(matrix, panel);
  const char* at = scales + 2 * sizeof(Vec);
  for (int64_t first = 0; first < matrix.inputs; first += kEightBitGroup, x += Rows) {
    Ints dots[Rows][2];
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) dots[row][0] = dots[row][1] = x[row].start - Ints{};
    SHARDMESH_UNROLL
    for (int word = 0; word < kWordsPerGroup; ++word, at += 2 * sizeof(Ints)) {
      for (int line = 0; line < 2 * 4 * kLanes; line += kCacheLine)
        fetch<Rows == 1>(prefetch.at + word % kStreams * prefetch.apart + line);
      if (word % kStreams == kStreams - 1) prefetch.at += prefetch.step;
      const Ints weights[] = {load<Ints>(at), load<Ints>(at + sizeof(Ints))};
      SHARDMESH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        const Ints inputs = x[row].words[word] - Ints{};
        for (int half = 0; half < 2; ++half)
          dots[row][half] = add_dots<Vnni>(dots[row][half], weights[half], inputs);
      }
    }
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row)
      for (int half = 0; half < 2; ++half)
        add_product(sums[row][half], __builtin_convertvector(dots[row][half], Vec),
                    splat(x[row].scale));
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row)
    for (int half = 0; half < 2; ++half) sums[row][half] *= load(scales + half * sizeof(Vec));
}

}  // namespace
}  // namespace shardmesh
