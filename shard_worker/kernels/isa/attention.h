// Rope, the KV write and causal attention over a paged float16 cache.
//
// A block holds, for each KV head, values as [token][dimension] and then keys as
// [dimension][token], so that both products run along whole vectors. Keys and values are always
// read back from the cache and summed in position order: prefill and decode give the same bits.
#pragma once

#include "product.h"

namespace shardmesh {
namespace {

constexpr int kQueryTile = 6;
constexpr int kBlockVectors = kBlockTokens / kLanes;
constexpr float kLargestHalf = 65504.f;

// One sequence's view of one KV head.
struct HeadCache {
  uint16_t* base;
  const int32_t* blocks;
  int64_t size, block_stride;

  HeadCache(const Heads& heads, uint16_t* cache, const TokenRun& run, int64_t head)
      : base(cache + head * 2 * kBlockTokens * heads.size),
        blocks(run.blocks),
        size(heads.size),
        block_stride(heads.kvs * 2 * kBlockTokens * heads.size) {}
  uint16_t* values(int64_t block) const { return base + blocks[block] * block_stride; }
  uint16_t* keys(int64_t block) const { return values(block) + kBlockTokens * size; }
};

// One token's query for one head.
struct Query {
  const float* vector;
  int64_t first, context;  // it sees the tokens from the one up to the other
  float* out;
};

void rotate(float* __restrict head, const float* __restrict rotation, int64_t half) {
  for (int64_t i = 0; i < half; ++i) {
    const float a = head[i], b = head[half + i], cos = rotation[i], sin = rotation[half + i];
    head[i] = a * cos - b * sin;
    head[half + i] = b * cos + a * sin;
  }
}

void write_halves(const float* from, int64_t count, uint16_t* to, int64_t stride) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Halves rounded =
        narrow(clamp(load_up_to(from + i, count - i), -kLargestHalf, kLargestHalf));
    for (int lane = 0; lane < smaller(kLanes, count - i); ++lane)
      to[(i + lane) * stride] = rounded[lane];
  }
}

int64_t qkv_width(const Heads& heads) { return (heads.queries + 2 * heads.kvs) * heads.size; }

void rotate_and_cache(const Heads& heads, const AttentionBatch& batch, const TokenRun& run,
                      float* qkv, uint16_t* cache) {
  for (int64_t token = 0; token < run.count; ++token) {
    const int64_t row = run.first_row + token, position = run.first_position + token;
    const int64_t block = position / kBlockTokens, slot = position % kBlockTokens;
    float* queries = qkv + row * qkv_width(heads);
    for (int64_t head = 0; head < heads.queries + heads.kvs; ++head)
      rotate(queries + head * heads.size, batch.rotations + row * 2 * batch.pairs, batch.pairs);
    for (int64_t head = 0; head < heads.kvs; ++head) {
      const HeadCache kv(heads, cache, run, head);
      const float* key = queries + (heads.queries + head) * heads.size;
      write_halves(key, heads.size, kv.keys(block) + slot, kBlockTokens);
      write_halves(key + heads.kvs * heads.size, heads.size, kv.values(block) + slot * heads.size,
                   1);
    }
  }
}

// Scores `Blocks` of a sequence's `total` blocks. `queries` is [dimension][Rows], and `scores` is
// [Rows][all their tokens].
template <int Rows, int Blocks>
__attribute__((noinline)) void score(const HeadCache& kv, const float* queries, int64_t first,
                                     int64_t total, float* scores) {
  constexpr int kVectors = Blocks * kBlockVectors;
  const uint16_t *keys[Blocks], *upcoming[Blocks];
  for (int b = 0; b < Blocks; ++b) {
    keys[b] = kv.keys(first + b);
    upcoming[b] = kv.values(smaller(first + Blocks + b, total - 1));
  }
  Vec sums[Rows][kVectors] = {};
  for (int64_t d = 0; d < kv.size; ++d) {
    // Blocks may be scattered, so the hardware cannot guess the next ones.
    SHARDMESH_UNROLL
    for (int b = 0; b < Blocks; ++b) fetch(upcoming[b] + d * 2 * kBlockTokens);
    Vec tokens[kVectors];
    SHARDMESH_UNROLL
    for (int v = 0; v < kVectors; ++v)
      tokens[v] = widen(
          load<Halves>(keys[v / kBlockVectors] + d * kBlockTokens + v % kBlockVectors * kLanes));
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      SHARDMESH_UNROLL
      for (int v = 0; v < kVectors; ++v)
        sums[row][v] = multiply_add(splat(queries[d * Rows + row]), tokens[v], sums[row][v]);
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(scores + (row * total + first) * kBlockTokens + v * kLanes, sums[row][v]);
  }
}

// Turns scores into unscaled weights, zero for unseen tokens, and returns their sum.
float exponentiate(float* scores, const Query& query, int64_t padded, float cap) {
  if (cap)
    for (int64_t i = 0; i < padded; i += kLanes)
      store(scores + i, cap * (2.f * sigmoid(load(scores + i) * (2.f / cap)) - 1.f));
  for (int64_t i = 0; i < query.first; ++i) scores[i] = -kInfinity;
  for (int64_t i = query.context; i < padded; ++i) scores[i] = -kInfinity;
  const float largest = largest_of(scores, padded);
  Vec total = {};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec weight = exponential(load(scores + i) - largest);
    store(scores + i, weight);
    total += weight;
  }
  return sum_of(total);
}

