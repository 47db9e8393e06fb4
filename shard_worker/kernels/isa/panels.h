// How each weight type lies in a panel: packing, and reading back as float32.
#pragma once

#include "simd.h"

namespace shardmesh {
namespace {

constexpr int kPanelWidth = 2 * kLanes;

// The two vectors are interleaved, so one load, a shift and a mask widen both.
struct Bfloat16Panel {
  using Weight = uint16_t;
  static int slot(int half, int lane) { return 2 * lane + half; }
  static SHARDMESH_INLINE Vec read(const Weight* at, int half) {
    const Bits both = load<Bits>(at);
    return (Vec)(half ? both & 0xffff0000 : both << 16);
  }
};

struct Float16Panel {
  using Weight = uint16_t;
  static int slot(int half, int lane) { return half * kLanes + lane; }
  static SHARDMESH_INLINE Vec read(const Weight* at, int half) {
    return widen(load<Halves>(at + half * kLanes));
  }
};

struct Float32Panel {
  using Weight = float;
  static int slot(int half, int lane) { return half * kLanes + lane; }
  static SHARDMESH_INLINE Vec read(const Weight* at, int half) { return load(at + half * kLanes); }
};

template <typename Body>
void with_panel_type(WeightType type, const Body& body) {
  switch (type) {
    case WeightType::bfloat16:
      return body(Bfloat16Panel{});
    case WeightType::float16:
      return body(Float16Panel{});
    case WeightType::float32:
      return body(Float32Panel{});
  }
}

template <typename Panel>
typename Panel::Weight* panel_at(const Matrix& matrix, int64_t panel) {
  return static_cast<typename Panel::Weight*>(matrix.panels) + panel * matrix.inputs * kPanelWidth;
}

// The matrix arrives zeroed, which pads its last panels.
void pack(ThreadPool& pool, const Matrix& matrix, const void* first, const void* second,
          const float* first_bias, const float* second_bias) {
  with_panel_type(matrix.type, [&]<typename Panel>(Panel) {
    using Weight = typename Panel::Weight;
    parallel(pool, matrix.panel_count, [&](int64_t panel) {
      for (int64_t column = panel * kPanelWidth; column < (panel + 1) * kPanelWidth; ++column) {
        const int half = column / kLanes % 2, lane = column % kLanes;
        const int64_t output = matrix.gated ? panel * kLanes + lane : column;
        if (output >= matrix.outputs) continue;
        const bool is_second = matrix.gated && half;
        const Weight* from =
            static_cast<const Weight*>(is_second ? second : first) + output * matrix.inputs;
        Weight* to = panel_at<Panel>(matrix, panel) + Panel::slot(half, lane);
        for (int64_t k = 0; k < matrix.inputs; ++k) to[k * kPanelWidth] = from[k];
        if (const float* bias = is_second ? second_bias : first_bias)
          matrix.bias[column] = bias[output];
      }
    });
  });
}

// Reading rows back out of the panels lets a tied embedding and head share one copy.
void lookup(const Matrix& matrix, const int64_t* ids, int64_t rows, float* out) {
  with_panel_type(matrix.type, [&]<typename Panel>(Panel) {
    for (int64_t row = 0; row < rows; ++row, out += matrix.inputs) {
      const int64_t id = ids[row];
      if (id < 0 || id >= matrix.outputs) {
        __builtin_memset(out, 0, matrix.inputs * sizeof(float));
        continue;
      }
      const auto* panel = panel_at<Panel>(matrix, id / kPanelWidth);
      for (int64_t k = 0; k < matrix.inputs; ++k)
        out[k] = Panel::read(panel + k * kPanelWidth, id / kLanes % 2)[id % kLanes];
    }
  });
}

}  // namespace
}  // namespace shardmesh
