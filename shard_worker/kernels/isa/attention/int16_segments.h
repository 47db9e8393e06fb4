// What segments.h does, on the int16 cache: queries and attention weights are rounded to int16 too.
#pragma once

#include "int16_cache.h"
#include "segments.h"

namespace shardmesh {
namespace {

constexpr float kLog2E = 1.44269504f;
// Weights that add up to it, times values of at most kLargestValue, stay below 2^31.
constexpr float kWeightSum = 261000;

// A tile's queries are their scales, and then their codes as [pair][height].
void add_queries(const HeadCache<int16_t>& kv, const Query* queries, int64_t height, float scale,
                 float* tile) {
  for (int64_t row = 0; row < height; ++row)  // in a pass of their own, so that their waits overlap
    tile[row] = scale_for(sizes_of(queries[row].vector, kv.size), kQueryNorm);
  for (int64_t row = 0; row < height; ++row) {
    for (int64_t first = 0; first < kv.size; first += kMostLanes) {
      int32_t pairs[kMostLanes / 2];
      round_to_int16(queries[row].vector + first, kMostLanes, tile[row], pairs);
      SHARDMESH_UNROLL
      for (int pair = 0; pair < kMostLanes / 2; ++pair)
        store(tile + (1 + first / 2 + pair) * height + row, load<int32_t>(pairs + pair));
    }
    tile[row] = tile[row] * scale * kLog2E;
  }
}

// Scores `Blocks` blocks from `first` on, as powers of two, and notes their values' scales.
template <int Rows, int Blocks, bool Vnni>
__attribute__((noinline)) void score_int16(const HeadCache<int16_t>& kv, const float* tile,
                                           int64_t first, int64_t end, bool is_cold, float* scores,
                                           float* value_scales) {
  constexpr int kVectors = Blocks * kBlockVectors;
  const int16_t *keys[Blocks], *upcoming[2][Blocks];
  for (int b = 0; b < Blocks; ++b) {
    keys[b] = kv.keys(first + b);
    upcoming[0][b] = kv.values(first + b);
    upcoming[1][b] = kv.keys(smaller(first + Blocks + b, end - 1));
  }
  const auto tokens_at = [&](int v) {
    return keys[v / kBlockVectors] + v % kBlockVectors * 2 * kLanes;
  };
  Ints sums[Rows][kVectors] = {};
  const float* pairs = tile + Rows;
  for (int64_t at = 0; at < kv.size * kBlockTokens; at += 2 * kBlockTokens, pairs += Rows) {
    if (is_cold)
      for (int b = 0; b < Blocks; ++b) fetch(upcoming[0][b] + at), fetch(upcoming[1][b] + at);
    Shorts tokens[kVectors];
    SHARDMESH_UNROLL
    for (int v = 0; v < kVectors; ++v) tokens[v] = load<Shorts>(tokens_at(v) + at);
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row) {
      SHARDMESH_UNROLL
      for (int v = 0; v < kVectors; ++v)
        add_pairs<Vnni>(sums[row][v], tokens[v], load<int32_t>(pairs + row));
    }
  }
  SHARDMESH_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const TokenScales scales = scales_of(tokens_at(v));
    store(value_scales + v * kLanes, scales.values);
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row)
      store(scores + row * kScoreStride + v * kLanes,
            to_floats(sums[row][v]) * scales.keys * tile[row]);
  }
}

// 2^x for x up to 0, to within 3e-6, which is far finer than the weights' codes.
SHARDMESH_INLINE Vec rough_power_of_two(Vec x) {
  constexpr float kTerms[] = {0.00957010f, 0.0559179f, 0.240247448f, 0.693121815f, 0.999999261f};
  return x < -60.f ? Vec{} : power_of_two(x, kTerms);
}

// Turns scores into weights, each times its value's scale. Gives the scale for their codes, and
// notes the largest score and the weights' sum.
SHARDMESH_INLINE float weigh(float* scores, const float* value_scales, int64_t padded,
                             float largest, float* noted) {
  Vec total = {}, scaled_total = {}, scaled_best = splat(0x1p-100f);
  for (int64_t i = 0; i < padded; i += kLanes) {
    const Vec weight = rough_power_of_two(load(scores + i) - largest);
    const Vec scaled = weight * load(value_scales + i);
    store(scores + i, scaled);
    total += weight;
    scaled_total += scaled;
    scaled_best = maximum(scaled, scaled_best);
  }
  noted[0] = largest * (1 / kLog2E);
  noted[1] = sum_of(total);
  return at_least(largest_lane(scaled_best) * (1 / kLargestCode),
                  sum_of(scaled_total) * (1 / kWeightSum));
}

