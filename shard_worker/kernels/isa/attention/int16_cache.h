// The cache of 16-bit models, whose keys and values are rounded to int16 with a scale per token.
//
// A block holds, for each KV head, values as [pair of tokens][dimension] and then keys as
// [pair of dimensions][token]. A token's two scales are powers of two. Their exponents take the two
// lowest bits of its key's first eight dimensions, so a block is as large as with float16.
#pragma once

#include "../int16.h"
#include "kv_cache.h"

namespace shardmesh {
namespace {

constexpr float kKeyNorm = 32760, kQueryNorm = 65000;
constexpr float kLargestValue = 8192;
constexpr int kScalePairs = 4;  // each has bits of the key's scale, and then of the value's

// Where a pair's first or second lies, among the pairs of consecutive tokens or dimensions.
constexpr int64_t paired(int64_t index, int second) {
  return index / kLanes * 2 * kLanes + pair_slot(index % kLanes, second);
}

void write_token(const HeadCache<int16_t>& kv, int64_t position, const float* key,
                 const float* value) {
  const int64_t block = position / kBlockTokens, slot = position % kBlockTokens;
  const Sizes value_sizes = sizes_of(value, kv.size);
  float scales[] = {power_of_two_above(sizes_of(key, kv.size).norm / kKeyNorm),
                    power_of_two_above(value_sizes.largest / kLargestValue)};
  // Only the key's scale may be NaN, because tokens that a query does not see meet the value's.
  if (!__builtin_isfinite(value_sizes.norm)) scales[0] = __builtin_nanf(""), scales[1] = 1;

  int16_t* const keys = kv.keys(block);
  int16_t* const values = kv.values(block) + slot / 2 * 2 * kv.size;
  for (int64_t first = 0; first < kv.size; first += kMostLanes) {
    int16_t codes[kMostLanes];
    round_to_int16(key + first, kMostLanes, scales[0], codes);
    if (!first) {
      typedef int16_t Eight __attribute__((vector_size(4 * kScalePairs)));
      typedef uint32_t Four __attribute__((vector_size(4 * kScalePairs)));
      const uint32_t both = load<uint32_t>(scales) >> 23 | load<uint32_t>(scales + 1) >> 23 << 16;
      const Eight bits = (Eight)(Four{both, both >> 2, both >> 4, both >> 6} & 0x00030003);
      store(codes, ((load<Eight>(codes) - bits + 2) & ~3) + bits);  // the nearest that end in them
    }
    int16_t* const own = keys + first * kBlockTokens + paired(slot, 0);
    SHARDMESH_UNROLL
    for (int d = 0; d < kMostLanes; d += 2) {
      if constexpr (pair_slot(0, 1) == 1)
        store(own + d * kBlockTokens, load<int32_t>(codes + d));
      else
        own[d * kBlockTokens] = codes[d], own[d * kBlockTokens + pair_slot(0, 1)] = codes[d + 1];
    }
  }
  const Vec factor = splat(1 / scales[1]);
  for (int64_t d = 0; d < kv.size; d += kLanes)
    store_paired(values + 2 * d, (Bits)multiply_add(load(value + d), factor, splat(kRounder)),
                 slot % 2);
}

struct TokenScales {
  Vec keys, values;
};

// Those of a vector of tokens, from their keys' first pairs.
SHARDMESH_INLINE TokenScales scales_of(const int16_t* keys) {
  Bits both = {};
  SHARDMESH_UNROLL
  for (int pair = 0; pair < kScalePairs; ++pair)
    both |= (load<Bits>(keys + pair * 2 * kBlockTokens) & 0x00030003) << 2 * pair;
  const Vec key = (Vec)((Bits)unpaired((Shorts)both, 0) << 23);
  // NaN is stored as the exponent of infinity.
  return {multiply_add(key, Vec{}, key), (Vec)((Bits)unpaired((Shorts)both, 1) << 23)};
}

}  // namespace
}  // namespace shardmesh
