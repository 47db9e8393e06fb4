// The kernels as Python calls them. Every shape is checked, so that no call can reach stray memory.
#pragma once

#include <string>

#include "instruction_sets.h"
#include "packed_lora.h"
#include "packed_moe.h"
#include "state_layout.h"
#include "step_layout.h"
#include "thread_pool.h"

namespace shardmesh {

inline const KernelSet& kernel_set_named(const std::string& name) {
  for (const KernelSet* set : usable_kernel_sets())
    if (name == set->name) return *set;
  throw std::invalid_argument("this processor cannot run the instruction set " + name);
}

struct HeldNorm {
  std::vector<float> weight, bias;
  int64_t width;
  float epsilon;
  bool centered;

  Norm norm() const {
    return {weight.data(), bias.empty() ? nullptr : bias.data(), width, epsilon, centered};
  }
};

class Kernels {
 public:
  Kernels(const std::string& instruction_set, int threads)
      : set_(kernel_set_named(instruction_set)), pool_(std::max(1, threads)) {}

  PackedMatrix pack(WeightType type, bool to_eight_bits, Activation activation,
                    const std::vector<Unpacked>& parts, const std::vector<int32_t>& order) {
    return packer_.pack(type, to_eight_bits, activation, parts, order);
  }

  void pack_into(int file, bool is_filled) { packer_.arena.use_file(file, is_filled); }
  PackedMatrix map_next() { return packer_.map_next(); }
  int64_t lanes() const { return set_.lanes; }
  void seal() { packer_.arena.seal(); }

  NewRows matmul(const PackedMatrix& packed, const Rows& x) {
    const Matrix& matrix = own(packed);
    require(packed.takes(x.shape(1)), "x does not match the matrix");
    return new_rows(x.shape(0), matrix.outputs, [&](float* out) {
      set_.matmul(pool_, matrix, x.data(), x.shape(1), x.shape(0), nullptr, out);
    });
  }

  NewRows matmul_with_loras(const PackedMatrix& packed, const PackedLoras& loras,
                            const LoraStep& step, const Rows& x) {
    const Matrix& matrix = own(packed);
    const size_t rows = x.shape(0), width = x.shape(1);
    require(packed.takes(width) && step.slots.size() == rows, "x does not match the step");
    const LoraRow* shrunk = shrunk_.fill(set_, pool_, x.data(), width, rows, [&](size_t row) {
      return loras.find(step.slots[row], matrix, set_.lanes, width);
    });
    return new_rows(rows, matrix.outputs, [&](float* out) {
      set_.matmul(pool_, matrix, x.data(), width, rows, shrunk, out);
    });
  }

  // Here and below, `step` is null unless a row has an adapter.
  NewRows matmul_per_head(const PackedMatrix& packed, int32_t heads, int32_t outputs, const Rows& x,
                          const LoraStack* loras, const LoraStep* step) {
    const Matrix& matrix = own(packed);
    require(heads > 0 && matrix.outputs == heads * round_up(outputs, kPanelPairOutputs) &&
                outputs > 0 && !matrix.gated && !matrix.bias && !matrix.order,
            "the matrix does not match the heads");
    const size_t rows = x.shape(0), inputs = matrix.inputs;
    require_shape(x, rows, heads * inputs, "x does not match the matrix");
    std::vector<LoraRow> by_head;
    if (is_adapted(loras, heads, step, rows)) {
      Matrix head = matrix;
      head.outputs = outputs;
      const LoraRow* shrunk =
          shrunk_.fill(set_, pool_, x.data(), inputs, rows * heads, [&](size_t at) {
            return loras->matrices[at % heads].find(step->slots[at / heads], head, set_.lanes, inputs);
          });
      for (size_t at = 0; shrunk && at < rows * heads; ++at)
        by_head.push_back(shrunk[at % rows * heads + at / rows]);
    }
    return new_rows(rows, int64_t{heads} * outputs, [&](float* out) {
      set_.matmul_per_head(pool_, matrix, heads, outputs, x.data(), rows,
                           by_head.empty() ? nullptr : by_head.data(), out);
    });
  }

