// Packing each weight type into panels, and reading rows back.
#pragma once

#include "eight_bit.h"
#include "scaled.h"
#include "sixteen_bit.h"

namespace shardmesh {
namespace {

inline int64_t padded_inputs(const Matrix& matrix) {
  return round_up(matrix.inputs, kInputsAtOnce);
}

// Weights as [input][column].
struct Float32Panel {
  using Weight = float;

  class Strip {
   public:
    static constexpr int kPanels = kStripPanels;

    Strip(const Matrix& matrix, int64_t panel)
        : first_{reinterpret_cast<const float*>(panel_start(matrix, panel)),
                 padded_inputs(matrix) * kPanelWidth} {}

    // Calls `body` for each four inputs. It may read so many panels, from this one on.
    template <int Panels, typename Body>
    SHARDMESH_INLINE void for_each_round(const Body& body) const {
      for (Round round = first_; round.start < first_.start + first_.stride;
           round.start += kInputsAtOnce * kPanelWidth)
        body(round);
    }

   private:
    struct Round {
      const float* start;
      int64_t stride;
      SHARDMESH_INLINE Vec read(int panel, int input, int half) const {
        return load(start + panel * stride + input * kPanelWidth + half * kLanes);
      }
    } first_;
  };
};

// One output's weights. They last until this thread asks for others.
const float* widened(const Source& source, int64_t inputs, int64_t output) {
  if (source.type == WeightType::float32)
    return static_cast<const float*>(source.weights) + output * inputs;
  const uint16_t* from = static_cast<const uint16_t*>(source.weights) + output * inputs;
  float* const floats = thread_scratch(inputs + kLanes);
  for (int64_t k = 0; k < inputs; k += kLanes) {
    Halves some = {};
    if (k + kLanes <= inputs)
      some = load<Halves>(from + k);
    else
      __builtin_memcpy(&some, from + k, (inputs - k) * sizeof(uint16_t));
    const bool is_half = source.type == WeightType::float16;
    store(floats + k, is_half ? widen(some) : (Vec)(__builtin_convertvector(some, Bits) << 16));
  }
  return floats;
}

void pack_column(const Matrix& matrix, char* panel, int half, int lane, const Source& source,
                 int64_t output) {
  if (is_scaled(matrix.type))
    return with_scaled_type(matrix.type, [&]<typename Panel>(Panel) {
      Panel::pack_column(matrix, panel, half, lane, source, output);
    });
  const float* weights = widened(source, matrix.inputs, output);
  if (matrix.type == WeightType::eight_bit)
    return pack_eight_bit_column(matrix, panel, half, lane, weights);
  if (is_sixteen_bit(matrix.type))
    return SixteenBitPanel(matrix, panel).pack_column(half, lane, weights);
  float* const to = reinterpret_cast<float*>(panel) + half * kLanes + lane;
  for (int64_t k = 0; k < matrix.inputs; ++k) to[k * kPanelWidth] = weights[k];
}

void pack_panel(const Matrix& matrix, int64_t panel, const Source* sources, char* to) {
  for (int64_t column = panel * kPanelWidth; column < (panel + 1) * kPanelWidth; ++column) {
    const int half = column / kLanes % 2, lane = column % kLanes;
    const int64_t output = matrix.gated ? panel * kLanes + lane : column;
    if (output >= matrix.outputs) continue;
    const Source& source = sources[matrix.gated && half];
    pack_column(matrix, to, half, lane, source, output);
    if (source.bias) matrix.bias[column] = source.bias[output];
  }
}

// The matrix arrives zeroed, which pads its last panels.
void pack(ThreadPool& pool, const Matrix& matrix, const Source* sources) {
  parallel(pool, matrix.panel_count, [&](int64_t panel) {
    char* const to = panel_start(matrix, panel);
    if (!is_compact(matrix, kLanes)) return pack_panel(matrix, panel, sources, to);
    const int64_t bytes = SixteenBitPanel(matrix, to).whole_bytes();
    char* const whole = reinterpret_cast<char*>(thread_scratch(bytes / 4, Scratch::weights));
    __builtin_memset(whole, 0, bytes);
    pack_panel(matrix, panel, sources, whole);
    SixteenBitPanel(matrix, whole).copy_compact(to);
  });
}

// Reading rows back out of the panels lets a tied embedding and head share one copy.
void read_row(const Matrix& matrix, int64_t id, float* out) {
  if (id < 0 || id >= matrix.outputs) {
    __builtin_memset(out, 0, matrix.inputs * sizeof(float));
    return;
  }
  char* const panel = panel_start(matrix, id / kPanelWidth);
  if (is_sixteen_bit(matrix.type))
    with_round_type(matrix, [&]<typename Round>(Round) {
      SixteenBitPanel(matrix, panel).read_column<Round>(id / kLanes % 2, id % kLanes, out);
    });
  else
    for (int64_t k = 0; k < matrix.inputs; ++k)
      out[k] = reinterpret_cast<const float*>(panel)[k * kPanelWidth + id % kPanelWidth];
}

void lookup(ThreadPool& pool, const Matrix& matrix, const int64_t* ids, int64_t rows, float* out) {
  for_each_row(pool, rows,
               [&](int64_t row) { read_row(matrix, ids[row], out + row * matrix.inputs); });
}

}  // namespace
}  // namespace shardmesh