// Lanes past the head's size read what follows in the block, and are dropped.
template <int Rows, int Vectors>
__attribute__((noinline)) void mix_values(const HeadCache& kv, const Query* queries,
                                          const float* weights, int64_t stride, const float* totals,
                                          int64_t first_dimension) {
  const int64_t context = queries[Rows - 1].context;
  Vec sums[Rows][Vectors] = {};
  for (int64_t start = 0; start < context; start += kBlockTokens) {
    const uint16_t* values = kv.values(start / kBlockTokens) + first_dimension;
    const float* end = weights + smaller(context, start + kBlockTokens);
    for (const float* weight = weights + start; weight < end; ++weight, values += kv.size) {
      Vec dimensions[Vectors];
      SHARDMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) dimensions[v] = widen(load<Halves>(values + v * kLanes));
      SHARDMESH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        SHARDMESH_UNROLL
        for (int v = 0; v < Vectors; ++v)
          sums[row][v] = multiply_add(splat(weight[row * stride]), dimensions[v], sums[row][v]);
      }
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const int64_t d = first_dimension + v * kLanes;
      store_up_to(queries[row].out + d, kv.size - d, sums[row][v] / totals[row]);
    }
  }
}

// `queries` are in position order, so the last one sees the most.
template <int Rows>
void attend_tile(const AttentionBatch& batch, HeadCache kv, Query* queries) {
  const int64_t unseen_blocks = queries[0].first / kBlockTokens;
  kv.blocks += unseen_blocks;
  for (int row = 0; row < Rows; ++row) {
    queries[row].first -= unseen_blocks * kBlockTokens;
    queries[row].context -= unseen_blocks * kBlockTokens;
  }
  const int64_t blocks = divide_up(queries[Rows - 1].context, kBlockTokens);
  const int64_t padded = blocks * kBlockTokens;
  float* scores = thread_scratch(Rows * (padded + kv.size));
  float* scaled = scores + Rows * padded;
  for (int row = 0; row < Rows; ++row)
    for (int64_t d = 0; d < kv.size; ++d)
      scaled[d * Rows + row] = queries[row].vector[d] * batch.scale;

  constexpr int kVectors = smaller(4, kAccumulators / Rows / 2 * 2);
  constexpr int kBlocks = larger(1, kVectors / kBlockVectors);
  for (int64_t block = 0; block < blocks; block += kBlocks)
    with_constant<kBlocks>(blocks - block, [&]<int Blocks>(Constant<Blocks>) {
      score<Rows, Blocks>(kv, scaled, block, blocks, scores);
    });
  float totals[Rows];
  for (int row = 0; row < Rows; ++row)
    totals[row] = exponentiate(scores + row * padded, queries[row], padded, batch.cap);
  for (int64_t d = 0; d < kv.size; d += kVectors * kLanes)
    with_constant<kVectors>(divide_up(kv.size - d, kLanes), [&]<int Vectors>(Constant<Vectors>) {
      mix_values<Rows, Vectors>(kv, queries, scores, padded, totals, d);
    });
}

// All queries of a run that share one KV head read it together.
void attend_run(const Heads& heads, const AttentionBatch& batch, const TokenRun& run,
                int64_t kv_head, const float* qkv, uint16_t* cache, float* out) {
  const HeadCache kv(heads, cache, run, kv_head);
  const int64_t group_start = kv_head * heads.group_size - heads.group_offset;
  const int64_t first_head = larger(0, group_start);
  const int64_t group = smaller(heads.queries, group_start + heads.group_size) - first_head;
  const Tiling tiling(run.count * group, kQueryTile);
  for (int64_t tile = 0; tile < tiling.tiles; ++tile) {
    Query queries[kQueryTile];
    for (int64_t i = 0; i < tiling.height(tile); ++i) {
      const int64_t index = tiling.first_row(tile) + i;
      const int64_t token = index / group, head = first_head + index % group;
      const int64_t row = run.first_row + token, context = run.first_position + token + 1;
      queries[i] = {qkv + row * qkv_width(heads) + head * heads.size,
                    batch.window ? larger(0, context - batch.window) : 0, context,
                    out + (row * heads.queries + head) * heads.size};
    }
    with_constant<kQueryTile>(tiling.height(tile), [&]<int Rows>(Constant<Rows>) {
      attend_tile<Rows>(batch, kv, queries);
    });
  }
}

void attend(ThreadPool& pool, const Heads& heads, const AttentionBatch& batch, float* qkv,
            uint16_t* cache, float* out) {
  parallel(pool, batch.run_count, [&](int64_t run) {
    rotate_and_cache(heads, batch, batch.runs[run], qkv, cache);
  });
  parallel(pool, heads.kvs * batch.run_count, [&](int64_t task) {
    attend_run(heads, batch, batch.runs[task % batch.run_count], task / batch.run_count, qkv,
               cache, out);
  });
}

}  // namespace
}  // namespace shardmesh