  Routed route(const PackedMoe& layer, const Rows& x, const LoraStack* loras,
               const LoraStep* step) {
    const Matrix& router = own(layer.router);
    const int64_t rows = x.shape(0), width = x.shape(1), choices = rows * layer.moe.routing.chosen;
    require(layer.router.takes(width), "x does not match the router");
    Routed routed = {rows, std::vector<int32_t>(layer.moe.routing.experts + 1),
                     std::vector<int32_t>(choices), std::vector<float>(choices)};
    const LoraRow* shrunk = nullptr;
    if (is_adapted(loras, 1 + 2 * layer.moe.count, step, rows))
      shrunk = shrunk_.fill(set_, pool_, x.data(), width, rows, [&](size_t row) {
        return loras->matrices[0].find(step->slots[row], router, set_.lanes, width);
      });
    set_.route(pool_, layer.moe, x.data(), width, rows, shrunk, routed.assignments());
    return routed;
  }

  NewRows expert_neurons(const PackedMoe& layer, Routed& routed, const Rows& x,
                         const LoraStack* loras, const LoraStep* step) {
    own(layer.router);
    const Moe& moe = layer.moe;
    const int64_t width = x.shape(1), count = routed.own_count(moe);
    require(layer.takes<0>(width) && int64_t(x.shape(0)) == routed.row_count,
            "x does not match the experts");
    const LoraRow* shrunk = nullptr;
    if (is_adapted(loras, 1 + 2 * moe.count, step, routed.row_count)) {
      picked_.resize(std::max<size_t>(count * width, picked_.size()));
      for (int64_t at = 0; at < count; ++at)
        std::copy_n(x.data() + routed.rows[routed.starts[moe.first] + at] * width, width,
                    &picked_[at * width]);
      shrunk = shrink_assigned<0>(moe, routed, picked_.data(), width, *loras, *step);
    }
    return new_rows(count, moe.experts->gate_up->outputs, [&](float* out) {
      set_.expert_neurons(pool_, moe, routed.assignments(), x.data(), width, shrunk, out);
    });
  }

  NewRows expert_results(const PackedMoe& layer, Routed& routed, const Rows& x,
                         const LoraStack* loras, const LoraStep* step) {
    own(layer.router);
    const Moe& moe = layer.moe;
    require(layer.takes<1>(x.shape(1)) && int64_t(x.shape(0)) == routed.own_count(moe),
            "the width of the neurons does not match the experts");
    const LoraRow* shrunk = nullptr;
    if (is_adapted(loras, 1 + 2 * moe.count, step, routed.row_count))
      shrunk = shrink_assigned<1>(moe, routed, x.data(), x.shape(1), *loras, *step);
    return new_rows(x.shape(0), moe.experts->down->outputs, [&](float* out) {
      set_.expert_results(pool_, moe, routed.assignments(), x.data(), x.shape(1), shrunk, out);
    });
  }

  // `results` has a row for each assignment from `first` on.
  NewRows sum_results(Routed& routed, uint32_t first, const Rows& results) {
    const size_t end = first + results.shape(0), width = results.shape(1);
    require(end <= routed.rows.size(), "the results do not match the choices");
    return new_rows(routed.row_count, width, [&](float* out) {
      set_.sum_results(pool_, routed.assignments(), first, end, results.data(), width,
                       routed.row_count, out);
    });
  }

  NewRows lookup(const PackedMatrix& packed, const Array<const int64_t, 1>& ids) {
    const Matrix& matrix = own(packed);
    require(!matrix.gated && !matrix.order && matrix.type <= WeightType::float32,
            "it has no rows to look up");
    return new_rows(ids.size(), matrix.inputs,
                    [&](float* out) { set_.lookup(pool_, matrix, ids.data(), ids.size(), out); });
  }

