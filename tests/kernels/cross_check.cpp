// Compares every kernel set that this processor can run with the baseline, which the Python tests
// compare with the reference. It needs no Python, so it also runs under an emulator or a sanitizer.
#include <cstdio>
#include <list>
#include <random>

#include "host/instruction_sets.h"
#include "host/matrix_shape.h"
#include "host/state_layout.h"
#include "host/step_layout.h"
#include "host/thread_pool.h"

using namespace shardmesh;
using Floats = std::vector<float>;

namespace {

// Runs each kernel on the same awkward shapes and random numbers, and collects all outputs.
class Trial {
 public:
  explicit Trial(const KernelSet& set) : set_(set) {
    for (WeightType type : {WeightType::bfloat16, WeightType::float16, WeightType::float32,
                            WeightType::four_bit, WeightType::eight_bit, WeightType::fp8,
                            WeightType::scaled_int8, WeightType::mxfp4})
      for (bool gated : {false, true}) matmuls(type, gated);
    for (bool gated : {false, true}) loras(gated);
    matmul_per_head();
    for (bool is_softmax : {false, true}) moe(is_softmax);
    norm();
    for (const Heads& heads : {Heads{1, 1, 2, 1, 0}, {4, 2, 64, 3, 2}, {7, 1, 74, 7, 0},
                               {3, 2, 10, 2, 0, CacheType::fp8},
                               {4, 2, 80, 3, 2, CacheType::int16, set.has_vnni},
                               {1, 1, 16, 1, 0, CacheType::int16, set.has_vnni}})
      attention(heads);
    latent_attention({5, 21, 6, 1}, {});
    latent_attention({3, 16, 2, 2}, {3, 10, 130});
    for (const StateHeads& heads : {StateHeads{2, 3, 19, 70, 4, true}, {1, 2, 5, 3, 1, false}})
      recurrence(heads);
    sampling();
  }

  Floats results;

 private:
  Floats random(int64_t count) {
    Floats values(count);
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(generator_);
    return values;
  }

  void keep(const Floats& values) { results.insert(results.end(), values.begin(), values.end()); }

  // Zeros that last as long as the trial. Each array is apart, so that a sanitizer sees its end.
  template <typename T>
  T* kept(int64_t count) {
    return reinterpret_cast<T*>(memory_.emplace_back(count * sizeof(T)).data());
  }

  // A plain quantized matrix shares its scales and has no zeros, and a gated one has an order.
  Matrix packed(WeightType type, bool gated, Activation activation, int64_t outputs,
                int64_t inputs) {
    // Bits that are numbers of moderate size in all types.
    std::vector<uint16_t> weights(4 * outputs * inputs);
    for (uint16_t& bits : weights) bits = 0x3c00 | (generator_() & 0x83fe);
    Matrix matrix = {.outputs = outputs,
                     .inputs = inputs,
                     .type = type,
                     .gated = gated,
                     .activation = activation,
                     .group = 16,
                     .has_zeros = gated,
                     .shares_scales = !gated,
                     .has_vnni = set_.has_vnni};
    size_panels(matrix, set_.lanes);
    matrix.panels = kept<char>(matrix.panel_count * matrix.panel_bytes);
    const bool has_bias = activation != Activation::none;
    if (has_bias) matrix.bias = kept<float>(matrix.panel_count * 2 * set_.lanes);
    if (is_scaled(type) && gated) {
      int32_t* order = kept<int32_t>(inputs);
      for (int64_t k = 0; k < inputs; ++k) order[k] = k * 7 % inputs;
      matrix.order = order;
    }
    const int64_t groups = outputs * inputs / matrix.group;
    const Floats bias = random(outputs), floats(groups, 0.002f);
    const std::vector<uint16_t> halves(groups, 0x2c00);
    const std::vector<uint8_t> exponents(groups, 123);
    const void* scales = floats.data();
    if (type == WeightType::four_bit) scales = halves.data();
    if (type == WeightType::mxfp4) scales = exponents.data();
    const uint16_t *first = weights.data(), *second = first + weights.size() / 2;
    const WeightType stored = type == WeightType::eight_bit ? WeightType::float16 : type;
    const Source sources[] = {{first, stored, has_bias ? bias.data() : nullptr, scales, second},
                              {second, stored, nullptr, scales, first}};
    set_.pack(pool_, matrix, sources);
    return matrix;
  }

  void matmuls(WeightType type, bool gated) {
    const int64_t outputs = 71;
    const int64_t inputs = is_scaled(type) ? 48 : is_sixteen_bit(type) ? 293 : 37;
    const Matrix matrix =
        packed(type, gated, gated ? Activation::silu : Activation::gelu_tanh, outputs, inputs);
    for (int64_t rows : {1, 2, 3, 4, 5, 6, 7, 12, 13, 101}) {
      Floats out(rows * outputs);
      Floats x = random(rows * inputs);
      if (is_sixteen_bit(type) && !gated) x[5] = 100;  // an outlier
      set_.matmul(pool_, matrix, x.data(), inputs, rows, nullptr, out.data());
      keep(out);
    }
    if (gated || type > WeightType::float32) return;
    const int64_t ids[] = {-1, 0, 13, 70, 71};
    Floats out(5 * inputs);
    set_.lookup(pool_, matrix, ids, 5, out.data());
    keep(out);
  }

