// The residual add and the RMS norm after it, in one pass over each row.
#pragma once

#include "simd.h"

namespace shardmesh {
namespace {

// Fewer rows than this are not worth handing to another thread.
constexpr int64_t kNormRowsPerTask = 16;

void add_norm_row(const float* x, float* residual, const float* weight, float epsilon,
                  int64_t width, float* out) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec sum = load_up_to(x + i, width - i) + load_up_to(residual + i, width - i);
    store_up_to(residual + i, width - i, sum);
    squares = multiply_add(sum, sum, squares);
  }
  const float scale = 1.f / __builtin_sqrtf(sum_of(squares) / width + epsilon);
  for (int64_t i = 0; i < width; ++i) out[i] = residual[i] * scale * weight[i];
}

void add_norm(ThreadPool& pool, const float* x, float* residual, const float* weight, float epsilon,
              int64_t rows, int64_t width, float* out) {
  parallel(pool, divide_up(rows, kNormRowsPerTask), [&](int64_t task) {
    const int64_t first = task * kNormRowsPerTask;
    for (int64_t row = first; row < smaller(rows, first + kNormRowsPerTask); ++row)
      add_norm_row(x + row * width, residual + row * width, weight, epsilon, width,
                   out + row * width);
  });
}

}  // namespace
}  // namespace shardmesh
