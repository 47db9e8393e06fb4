// A few queries against one segment of a context, and the merge of a query's segments.
//
// Segments begin at fixed positions, and keys and values are always read back from the cache. So a
// query's result has the same bits in prefill and in decode, whoever computed which segment.
#pragma once

#include "kv_cache.h"

namespace shardmesh {
namespace {

constexpr int kQueryTile = kAccumulators / 2;
constexpr int kBlockVectors = kBlockTokens / kLanes;
constexpr int64_t kScoreStride = kSegmentTokens + kBlockTokens;  // rows fall into unlike cache sets
constexpr float kNoScore = -1e30f;

// One token's query for one head.
struct Query {
  const float* vector;
  int64_t first, context;  // it sees the tokens from the one up to the other
  float* partials;         // for each segment: mixed values, the largest score, the weights' sum
  float sink;              // a score that takes a share of attention, and adds nothing
};

// Blocks may be scattered, so the hardware cannot guess the next ones.
template <typename Value>
struct Lookahead {
  bool is_cold;                 // no earlier tile has read this segment
  const Value* keys[kStreams];  // the first ones that this thread will need afterwards
};

// The part of a segment that any of a tile's queries sees, from the start of a block on.
struct SeenTokens {
  int64_t first_block, start, count, blocks;

  SeenTokens(const Query* queries, int rows, int64_t segment) {
    int64_t first = queries[0].first, end = queries[0].context;
    for (int row = 1; row < rows; ++row)
      first = smaller(first, queries[row].first), end = larger(end, queries[row].context);
    first_block = larger(first, segment * kSegmentTokens) / kBlockTokens;
    start = first_block * kBlockTokens;
    count = smaller(end, (segment + 1) * kSegmentTokens) - start;
    blocks = divide_up(count, kBlockTokens);
  }
};

constexpr int tile_vectors(int rows) { return smaller(4, kAccumulators / rows / 2 * 2); }

// A tile's queries are [dimension][height].
template <typename Value>
void add_queries(const HeadCache<Value>& kv, const Query* queries, int64_t height, float scale,
                 float* tile) {
  for (int64_t row = 0; row < height; ++row)
    for (int64_t d = 0; d < kv.size; ++d) tile[d * height + row] = queries[row].vector[d] * scale;
}

// Scores `Blocks` blocks from `first` on.
template <int Rows, int Blocks, typename Value>
__attribute__((noinline)) void score(const HeadCache<Value>& kv, const float* queries,
                                     int64_t first, int64_t end, bool is_cold, float* scores) {
  constexpr int kVectors = Blocks * kBlockVectors;
  const Value *keys[Blocks], *upcoming[2][Blocks];
  for (int b = 0; b < Blocks; ++b) {
    keys[b] = kv.keys(first + b);
    upcoming[0][b] = kv.values(first + b);
    upcoming[1][b] = kv.keys(smaller(first + Blocks + b, end - 1));
  }
  Vec sums[Rows][kVectors] = {};
  for (int64_t d = 0; d < kv.size; ++d, queries += Rows) {
    if (is_cold)
      for (int b = 0; b < Blocks; ++b) fetch(upcoming[d % 2][b] + d * kBlockTokens);
    Vec tokens[kVectors];
    SHARDMESH_UNROLL
    for (int v = 0; v < kVectors; ++v)
      tokens[v] =
          read_cached(keys[v / kBlockVectors] + d * kBlockTokens + v % kBlockVectors * kLanes);
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      SHARDMESH_UNROLL
      for (int v = 0; v < kVectors; ++v) add_product(sums[row][v], splat(queries[row]), tokens[v]);
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(scores + row * kScoreStride + v * kLanes, sums[row][v]);
  }
}

// Caps the scores, drops those outside `first` to `end`, and gives the largest.
float mask_scores(float* scores, int64_t first, int64_t end, int64_t padded, float cap) {
  if (cap)
    for (int64_t i = 0; i < padded; i += kLanes)
      store(scores + i, times_sigmoid(splat(2 * cap), load(scores + i) * (2 / cap)) - cap);
  for (int64_t i = 0; i < smaller(first, padded); ++i) scores[i] = -kInfinity;
  for (int64_t i = larger(end, 0); i < padded; ++i) scores[i] = -kInfinity;
  Vec best = splat(kNoScore);
  for (int64_t i = 0; i < padded; i += kLanes) best = maximum(load(scores + i), best);
  return largest_lane(best);
}

// Turns scores into unscaled weights, zero outside `first` to `end`. Notes the largest and the sum.
void exponentiate(float* scores, int64_t first, int64_t end, int64_t padded, float cap,
                  float* noted) {
  const float largest = noted[0] = mask_scores(scores, first, end, padded, cap);
  Vec total = {};
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec weight = exponential(load(scores + i) - largest);
    store(scores + i, weight);
    total += weight;
  }
  noted[1] = sum_of(total);
}

// Lanes past the head's size read what follows in the block, and are dropped.
template <int Rows, int Vectors, typename Value>
__attribute__((noinline)) void mix_values(const HeadCache<Value>& kv, int64_t block,
                                          int64_t tokens, const float* weights,
                                          const Lookahead<Value>& ahead, int64_t first_dimension,
                                          float* const* out) {
  Vec sums[Rows][Vectors] = {};
  const int64_t key_lines = kStreams * kBlockTokens * kv.size / kValuesPerLine<Value>;
  const int64_t fetching = ahead.is_cold && !first_dimension ? key_lines : 0;
  for (int64_t start = 0; start < tokens; start += kBlockTokens, ++block) {
    const Value* values = kv.values(block) + first_dimension;
    const uint64_t end = smaller(tokens, start + kBlockTokens);
    for (uint64_t token = start; token < end; ++token, values += kv.size) {
      if (start < fetching)
        fetch(ahead.keys[token % kStreams] + token / kStreams * kValuesPerLine<Value>);
      Vec dimensions[Vectors];
      SHARDMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) dimensions[v] = read_cached(values + v * kLanes);
      const float* weight = weights + token;
      SHARDMESH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        SHARDMESH_UNROLL
        for (int v = 0; v < Vectors; ++v)
          add_product(sums[row][v], splat(weight[row * kScoreStride]), dimensions[v]);
      }
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out[row] + first_dimension + v * kLanes, sums[row][v]);
  }
}