  // Two adapters of rank 16 or less, and rows without any.
  void loras(bool gated) {
    const int64_t outputs = 71, inputs = 37, rank = kMostLanes, lanes = set_.lanes;
    const Matrix matrix = packed(WeightType::float16, gated, Activation::gelu, outputs, inputs);
    const int64_t vectors = 2 * divide_up(outputs, gated ? lanes : 2 * lanes);
    const Floats scales(rank, 0.02f);
    const auto half = [](int64_t i) { return uint16_t(0x3400 | (i * 2654435761u >> 7 & 0x87ff)); };
    Lora adapters[2];
    for (int64_t one = 0; one < 2; ++one) {
      const int64_t depth = one ? rank : 3;
      uint16_t *a = kept<uint16_t>(rank * inputs), *b = kept<uint16_t>(vectors * depth * lanes);
      int32_t* firsts = kept<int32_t>(vectors);
      for (int64_t j = 0; j < rank; ++j)
        for (int64_t k = 0; k < inputs; ++k)
          a[(j / lanes * inputs + k) * lanes + j % lanes] = half(one + j * inputs + k);
      for (int64_t i = 0; i < vectors * depth * lanes; ++i) {
        const int64_t vector = i / (depth * lanes), j = i / lanes % depth;
        const int64_t output = (gated ? vector / 2 : vector) * lanes + i % lanes;
        b[i] = half(output * rank + j + (gated && vector % 2));
        firsts[vector] = rank - depth;
      }
      adapters[one] = {a, scales.data(), b, firsts, rank, depth};
    }
    for (int64_t rows : {1, 5, 40}) {
      Floats x = random(rows * inputs), shrunk(rows * rank), out(rows * outputs);
      std::vector<LoraRow> by_row(rows);
      std::vector<int32_t> order;
      for (int64_t row = 0; row < rows; ++row)
        if (row % 11 != 1) {
          by_row[row] = {&adapters[row / 3 == 1], &shrunk[row * rank]};
          order.push_back(row);
        }
      set_.shrink(pool_, by_row.data(), order.data(), order.size(), x.data(), inputs);
      set_.matmul(pool_, matrix, x.data(), inputs, rows, by_row.data(), out.data());
      keep(out);
    }
  }

  void matmul_per_head() {
    const int64_t heads = 3, outputs = 70, inputs = 13, rows = 75;
    const Matrix matrix = packed(WeightType::bfloat16, false, Activation::none,
                                 heads * round_up(outputs, kPanelPairOutputs), inputs);
    Floats out(rows * heads * outputs);
    set_.matmul_per_head(pool_, matrix, heads, outputs, random(rows * heads * inputs).data(), rows,
                         nullptr, out.data());
    keep(out);
  }

  void moe(bool is_softmax) {
    const int64_t number = 18, width = 21, size = 16;
    const auto activation = is_softmax ? Activation::clamped_swiglu : Activation::relu2;
    const Matrix router = packed(WeightType::float32, false, Activation::none, number, 5);
    const Matrix gate_up = packed(WeightType::bfloat16, is_softmax, activation, size, width);
    const Matrix down = packed(WeightType::fp8, false, Activation::sigmoid, width, size);
    const std::vector<Expert> experts(15, {&gate_up, &down});
    const Floats bias = random(number), scales = random(number);
    const Routing routing = {number, 5, 3, 2, is_softmax, true, bias.data(), scales.data()};
    for (int64_t rows : {1, 300}) {
      const Floats x = random(rows * width), routed_by = random(rows * 5);
      const Moe layer = {routing, &router, 2, std::ssize(experts), experts.data()};
      const int64_t choices = rows * routing.chosen;
      const Assignments assigned = {kept<int32_t>(number + 1), kept<int32_t>(choices),
                                    kept<float>(choices)};
      set_.route(pool_, layer, routed_by.data(), 5, rows, nullptr, assigned);
      const int64_t first = assigned.starts[2], end = assigned.starts[17];
      Floats neurons((end - first) * size), own((end - first) * width), out(rows * width);
      set_.expert_neurons(pool_, layer, assigned, x.data(), width, nullptr, neurons.data());
      set_.expert_results(pool_, layer, assigned, neurons.data(), size, nullptr, own.data());
      set_.sum_results(pool_, assigned, first, end, own.data(), width, rows, out.data());
      keep(out);
    }
  }

  void norm() {
    const int64_t rows = 19, width = 37;
    Floats x = random(rows * width), residual = random(rows * width), out(rows * width);
    const Floats weight = random(width), bias = random(width);
    for (bool centered : {false, true}) {
      set_.add_norm(pool_, {weight.data(), bias.data(), width, 1e-5f, centered}, x.data(),
                    residual.data(), rows, out.data());
      set_.norm_heads(pool_, {weight.data(), nullptr, 10, 1e-5f, centered}, 3, out.data(), rows,
                      width);
      keep(out);
    }
  }

