// Weights as the kernels take them: before packing, packed, and as the experts of a MoE layer.
#pragma once

#include <cstdint>

namespace shardmesh {

constexpr int kInputsAtOnce = 4;        // a panel is padded to a multiple
constexpr int64_t kEightBitGroup = 32;  // a row's inputs that share a scale
constexpr int64_t kMostLanes = 16;
constexpr int64_t kPanelPairOutputs = 4 * kMostLanes;  // fill whole pairs of panels

static constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

// As they are packed, 16-bit floats are rounded to int16, and eight_bit weights to int8. The others
// keep the numbers that they have.
enum class WeightType { bfloat16, float16, float32, four_bit, eight_bit, fp8, scaled_int8, mxfp4 };
enum class Activation { none, silu, gelu_tanh, relu, relu2, sigmoid, clamped_swiglu, gelu };

struct Panels {
  const char* start;
  int64_t count, bytes;
  WeightType type;
};

// Weights packed into panels of two vectors' width. A panel holds all inputs, one after another.
// In a gated matrix a panel's first vector is the gate and its second the value that it scales.
struct Matrix {
  void* panels;
  float* bias;  // in panel order; null if the layer has none
  int64_t panel_count;
  int64_t panel_bytes;
  int64_t outputs;
  int64_t inputs;
  WeightType type;
  bool gated;
  Activation activation;
  int64_t group;         // the inputs that share a scale
  bool has_zeros;        // with four_bit
  bool shares_scales;    // with fp8 and scaled_int8: a vector's columns all have the same
  bool has_vnni;         // that of its kernel set
  const int32_t* order;  // where in a row each input is; null if they are in order
  // The matrix that was packed after it, which is mostly the one to be used after it. It is only
  // ever fetched, so it may be gone.
  Panels next;
};

// See isa/matmul/scaled.h.
static constexpr bool is_scaled(WeightType type) {
  return type > WeightType::float32 && type != WeightType::eight_bit;
}

static constexpr int64_t panel_scale_bytes(const Matrix& matrix, int64_t lanes) {
  int64_t bytes = matrix.shares_scales ? 4 : 4 * lanes;  // for one vector and group
  if (matrix.type == WeightType::four_bit) bytes = (matrix.has_zeros ? 4 : 2) * lanes;
  if (matrix.type == WeightType::mxfp4) bytes = lanes;
  return round_up(matrix.inputs / matrix.group * 2 * bytes, 4 * lanes);
}

static constexpr bool is_sixteen_bit(WeightType type) { return type < WeightType::float32; }

// See isa/matmul/sixteen_bit.h. Of the instruction sets, only AVX-512 unpacks it quickly.
constexpr int64_t kCompactLanes = 16;
static constexpr bool is_compact(const Matrix& matrix, int64_t lanes) {
  return matrix.type == WeightType::bfloat16 && lanes == kCompactLanes;
}

// Weights before packing, as [output][input].
struct Source {
  const void* weights;  // with 4 bits, two to a byte, the low half first
  WeightType type;      // the matrix's, unless that is to have 8 bits
  const float* bias;    // or null
  // As [output][group]: float16 with four_bit, exponents with mxfp4, and otherwise float32.
  const void* scales;
  const uint16_t* zeros;  // likewise, in float16; or null
};

// One adapter's two factors for one matrix, in float16. Stacked layers have their ranks in a row.
struct Lora {
  const uint16_t* a;      // [rank / lanes][input][lane]
  const float* scales;    // of each rank
  const uint16_t* b;      // [vector of the panels][depth][lane]
  const int32_t* firsts;  // for each vector: the first of the `depth` ranks that it reads
  int64_t rank, depth;
};

// A row's adapter, or null, and the row times that adapter's first factor.
struct LoraRow {
  const Lora* lora;
  float* shrunk;
};

// How a MoE layer picks a row's experts. They come from the best groups only.
struct Routing {
  int64_t experts, chosen, groups, chosen_groups;
  bool is_softmax;  // otherwise a score is a sigmoid
  bool normalizes;
  const float *choice_bias, *scales;
};

struct Expert {
  const Matrix *gate_up, *down;
};

struct Moe {
  Routing routing;
  const Matrix* router;
  int64_t first, count;  // the numbers of this rank's experts
  const Expert* experts;
};

// The rows that chose each expert in turn, and their weights.
struct Assignments {
  int32_t* starts;  // for each expert, and then the end
  int32_t* rows;
  float* weights;
};

}  // namespace shardmesh
