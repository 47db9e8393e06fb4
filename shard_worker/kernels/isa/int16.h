// Rounding floats to int16, for dot products that are twice as fast as those of float32.
//
// A dot product is at most the product of two L2 norms, by Cauchy-Schwarz. Callers keep that below
// 2^31, with room for what rounding adds. So no sum overflows, and sums are exact in any order.
#pragma once

#include "simd.h"

namespace shardmesh {
namespace {

constexpr float kLargestCode = 32766;
constexpr float kSmallestSize = 0x1p-50f;  // below it, squares could underflow

struct Sizes {
  float norm;  // not finite if any value is not
  float largest;
  float total;  // of the magnitudes
};

// Unlike `larger`, it keeps a `value` that is NaN.
SHARDMESH_INLINE float at_least(float floor, float value) { return floor > value ? floor : value; }

SHARDMESH_INLINE Sizes sizes_of(const float* values, int64_t count) {
  Vec squares = {}, largest = {}, total = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec magnitudes = magnitude(load_up_to(values + i, count - i));
    squares = multiply_add(magnitudes, magnitudes, squares);
    largest = maximum(magnitudes, largest);
    total += magnitudes;
  }
  return {at_least(kSmallestSize, __builtin_sqrtf(sum_of(squares))),
          at_least(kSmallestSize, largest_lane(largest)), sum_of(total)};
}

// The next power of two. Dividing by one rounds only numbers that are far below the largest.
inline float power_of_two_above(float value) {
  if (!__builtin_isfinite(value)) return __builtin_nanf("");
  const uint32_t bits = (load<uint32_t>(&value) + 0x007fffff) & 0x7f800000;
  return load<float>(&bits);
}

// Writes whole vectors, with zeros after the last value.
SHARDMESH_INLINE void round_to_int16(const float* values, int64_t count, float scale, void* codes) {
  const Vec factor = splat(1 / scale);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec rounded = multiply_add(load_up_to(values + i, count - i), factor, splat(kRounder));
    store(static_cast<int16_t*>(codes) + i, __builtin_convertvector((Bits)rounded, Halves));
  }
}

// The finest scale with which every code fits, and their norm is at most `norm`.
SHARDMESH_INLINE float scale_for(const Sizes& sizes, float norm) {
  return at_least(sizes.largest * (1 / kLargestCode), sizes.norm * (1 / norm));
}

}  // namespace
}  // namespace shardmesh
