// The names that Python sees.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "checked_kernels.h"

namespace shardmesh {

void bind_exchange(nb::module_&);

namespace {

using namespace nb::literals;

void bind_weights(nb::module_& module) {
  module.attr("PANEL_PAIR_OUTPUTS") = kPanelPairOutputs;
  nb::enum_<WeightType>(module, "WeightType")
      .value("bfloat16", WeightType::bfloat16)
      .value("float16", WeightType::float16)
      .value("float32", WeightType::float32)
      .value("four_bit", WeightType::four_bit)
      .value("fp8", WeightType::fp8)
      .value("scaled_int8", WeightType::scaled_int8)
      .value("mxfp4", WeightType::mxfp4);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("relu", Activation::relu)
      .value("relu2", Activation::relu2)
      .value("sigmoid", Activation::sigmoid)
      .value("clamped_swiglu", Activation::clamped_swiglu)
      .value("gelu", Activation::gelu);
  nb::class_<PackedMatrix>(module, "PackedMatrix").def_ro("nbytes", &PackedMatrix::bytes);
  nb::class_<PackedMoe>(module, "PackedMoe")
      .def(nb::init<PackedMatrix, std::vector<float>, std::vector<float>, int64_t, int64_t, int64_t,
                    bool, bool, int64_t, std::vector<PackedMoe::Pair>>());
  nb::class_<PackedLoras>(module, "PackedLoras")
      .def(nb::init<>())
      .def("set", &PackedLoras::set)
      .def("clear", &PackedLoras::clear);
  nb::class_<LoraStack>(module, "LoraStack")
      .def(nb::init<size_t>())
      .def(
          "__getitem__",
          [](LoraStack& self, size_t index) -> PackedLoras& { return self.matrices.at(index); },
          nb::rv_policy::reference_internal);
  nb::class_<Routed>(module, "Routed").def_ro("starts", &Routed::starts);
  nb::class_<HeldNorm>(module, "Norm")
      .def("__init__", [](HeldNorm* self, std::vector<float> weight, std::vector<float> bias,
                          int64_t width, float epsilon, bool centered) {
        require(width > 0 && weight.size() % width == 0, "the weight has no whole heads");
        require(bias.empty() || std::ssize(bias) == width, "weight and bias do not match");
        new (self) HeldNorm{std::move(weight), std::move(bias), width, epsilon, centered};
      });
}

void bind_layouts(nb::module_& module) {
  nb::class_<StepLayout>(module, "StepLayout")
      .def(nb::init<std::vector<StepLayout::Chunk>, const StepLayout::Positions&,
                    const StepLayout::Rope&, float, int64_t, float, bool>());
  nb::class_<LoraStep>(module, "LoraStep").def(nb::init<std::vector<uint32_t>>());
  nb::class_<StateLayout>(module, "StateLayout")
      .def(nb::init<const std::vector<StateLayout::Chunk>&>());
  module.attr("INT16_HEAD_UNIT") = kMostLanes;
  nb::enum_<CacheType>(module, "CacheType")
      .value("fp8", CacheType::fp8)
      .value("float16", CacheType::float16)
      .value("int16", CacheType::int16);
  nb::class_<Heads>(module, "Heads")
      .def("__init__", [](Heads* self, int64_t queries, int64_t size, int64_t group_size,
                          int64_t group_offset, CacheType cache_type) {
        require(queries > 0 && size > 0 && 0 <= group_offset && group_offset < group_size &&
                    (cache_type != CacheType::int16 || size % kMostLanes == 0),
                "no such layout of heads");
        const int64_t kvs = (group_offset + queries - 1) / group_size + 1;
        new (self) Heads{queries, kvs, size, group_size, group_offset, cache_type};
      });
  nb::class_<LatentHeads>(module, "LatentHeads")
      .def("__init__", [](LatentHeads* self, int32_t queries, int32_t size, int32_t rope_size,
                          int32_t value_bytes) {
        require(queries > 0 && size > 0 && rope_size >= 0 && (value_bytes == 1 || value_bytes == 2),
                "no such layout of heads");
        new (self) LatentHeads{queries, size, rope_size, value_bytes};
      });
  nb::class_<StateHeads>(module, "StateHeads")
      .def("__init__",
           [](StateHeads* self, int16_t groups, int16_t group_size, int16_t key_size,
              int16_t value_size, int16_t conv_size, bool is_delta) {
             require(std::min({groups, group_size, key_size, value_size, conv_size}) > 0,
                     "no such layout of heads");
             new (self) StateHeads{groups, group_size, key_size, value_size, conv_size, is_delta};
           })
      .def_prop_ro("state_floats", [](const StateHeads& self) { return state_floats(self); });
}

void bind_kernels(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const KernelSet* set : usable_kernel_sets()) names.emplace_back(set->name);
    return names;
  });
  const auto loras = "loras"_a = nb::none(), step = "step"_a = nb::none();
  // Without noconvert, an array of another type would be copied, and writes to it lost.
  nb::class_<Kernels>(module, "Kernels")
      .def(nb::init<const std::string&, int>())
      .def_prop_ro("lanes", &Kernels::lanes)
      .def("pack", &Kernels::pack, without_gil)
      .def("pack_into", &Kernels::pack_into)
      .def("map_next", &Kernels::map_next)
      .def("seal", &Kernels::seal)
      .def("matmul", &Kernels::matmul)
      .def("matmul_with_loras", &Kernels::matmul_with_loras)
      .def("matmul_per_head", &Kernels::matmul_per_head, "matrix"_a, "heads"_a, "outputs"_a, "x"_a,
           loras, step)
      .def("route", &Kernels::route, "layer"_a, "x"_a, loras, step, without_gil)
      .def("expert_neurons", &Kernels::expert_neurons, "layer"_a, "routed"_a, "x"_a, loras, step)
      .def("expert_results", &Kernels::expert_results, "layer"_a, "routed"_a, "x"_a, loras, step)
      .def("sum_results", &Kernels::sum_results)
      .def("lookup", &Kernels::lookup)
      .def("add_norm", &Kernels::add_norm, "norm"_a, "x"_a, "residual"_a.noconvert())
      .def("norm_heads", &Kernels::norm_heads, "norm"_a, "x"_a.noconvert(), without_gil)
      .def("attend", &Kernels::attend, "heads"_a, "step"_a, "qkv"_a, "sinks"_a.none(),
           "cache"_a.noconvert())
      .def("attend_latents", &Kernels::attend_latents, "heads"_a, "step"_a, "queries"_a, "ropes"_a,
           "latents"_a, "selection"_a.none(), "cache"_a.noconvert())
      .def("select_tokens", &Kernels::select_tokens, "step"_a, "queries"_a, "keys"_a, "weights"_a,
           "cache"_a.noconvert(), "selection"_a.noconvert(), without_gil)
      .def("recur", &Kernels::recur, "heads"_a, "step"_a, "weights"_a, "qkv"_a, "rates"_a,
           "states"_a.noconvert(), "layer"_a)
      .def("sample", &Kernels::sample, without_gil);
}

}  // namespace
}  // namespace shardmesh

NB_MODULE(_kernels, module) {
  shardmesh::bind_weights(module);
  shardmesh::bind_layouts(module);
  shardmesh::bind_kernels(module);
  shardmesh::bind_exchange(module);
}