  static std::vector<int32_t> scattered_blocks() {
    std::vector<int32_t> blocks;
    for (int i = 0; i < 19; ++i) blocks.push_back(i * 7 % 19);
    return blocks;
  }

  void attention(const Heads& heads) {
    const auto blocks = scattered_blocks();
    std::vector<uint16_t> cache(blocks.size() * heads.kvs * kBlockTokens * heads.size *
                                (heads.cache_type == CacheType::fp8 ? 1 : 2));
    const Floats frequencies = random(heads.size / 2), sinks = random(heads.queries);
    int64_t start = 0;
    for (int64_t count : {1, 16, 2, 260, 1}) {
      const StepLayout step({{start, count, blocks}}, {}, {frequencies, 1, {}}, 0.2f,
                            count % 2 ? 40 : 0, count % 2 ? 2 : 0, heads.kvs > 1);
      for (int64_t kvs : {heads.kvs, int64_t{0}}) {
        if (!kvs && count > 16) continue;
        const int64_t width = (heads.queries + 2 * kvs) * heads.size;
        Floats qkv = random(count * width), out(count * heads.queries * heads.size);
        Floats partials(step.partials * heads.queries * partial_floats(heads.size));
        set_.attend(pool_, heads, step.batch, {qkv.data(), width, kvs ? nullptr : sinks.data()},
                    cache.data(), partials.data(), out.data());
        keep(out);
      }
      start += count;
    }
  }

  void latent_attention(const LatentHeads& heads, const Indexer& indexer) {
    const auto blocks = scattered_blocks();
    const int64_t tokens = blocks.size() * kBlockTokens, width = heads.size + heads.rope_size;
    std::vector<uint16_t> cache(tokens * width * heads.value_bytes / 2);
    std::vector<uint16_t> keys(tokens * indexer.size);
    const Floats frequencies = random(heads.rope_size / 2);
    int64_t start = 0;
    for (int64_t count : {1, 16, 286, 1}) {
      const StepLayout step({{start, count, blocks}}, {}, {frequencies, 1, {}}, 0.2f, 0, 0, true);
      std::vector<int32_t> selection(count * indexer.chosen);
      if (indexer.chosen) {
        Floats queries = random(count * indexer.heads * indexer.size);
        Floats new_keys = random(count * indexer.size), weights = random(count * indexer.heads);
        set_.select_tokens(pool_, indexer, step.batch, queries.data(), new_keys.data(),
                           weights.data(), keys.data(), selection.data());
      }
      Floats queries = random(count * heads.queries * heads.size), out(queries.size());
      Floats ropes = random(count * heads.queries * heads.rope_size);
      Floats latents = random(count * width);
      const LatentRows rows = {queries.data(), ropes.data(), latents.data(),
                               indexer.chosen ? selection.data() : nullptr, indexer.chosen};
      set_.attend_latents(pool_, heads, step.batch, rows, cache.data(), out.data());
      keep(out);
      start += count;
    }
  }

  void recurrence(const StateHeads& heads) {
    const int64_t count = heads.groups * heads.group_size, channels = conv_channels(heads);
    const Floats conv = random(channels * heads.conv_size), bias = random(channels);
    const Floats small = random(count);
    const Recurrence weights = {conv.data(), heads.is_delta ? nullptr : bias.data(), small.data(),
                                small.data(), heads.is_delta ? nullptr : small.data()};
    Floats states(3 * state_floats(heads));
    const StateLayout step({{0, 9, 1, {{2, 2}}}, {0, 1, 0, {}}, {2, 3, 2, {}}});
    const int64_t rows = step.batch.rows;
    const Floats qkv = random(rows * channels), rates = random(rows * count * (1 + heads.is_delta));
    Floats out(rows * count * heads.value_size);
    set_.recur(pool_, heads, step.batch, weights, qkv.data(), rates.data(),
               {states.data(), state_floats(heads)}, out.data());
    keep(out);
  }

  void sampling() {
    const Sampling rows[] = {{0, 0, 1, 0, 1}, {1, 0, 1, 0, 2}, {0.1f, 50, 0.9f, 0.1f, 3}};
    int64_t tokens[3];
    set_.sample(pool_, random(3 * 1001).data(), rows, 3, 1001, tokens);
    keep(Floats(tokens, tokens + 3));
  }

  const KernelSet& set_;
  ThreadPool pool_{3};
  std::mt19937 generator_;
  std::list<std::vector<char>> memory_;
};

}  // namespace

// Prints each set's name and its largest difference.
int main() {
  const Floats expected = Trial(isa::baseline).results;
  for (const KernelSet* set : usable_kernel_sets()) {
    const Floats actual = Trial(*set).results;
    float worst = 0;
    for (size_t i = 0; i < expected.size(); ++i) {
      const float error = std::abs(actual[i] - expected[i]) / (1 + std::abs(expected[i]));
      if (error > worst || std::isnan(error)) worst = error;
    }
    std::printf("%s %g\n", set->name, worst);
  }
}
