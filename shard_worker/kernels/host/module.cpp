// The Python face of the kernels. It checks every shape, so that no call can reach stray memory.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "exchange.h"
#include "instruction_sets.h"
#include "step_layout.h"
#include "thread_pool.h"
#include "weight_arena.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace shardmesh {
namespace {

template <typename T, int Dimensions>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Rows = Array<float, 2>;
using Vector = Array<const float, 1>;
using WeightBytes = Array<const uint8_t, 2>;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

template <typename A>
void require_shape(const A& array, size_t rows, size_t width, const char* message) {
  require(array.shape(0) == rows && array.shape(1) == width, message);
}

const KernelSet& kernel_set_named(const std::string& name) {
  for (const KernelSet* set : usable_kernel_sets())
    if (name == set->name) return *set;
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

struct PackedMatrix {
  Matrix matrix;
  const KernelSet* packed_by;
  std::shared_ptr<char> memory;
};

class Kernels {
 public:
  Kernels(const std::string& instruction_set, int threads)
      : set_(kernel_set_named(instruction_set)), pool_(std::max(1, threads)) {}

  PackedMatrix pack(WeightType type, const WeightBytes& first,
                    const std::optional<Vector>& first_bias,
                    const std::optional<WeightBytes>& second,
                    const std::optional<Vector>& second_bias) {
    const int64_t outputs = first.shape(0), row_bytes = first.shape(1);
    if (second) require_shape(*second, outputs, row_bytes, "gate and value differ in shape");
    for (const auto* bias : {&first_bias, &second_bias})
      require(!*bias || (*bias)->size() == first.shape(0), "a bias needs one value per output");
    const int64_t pair_outputs = set_.lanes * (second ? 2 : 4);  // products take panels in pairs
    const int64_t panels = 2 * ((outputs + pair_outputs - 1) / pair_outputs);
    const int64_t columns = panels * 2 * set_.lanes;
    auto memory = arena_.take(columns * (row_bytes + sizeof(float)));
    const Matrix matrix = {.panels = memory.get(),
                           .bias = reinterpret_cast<float*>(memory.get() + columns * row_bytes),
                           .panel_count = panels,
                           .outputs = outputs,
                           .inputs = row_bytes / (type == WeightType::float32 ? 4 : 2),
                           .type = type,
                           .gated = second.has_value()};
    const auto data = [](const auto& array) { return array ? array->data() : nullptr; };
    set_.pack(pool_, matrix, first.data(), data(second), data(first_bias), data(second_bias));
    return {matrix, &set_, std::move(memory)};
  }

  void product(const PackedMatrix& packed, const Rows& x, const Rows& out) {
    const Matrix& matrix = own(packed);
    require_shape(x, x.shape(0), matrix.inputs, "x does not match the matrix");
    require_shape(out, x.shape(0), matrix.outputs, "out does not match x and the matrix");
    set_.product(pool_, matrix, x.data(), x.shape(0), out.data());
  }

  void lookup(const PackedMatrix& packed, const Array<const int64_t, 1>& ids, const Rows& out) {
    const Matrix& matrix = own(packed);
    require(!matrix.gated, "a gated matrix has no rows to look up");
    require_shape(out, ids.size(), matrix.inputs, "out does not match ids and the matrix");
    set_.lookup(matrix, ids.data(), ids.size(), out.data());
  }

  void add_norm(const Rows& x, const Rows& residual, const Vector& weight, float epsilon,
                const Rows& out) {
    for (const Rows* rows : {&x, &residual, &out})
      require_shape(*rows, x.shape(0), weight.size(), "x, residual, weight and out do not match");
    set_.add_norm(pool_, x.data(), residual.data(), weight.data(), epsilon, x.shape(0),
                  weight.size(), out.data());
  }

  void attend(const Heads& heads, const StepLayout& step, const Rows& qkv,
              const Array<uint16_t, 2>& cache, const Rows& out) {
    require(step.head_size == heads.size, "the rope frequencies do not match the heads");
    require_shape(qkv, step.rows, (heads.queries + 2 * heads.kvs) * heads.size,
                  "qkv does not match the step");
    require_shape(out, step.rows, heads.queries * heads.size, "out does not match the step");
    require_shape(cache, std::max<size_t>(cache.shape(0), step.blocks_needed),
                  heads.kvs * 2 * kBlockTokens * heads.size, "the cache does not match the step");
    set_.attend(pool_, heads, step.batch(), qkv.data(), cache.data(), out.data());
  }

  using Draw = std::tuple<float, int64_t, float, float, uint64_t>;
  std::vector<int64_t> sample(const Rows& logits, const std::vector<Draw>& rows) {
    require(logits.shape(0) == rows.size() && logits.shape(1) > 0, "logits do not match the rows");
    std::vector<Sampling> samplings;
    for (const auto& [temperature, top_k, top_p, min_p, key] : rows)
      samplings.push_back({temperature, top_k, top_p, min_p, key});
    std::vector<int64_t> tokens(rows.size());
    set_.sample(pool_, logits.data(), samplings.data(), rows.size(), logits.shape(1),
                tokens.data());
    return tokens;
  }

 private:
  const Matrix& own(const PackedMatrix& packed) const {
    require(packed.packed_by == &set_, "the matrix was packed for another instruction set");
    return packed.matrix;
  }

  const KernelSet& set_;
  ThreadPool pool_;
  WeightArena arena_;
};

void bind_kernels(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : usable_kernel_sets()) names.emplace_back(set->name);
    return names;
  });
  nb::enum_<WeightType>(module, "WeightType")
      .value("bfloat16", WeightType::bfloat16)
      .value("float16", WeightType::float16)
      .value("float32", WeightType::float32);
  nb::class_<PackedMatrix>(module, "PackedMatrix");
  nb::class_<StepLayout>(module, "StepLayout")
      .def(nb::init<std::vector<StepLayout::Chunk>, const std::vector<float>&>());
  nb::class_<Heads>(module, "Heads")
      .def("__init__", [](Heads* self, int64_t queries, int64_t size, int64_t group_size,
                          int64_t group_offset) {
        require(queries > 0 && size > 0 && 0 <= group_offset && group_offset < group_size,
                "no such layout of heads");
        const int64_t kvs = (group_offset + queries - 1) / group_size + 1;
        new (self) Heads{queries, kvs, size, group_size, group_offset};
      });
  // Without noconvert, an array of another type would be copied, and writes to it lost.
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def("pack", &Kernels::pack, "type"_a, "first"_a, "first_bias"_a.none(), "second"_a.none(),
           "second_bias"_a.none(), without_gil)
      .def("product", &Kernels::product, "matrix"_a, "x"_a, "out"_a.noconvert(), without_gil)
      .def("lookup", &Kernels::lookup, "matrix"_a, "ids"_a, "out"_a.noconvert(), without_gil)
      .def("add_norm", &Kernels::add_norm, "x"_a, "residual"_a.noconvert(), "weight"_a, "epsilon"_a,
           "out"_a.noconvert(), without_gil)
      .def("attend", &Kernels::attend, "heads"_a, "step"_a, "qkv"_a, "cache"_a.noconvert(),
           "out"_a.noconvert(), without_gil)
      .def("sample", &Kernels::sample, without_gil);
}

