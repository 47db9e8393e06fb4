// Packs weights that come from Python, after checking them, and keeps them alive.
#pragma once

#include <memory>
#include <optional>
#include <tuple>

#include "arrays.h"
#include "matrix_shape.h"
#include "weight_arena.h"

namespace shardmesh {

using Scales = nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
// The weights' bytes, the bias, the scales and the zeros.
using Unpacked = std::tuple<Array<const uint8_t, 2>, std::optional<Vector>, std::optional<Scales>,
                            std::optional<Scales>>;

struct PackedMatrix {
  std::shared_ptr<Matrix> matrix;
  const KernelSet* packed_by;
  std::shared_ptr<char> memory;
  int64_t bytes;
  int64_t width;  // of the rows that it takes. With an order, they may be wider.

  bool takes(int64_t row_width) const {
    return matrix->order ? row_width >= width : row_width == width;
  }
};

class Packer {
 public:
  Packer(const KernelSet& set, ThreadPool& pool) : set_(set), pool_(pool) {}

  PackedMatrix pack(WeightType type, bool to_eight_bits, Activation activation,
                    const std::vector<Unpacked>& parts, const std::vector<int32_t>& order) {
    require(parts.size() == 1 || parts.size() == 2, "a matrix is plain or gated");
    require(parts.size() == 2 || activation != Activation::clamped_swiglu,
            "clamped_swiglu needs a gate and a value");
    require(!to_eight_bits || !is_scaled(type), "only plain floats can be rounded to 8 bits");
    require(order.empty() || is_scaled(type), "only quantized weights have an order");
    Matrix matrix = shape_of(type, parts[0]);
    std::vector<Source> sources;
    for (const Unpacked& part : parts) sources.push_back(source_of(matrix, part));
    require(order.empty() || (std::ssize(order) == matrix.inputs && std::ranges::min(order) >= 0),
            "the order does not match the inputs");
    if (to_eight_bits) matrix.type = WeightType::eight_bit;
    matrix.gated = parts.size() == 2;
    matrix.activation = activation;
    matrix.has_vnni = set_.has_vnni;
    matrix.shares_scales = (type == WeightType::fp8 || type == WeightType::scaled_int8) &&
                           has_shared_scales(matrix, sources.front(), set_.lanes) &&
                           has_shared_scales(matrix, sources.back(), set_.lanes);
    size_panels(matrix, set_.lanes);

    const bool has_bias = sources.front().bias || sources.back().bias;
    Header& header = next_header();
    header = {.matrix = matrix,
              .order_bytes = round_up(order.size() * sizeof(int32_t), 64),
              .bias_bytes = has_bias * matrix.panel_count * 2 * set_.lanes * int64_t{sizeof(float)},
              .width = order.empty() ? matrix.inputs : std::ranges::max(order) + int64_t{1}};
    PackedMatrix packed = place(header);
    std::ranges::copy(order, reinterpret_cast<int32_t*>(packed.memory.get()));
    set_.pack(pool_, *packed.matrix, sources.data());
    return packed;
  }

  // The next of the matrices that another process has packed into the arena's file.
  PackedMatrix map_next() { return place(next_header()); }

  WeightArena arena;

 private:
  // It lies before its matrix, whose pointers it leaves unset.
  struct Header {
    Matrix matrix;
    int64_t order_bytes, bias_bytes, width;
  };

  Header& next_header() { return *reinterpret_cast<Header*>(arena.take(sizeof(Header)).get()); }

  // By value, since the next region may be the end of the header's.
  PackedMatrix place(const Header header) {
    const auto matrix = std::make_shared<Matrix>(header.matrix);
    const int64_t before_panels = header.order_bytes + header.bias_bytes;
    const int64_t bytes = before_panels + matrix->panel_count * matrix->panel_bytes;
    auto memory = arena.take(bytes);
    char *const start = memory.get(), *const panels = start + before_panels;
    if (header.order_bytes) matrix->order = reinterpret_cast<int32_t*>(start);
    if (header.bias_bytes) matrix->bias = reinterpret_cast<float*>(start + header.order_bytes);
    matrix->panels = panels;
    if (const auto before = last_packed_.lock())
      before->next = {panels, matrix->panel_count, matrix->panel_bytes, matrix->type};
    last_packed_ = matrix;
    return {matrix, &set_, std::move(memory), bytes, header.width};
  }

  struct Widths {
    int weight, scale;  // in bits
  };

  static Widths widths_of(WeightType type) {
    switch (type) {
      case WeightType::float32:
        return {32, 0};
      case WeightType::four_bit:
        return {4, 16};
      case WeightType::mxfp4:
        return {4, 8};
      case WeightType::fp8:
      case WeightType::scaled_int8:
        return {8, 32};
      default:
        return {16, 0};
    }
  }

  static Matrix shape_of(WeightType type, const Unpacked& part) {
    const auto& [weights, _, scales, zeros] = part;
    const int64_t inputs = 8 * weights.shape(1) / widths_of(type).weight;
    const int64_t groups = scales ? scales->shape(1) : 0;
    require(!widths_of(type).scale || (groups && inputs && inputs % (kInputsAtOnce * groups) == 0),
            "quantized weights need whole groups of a multiple of four inputs");
    require(!zeros || type == WeightType::four_bit, "only 4-bit integers have zeros");
    return {.outputs = int64_t(weights.shape(0)),
            .inputs = inputs,
            .type = type,
            .group = groups ? inputs / groups : 0,
            .has_zeros = zeros.has_value()};
  }

  static Source source_of(const Matrix& matrix, const Unpacked& part) {
    const auto& [weights, bias, scales, zeros] = part;
    const Widths widths = widths_of(matrix.type);
    require_shape(weights, matrix.outputs, matrix.inputs * widths.weight / 8,
                  "gate and value differ in shape");
    require(!bias || int64_t(bias->size()) == matrix.outputs, "a bias needs one value per output");
    require(scales.has_value() == (widths.scale > 0) && zeros.has_value() == matrix.has_zeros,
            "the scales and zeros do not match the weights' type");
    const auto checked = [&](const std::optional<Scales>& array) -> const void* {
      if (!array) return nullptr;
      require(array->dtype().bits == widths.scale, "the scales or zeros have the wrong type");
      require_shape(*array, matrix.outputs, matrix.inputs / matrix.group,
                    "the groups do not match");
      return array->data();
    };
    return {weights.data(), matrix.type, data_of(bias), checked(scales),
            static_cast<const uint16_t*>(checked(zeros))};
  }

  const KernelSet& set_;
  ThreadPool& pool_;
  std::weak_ptr<Matrix> last_packed_;
};

}  // namespace shardmesh
