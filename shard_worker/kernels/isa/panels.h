// How each weight type lies in a panel: packing, and reading back as float32.
#pragma once

#include "eight_bit.h"
#include "four_bit.h"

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
    default:  // quantized weights have loops of their own
      return;
  }
}

template <typename Panel>
typename Panel::Weight* panel_at(const Matrix& matrix, int64_t panel) {
  return reinterpret_cast<typename Panel::Weight*>(panel_start(matrix, panel));
}

void pack_column(const Matrix& matrix, int64_t panel, int half, int lane, const Source& source,
                 int64_t output) {
  if (matrix.type == WeightType::four_bit)
    return pack_four_bit_column(matrix, panel, half, lane, source, output);
  with_panel_type(source.type, [&]<typename Panel>(Panel) {
    using Weight = typename Panel::Weight;
    const Weight* from = static_cast<const Weight*>(source.weights) + output * matrix.inputs;
    if (matrix.type == WeightType::eight_bit) {
      float* widened = thread_scratch(matrix.inputs + kLanes);
      for (int64_t k = 0; k < matrix.inputs; k += kLanes) {
        Weight some[kPanelWidth] = {};
        for (int i = 0; i < smaller(kLanes, matrix.inputs - k); ++i) some[Panel::slot(0, i)] = from[k + i];
        store(widened + k, Panel::read(some, 0));
      }
      return pack_eight_bit_column(matrix, panel, half, lane, widened);
    }
    Weight* to = panel_at<Panel>(matrix, panel) + Panel::slot(half, lane);
    for (int64_t k = 0; k < matrix.inputs; ++k) to[k * kPanelWidth] = from[k];
  });
}

// The matrix arrives zeroed, which pads its last panels.
void pack(ThreadPool& pool, const Matrix& matrix, const Source* sources) {
  parallel(pool, matrix.panel_count, [&](int64_t panel) {
    for (int64_t column = panel * kPanelWidth; column < (panel + 1) * kPanelWidth; ++column) {
      const int half = column / kLanes % 2, lane = column % kLanes;
      const int64_t output = matrix.gated ? panel * kLanes + lane : column;
      if (output >= matrix.outputs) continue;
      const Source& source = sources[matrix.gated && half];
      pack_column(matrix, panel, half, lane, source, output);
      if (source.bias) matrix.bias[column] = source.bias[output];
    }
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