void bind_exchange(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Exchange>(module, "Exchange")
      .def_static("bytes_needed", &Exchange::bytes_needed)
      .def(
          "__init__",
          [](Exchange* self, const Array<uint8_t, 1>& memory, int rank, int ranks, double timeout) {
            require(0 <= rank && rank < ranks, "no such rank");
            require(memory.size() >= Exchange::bytes_needed(ranks), "the memory is too small");
            new (self) Exchange(memory.data(), rank, ranks, std::chrono::duration<double>(timeout));
          },
          "memory"_a.noconvert(), "rank"_a, "ranks"_a, "timeout"_a, nb::keep_alive<1, 2>())
      .def(
          "all_reduce", [](Exchange& self, const Rows& x) { self.all_reduce(x.data(), x.size()); },
          "x"_a.noconvert(), without_gil)
      .def(
          "all_gather",
          [](Exchange& self, const Array<const uint8_t, 1>& mine, const Array<uint8_t, 2>& all) {
            require_shape(all, self.ranks(), mine.size(), "the result needs a row for each rank");
            self.all_gather(mine.data(), mine.size(), all.data());
          },
          "mine"_a, "gathered"_a.noconvert(), without_gil);
}

}  // namespace
}  // namespace shardmesh

NB_MODULE(_kernels, module) {
  shardmesh::bind_kernels(module);
  shardmesh::bind_exchange(module);
}
