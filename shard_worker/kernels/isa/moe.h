// A mixture of experts, in stages between which ranks may gather each other's results. A row's
// experts are added in the order of their numbers, in any batch.
#pragma once

#include "matmul/matmul.h"

namespace shardmesh {
namespace {

constexpr int64_t kSummedColumns = 1024;  // by one task

// The indices of the `count` largest values, the largest first. In a tie, the earlier one wins.
void find_largest(const float* values, int64_t total, int64_t count, int32_t* best) {
  for (int64_t index = 0; index < total; ++index) {
    int64_t place = smaller(index, count);
    for (; place > 0 && values[index] > values[best[place - 1]]; --place)
      if (place < count) best[place] = best[place - 1];
    if (place < count) best[place] = index;
  }
}

void score_experts(const Routing& routing, const float* logits, float* scores) {
  const int64_t count = routing.experts;
  const float largest = routing.is_softmax ? largest_of(logits, count) : 0;
  Vec total = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec some = load_up_to(logits + i, count - i, -kInfinity) - largest;
    const Vec score = routing.is_softmax ? exponential(some) : times_sigmoid(splat(1), some);
    store(scores + i, score);
    total += score;
  }
  if (!routing.is_softmax) return;
  const float sum = sum_of(total);
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / sum);
}

// A group counts by its two best experts.
void drop_worst_groups(const Routing& routing, float* ranked, float* merits, int32_t* order) {
  const int64_t size = routing.experts / routing.groups;
  for (int64_t group = 0; group < routing.groups; ++group) {
    const float* own = ranked + group * size;
    int32_t best[2];
    find_largest(own, size, 2, best);
    merits[group] = own[best[0]] + (size > 1 ? own[best[1]] : 0);
  }
  find_largest(merits, routing.groups, routing.groups, order);
  for (int64_t place = routing.chosen_groups; place < routing.groups; ++place)
    for (int64_t i = 0; i < size; ++i) ranked[order[place] * size + i] = -kInfinity;
}

void choose_experts(const Routing& routing, const float* logits, int32_t* chosen, float* weights) {
  const Workspace room(Scratch::rows,
                       {routing.experts, routing.experts, routing.groups, routing.groups});
  float *const scores = room.floats(0), *const ranked = room.floats(1);
  score_experts(routing, logits, scores);
  for (int64_t i = 0; i < routing.experts; ++i) ranked[i] = scores[i] + routing.choice_bias[i];
  if (routing.chosen_groups < routing.groups)
    drop_worst_groups(routing, ranked, room.floats(2), room.ints(3));
  find_largest(ranked, routing.experts, routing.chosen, chosen);
  float total = 0;
  for (int64_t i = 0; i < routing.chosen; ++i) total += scores[chosen[i]];
  const float divisor = routing.normalizes ? total + 1e-20f : 1;
  for (int64_t i = 0; i < routing.chosen; ++i)
    weights[i] = scores[chosen[i]] / divisor * routing.scales[chosen[i]];
}

void route(ThreadPool& pool, const Moe& layer, const float* x, int64_t width, int64_t rows,
           const LoraRow* loras, const Assignments& assigned) {
  const Routing& routing = layer.routing;
  const int64_t choices = rows * routing.chosen;
  const Workspace room(Scratch::shared,
                       {rows * routing.experts, choices, choices, routing.experts});
  float *const logits = room.floats(0), *const weights = room.floats(2);
  int32_t *const chosen = room.ints(1), *const places = room.ints(3);
  Bands bands;
  add_matmul(pool, bands, *layer.router, x, width, rows, {logits, routing.experts, loras});
  bands.run(pool, {});
  for_each_row(pool, rows, [&](int64_t row) {
    choose_experts(routing, logits + row * routing.experts, chosen + row * routing.chosen,
                   weights + row * routing.chosen);
  });

  __builtin_memset(assigned.starts, 0, (routing.experts + 1) * sizeof(int32_t));
  for (int64_t i = 0; i < choices; ++i) ++assigned.starts[chosen[i] + 1];
  for (int64_t expert = 0; expert < routing.experts; ++expert)
    assigned.starts[expert + 1] += places[expert] = assigned.starts[expert];
  for (int64_t i = 0; i < choices; ++i) {
    const int32_t place = places[chosen[i]]++;
    assigned.rows[place] = i / routing.chosen;
    assigned.weights[place] = weights[i];
  }
}

// Calls body(expert, first, rows) for each band. `first` counts this rank's assignments only.
template <typename Body>
void for_each_expert_band(const Moe& layer, const Assignments& assigned, const Body& body) {
  const int32_t* const starts = assigned.starts + layer.first;
  for (int64_t own = 0; own < layer.count; ++own)
    if (const int64_t rows = starts[own + 1] - starts[own])
      for_each_band(*layer.experts[own].gate_up, rows, [&](int64_t first, int64_t count) {
        body(layer.experts[own], starts[own] - starts[0] + first, count);
      });
}

void expert_neurons(ThreadPool& pool, const Moe& layer, const Assignments& assigned, const float* x,
                    int64_t width, const LoraRow* loras, float* out) {
  const int32_t* const rows = assigned.rows + assigned.starts[layer.first];
  Bands gate_ups, downs;  // the latter are only fetched
  for_each_expert_band(layer, assigned, [&](const Expert& expert, int64_t first, int64_t count) {
    if (gate_ups.is_full()) gate_ups.run(pool, {});
    const Out neurons = {out, expert.gate_up->outputs, loras};
    gate_ups.add({*expert.gate_up, x, width, rows + first, count, neurons.below(first)});
    if (!downs.is_full()) downs.add({*expert.down});
  });
  gate_ups.run(pool, downs.as_following());
}

void expert_results(ThreadPool& pool, const Moe& layer, const Assignments& assigned,
                    const float* neurons, int64_t width, const LoraRow* loras, float* out) {
  Bands downs;
  for_each_expert_band(layer, assigned, [&](const Expert& expert, int64_t first, int64_t count) {
    if (downs.is_full()) downs.run(pool, {});
    const Out results = {out, expert.down->outputs, loras};
    downs.add({*expert.down, neurons + first * width, width, nullptr, count, results.below(first)});
  });
  downs.run(pool, {layer.experts[layer.count - 1].down->next});
}

void sum_results(ThreadPool& pool, const Assignments& assigned, int64_t first, int64_t end,
                 const float* results, int64_t width, int64_t rows, float* out) {
  __builtin_memset(out, 0, rows * width * sizeof(float));
  const Tiling columns(divide_up(width, kLanes),
                       kSummedColumns / kLanes / (end - first > kBandRows ? 4 : 1));
  parallel(pool, columns.tiles, [&](int64_t tile) {
    const int64_t left = columns.first_row(tile) * kLanes;
    const int64_t right = smaller(width, columns.first_row(tile + 1) * kLanes);
    for (int64_t i = first; i < end; ++i) {
      const float* __restrict result = results + (i - first) * width;
      float* __restrict sum = out + assigned.rows[i] * width;
      const float weight = assigned.weights[i];
      for (int64_t column = left; column < right; ++column) sum[column] += weight * result[column];
    }
  });
}

}  // namespace
}  // namespace shardmesh