  NewRows add_norm(const HeldNorm& held, const Rows& x, const Rows& residual) {
    const Norm norm = held.norm();
    require(std::ssize(held.weight) == norm.width, "the norm has several heads");
    for (const Rows* rows : {&x, &residual})
      require_shape(*rows, x.shape(0), norm.width, "x, residual and the norm do not match");
    return new_rows(x.shape(0), norm.width, [&](float* out) {
      set_.add_norm(pool_, norm, x.data(), residual.data(), x.shape(0), out);
    });
  }

  void norm_heads(const HeldNorm& held, const Rows& x) {
    require(held.weight.size() <= x.shape(1), "x has fewer heads than the norm");
    set_.norm_heads(pool_, held.norm(), held.weight.size() / held.width, x.data(), x.shape(0),
                    x.shape(1));
  }

  NewRows attend(Heads heads, const StepLayout& step, const Rows& qkv,
                 const std::optional<Vector>& sinks, const Cache& cache) {
    const int64_t value_bytes = heads.cache_type == CacheType::fp8 ? 1 : 2;
    require_fit(step, heads.size, cache, heads.kvs * 2 * heads.size * value_bytes);
    heads.has_vnni = set_.has_vnni;
    const int64_t width = heads.queries * heads.size;
    const int64_t kv_width = int64_t(qkv.shape(1)) == width ? 0 : 2 * heads.kvs * heads.size;
    require_shape(qkv, step.rows, width + kv_width, "qkv does not match the step");
    require(!sinks || int64_t(sinks->size()) == heads.queries, "each head needs one sink");
    const size_t floats = step.partials * heads.queries * partial_floats(heads.size);
    partials_.resize(std::max(floats, partials_.size()));
    return new_rows(step.rows, width, [&](float* out) {
      set_.attend(pool_, heads, step.batch, {qkv.data(), width + kv_width, data_of(sinks)},
                  cache.data(), partials_.data(), out);
    });
  }

  NewRows attend_latents(const LatentHeads& heads, const StepLayout& step, const Rows& queries,
                         const Rows& ropes, const Rows& latents,
                         const std::optional<Array<const int32_t, 2>>& selection,
                         const Cache& cache) {
    const int64_t width = heads.size + heads.rope_size;
    require_fit(step, heads.rope_size, cache, width * heads.value_bytes);
    require(step.is_plain, "latent attention is causal, and has neither windows nor caps");
    require_shape(queries, step.rows, heads.queries * heads.size,
                  "the queries do not match the step");
    require_shape(ropes, step.rows, heads.queries * heads.rope_size,
                  "the ropes do not match the step");
    require_shape(latents, step.rows, width, "the latents do not match the step");
    const int64_t chosen = selection ? selection->shape(1) : 0;
    require(!selection || (int64_t(selection->shape(0)) == step.rows && chosen > 0 &&
                           step.sees(selection->data(), chosen)),
            "the selection does not match the step");
    const LatentRows rows = {queries.data(), ropes.data(), latents.data(), data_of(selection),
                             chosen};
    return new_rows(step.rows, heads.queries * heads.size, [&](float* out) {
      set_.attend_latents(pool_, heads, step.batch, rows, cache.data(), out);
    });
  }

  void select_tokens(const StepLayout& step, const Rows& queries, const Rows& keys,
                     const Rows& weights, const Cache& cache, const Array<int32_t, 2>& selection) {
    const Indexer indexer = {int64_t(weights.shape(1)), int64_t(keys.shape(1)),
                             int64_t(selection.shape(1))};
    require(indexer.heads && indexer.size && indexer.chosen, "no such indexer");
    require_fit(step, indexer.size, cache, indexer.size * sizeof(uint16_t));
    require_shape(queries, step.rows, indexer.heads * indexer.size,
                  "the queries do not match the step");
    for (size_t rows : {keys.shape(0), weights.shape(0), selection.shape(0)})
      require(rows == queries.shape(0), "the indexer's rows do not match the step");
    set_.select_tokens(pool_, indexer, step.batch, queries.data(), keys.data(), weights.data(),
                       cache.data(), selection.data());
  }