template <int Rows, typename Value>
void attend_segment(const HeadCache<Value>& kv, const Query* queries, const float* scaled,
                    int64_t segment, float cap, const Lookahead<Value>& ahead) {
  const SeenTokens seen(queries, Rows, segment);
  const int64_t first_block = seen.first_block, blocks = seen.blocks;
  const int64_t room = partial_floats(kv.size);
  alignas(kCacheLine) float scores[Rows * kScoreStride];
  constexpr int kVectors = tile_vectors(Rows), kBlocks = larger(1, kVectors / kBlockVectors);
  for (int64_t block = 0; block < blocks; block += kBlocks)
    with_constant<kBlocks>(blocks - block, [&]<int Blocks>(Constant<Blocks>) {
      score<Rows, Blocks>(kv, scaled, first_block + block, first_block + blocks, ahead.is_cold,
                          scores + block * kBlockTokens);
    });
  float* out[Rows];
  for (int row = 0; row < Rows; ++row) {
    out[row] = queries[row].partials + segment * room;
    exponentiate(scores + row * kScoreStride, queries[row].first - seen.start,
                 queries[row].context - seen.start, blocks * kBlockTokens, cap,
                 out[row] + room - 2);
  }
  for (int64_t d = 0; d < kv.size; d += kVectors * kLanes)
    with_constant<kVectors>(divide_up(kv.size - d, kLanes), [&]<int Vectors>(Constant<Vectors>) {
      mix_values<Rows, Vectors>(kv, first_block, seen.count, scores, ahead, d, out);
    });
}

void merge_segments(const Query& query, int64_t size, float* out) {
  const int64_t room = partial_floats(size);
  float* const first = query.partials + query.first / kSegmentTokens * room;
  float* const end = query.partials + divide_up(query.context, kSegmentTokens) * room;
  if (first + room == end && !(query.sink > kNoScore)) {  // the same bits as below, but sooner
    const float factor = 1 / first[room - 1];
    for (int64_t d = 0; d < size; d += kLanes)
      store_up_to(out + d, size - d, load(first + d) * factor);
    return;
  }
  float largest = query.sink > kNoScore ? query.sink : kNoScore;
  for (float* part = first; part < end; part += room)
    largest = part[room - 2] > largest ? part[room - 2] : largest;
  float total = query.sink > kNoScore ? exponential(splat(query.sink - largest))[0] : 0;
  for (float* part = first; part < end; part += room) {
    part[room - 2] = exponential(splat(part[room - 2] - largest))[0];  // now its weight
    total += part[room - 2] * part[room - 1];
  }
  for (int64_t d = 0; d < size; d += kLanes) {
    Vec sum = {};
    for (float* part = first; part < end; part += room)
      sum = multiply_add(load(part + d), splat(part[room - 2]), sum);
    store_up_to(out + d, size - d, sum * (1 / total));
  }
}

}  // namespace
}  // namespace shardmesh