template <int Rows, int Vectors, bool Vnni>
__attribute__((noinline)) void mix_int16(const HeadCache<int16_t>& kv, int64_t block,
                                         int64_t tokens, const int16_t* weights,
                                         const float* scales, const Lookahead<int16_t>& ahead,
                                         int64_t first_dimension, float* const* out) {
  constexpr int64_t kLine = kValuesPerLine<int16_t>;
  Ints sums[Rows][Vectors] = {};
  const int64_t key_lines = kStreams * kBlockTokens * kv.size / kLine;
  const int64_t fetching = ahead.is_cold && !first_dimension ? key_lines : 0;
  for (int64_t start = 0; start < tokens; start += kBlockTokens, ++block) {
    const int16_t* values = kv.values(block) + 2 * first_dimension;
    const uint64_t end = smaller(tokens, start + kBlockTokens);
    for (uint64_t token = start; token < end; token += 2, values += 2 * kv.size) {
      if (start < fetching)
        for (uint64_t one = token; one < token + 2; ++one)
          fetch(ahead.keys[one % kStreams] + one / kStreams * kLine);
      Shorts dimensions[Vectors];
      SHARDMESH_UNROLL
      for (int v = 0; v < Vectors; ++v) dimensions[v] = load<Shorts>(values + v * 2 * kLanes);
      const int16_t* weight = weights + token;
      SHARDMESH_UNROLL
      for (int row = 0; row < Rows; ++row) {
        SHARDMESH_UNROLL
        for (int v = 0; v < Vectors; ++v)
          add_pairs<Vnni>(sums[row][v], dimensions[v], load<int32_t>(weight + row * kScoreStride));
      }
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    SHARDMESH_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(out[row] + first_dimension + v * kLanes, to_floats(sums[row][v]) * scales[row]);
  }
}

template <int Rows>
void attend_segment(const HeadCache<int16_t>& kv, const Query* queries, const float* tile,
                    int64_t segment, float cap, const Lookahead<int16_t>& ahead) {
  const SeenTokens seen(queries, Rows, segment);
  const int64_t room = partial_floats(kv.size), padded = seen.blocks * kBlockTokens;
  alignas(kCacheLine) float scores[Rows * kScoreStride], value_scales[kSegmentTokens];
  alignas(kCacheLine) int16_t weights[Rows * kScoreStride];
  constexpr int kVectors = tile_vectors(Rows), kBlocks = larger(1, kVectors / kBlockVectors);
  for (int64_t block = 0; block < seen.blocks; block += kBlocks)
    with_constant<kBlocks>(seen.blocks - block, [&]<int Blocks>(Constant<Blocks>) {
      (kv.has_vnni ? score_int16<Rows, Blocks, kMayHaveVnni> : score_int16<Rows, Blocks, false>)(
          kv, tile, seen.first_block + block, seen.first_block + seen.blocks, ahead.is_cold,
          scores + block * kBlockTokens, value_scales + block * kBlockTokens);
    });
  // A pass at a time for all rows, so that one row's wait for its sums overlaps with the next row.
  float *out[Rows], largest[Rows], scales[Rows];
  for (int row = 0; row < Rows; ++row)
    largest[row] = mask_scores(scores + row * kScoreStride, queries[row].first - seen.start,
                               queries[row].context - seen.start, padded, cap * kLog2E);
  for (int row = 0; row < Rows; ++row) {
    out[row] = queries[row].partials + segment * room;
    scales[row] = weigh(scores + row * kScoreStride, value_scales, padded, largest[row],
                        out[row] + room - 2);
  }
  for (int row = 0; row < Rows; ++row)
    round_to_int16(scores + row * kScoreStride, padded, scales[row], weights + row * kScoreStride);
  for (int64_t d = 0; d < kv.size; d += kVectors * kLanes)
    with_constant<kVectors>((kv.size - d) / kLanes, [&]<int Vectors>(Constant<Vectors>) {
      (kv.has_vnni ? mix_int16<Rows, Vectors, kMayHaveVnni> : mix_int16<Rows, Vectors, false>)(
          kv, seen.first_block, seen.count, weights, scales, ahead, d, out);
    });
}

}  // namespace
}  // namespace shardmesh