  // In the order of Recurrence.
  using SmallWeights =
      std::tuple<Vector, std::optional<Vector>, Vector, Vector, std::optional<Vector>>;
  // `states` is [slot][layer][float].
  NewRows recur(const StateHeads& heads, const StateLayout& step, const SmallWeights& weights,
                const Rows& qkv, const Rows& rates, const Array<float, 3>& states, size_t layer) {
    const auto& [conv, conv_bias, log_decay, step_bias, skip] = weights;
    const size_t rows = step.batch.rows, count = heads.groups * heads.group_size;
    const size_t channels = conv_channels(heads), floats = state_floats(heads);
    require(conv.size() == channels * heads.conv_size &&
                (!conv_bias || conv_bias->size() == channels) && log_decay.size() == count &&
                step_bias.size() == count && (!skip || skip->size() == count),
            "the weights do not match the heads");
    require_shape(qkv, rows, channels, "qkv does not match the step");
    require_shape(rates, rows, count * (heads.is_delta ? 2 : 1), "the rates do not match the step");
    require(int64_t(states.shape(0)) >= step.slots_needed && layer < states.shape(1) &&
                states.shape(2) == floats,
            "the states have no such slot or layer");
    const Recurrence small = {conv.data(), data_of(conv_bias), log_decay.data(), step_bias.data(),
                              data_of(skip)};
    const States own = {states.data() + layer * floats, int64_t(states.shape(1) * floats)};
    return new_rows(rows, count * heads.value_size, [&](float* out) {
      set_.recur(pool_, heads, step.batch, small, qkv.data(), rates.data(), own, out);
    });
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
  static bool is_adapted(const LoraStack* loras, size_t matrices, const LoraStep* step,
                         size_t rows) {
    require(!step || (loras && loras->matrices.size() == matrices && step->slots.size() == rows),
            "the adapters do not match the step");
    return step;
  }

  // For gate and up (0) or down (1). `x` has a row for each assignment to the rank's experts.
  template <int Which>
  const LoraRow* shrink_assigned(const Moe& moe, const Routed& routed, const float* x,
                                 int64_t width, const LoraStack& loras, const LoraStep& step) {
    const int32_t* const starts = &routed.starts[moe.first];
    return shrunk_.fill(set_, pool_, x, width, routed.own_count(moe), [&](int64_t own_row) {
      const int64_t at = starts[0] + own_row;
      const int64_t expert = std::upper_bound(starts, starts + moe.count, at) - starts - 1;
      const Matrix& matrix = Which ? *moe.experts[expert].down : *moe.experts[expert].gate_up;
      return loras.matrices[1 + 2 * expert + Which].find(step.slots[routed.rows[at]], matrix,
                                                         set_.lanes, width);
    });
  }

  static void require_fit(const StepLayout& step, int64_t rotated_size, const Cache& cache,
                          int64_t token_bytes) {
    require(2 * step.batch.pairs <= rotated_size, "the rope frequencies do not match the heads");
    require_shape(cache, std::max<size_t>(cache.shape(0), step.blocks_needed),
                  kBlockTokens * token_bytes / sizeof(uint16_t),
                  "the cache does not match the step");
  }

  const Matrix& own(const PackedMatrix& packed) const {
    require(packed.packed_by == &set_, "the matrix was packed for another instruction set");
    return *packed.matrix;
  }

  const KernelSet& set_;
  ThreadPool pool_;
  Packer packer_{set_, pool_};
  std::vector<float> partials_, picked_;
  ShrunkRows shrunk_;
};

}  // namespace shardmesh
