// bfloat16 and float16 weights, rounded to int16. A panel holds its columns' scales, and then
// rounds of four inputs: two pairs for each of its two vectors.
//
// A row's inputs are rounded in groups with a scale each. So a wide layer loses no bits, and a huge
// activation takes bits only from its own group. That group gets a second pass, over what rounding
// has left.
#pragma once

#include "../int16.h"
#include "geometry.h"

namespace shardmesh {
namespace {

static_assert(kInputsAtOnce == 4);
constexpr int64_t kSixteenBitGroup = 128;
constexpr int64_t kGroupRounds = kSixteenBitGroup / kInputsAtOnce;
constexpr float kGroupNorm = 46300;  // of weights, and of inputs
// An outlier is so many times its group's mean. Under 1% of SmolLM2's groups have one.
constexpr float kOutlier = 48;

struct alignas(kCacheLine) RoundedGroup {
  static constexpr int64_t kInputs = kSixteenBitGroup;
  int32_t pairs[kSixteenBitGroup / 2];
  float scale, remainder_scale;  // the latter is 0 without an outlier
  int32_t remainders[kSixteenBitGroup / 2];
};

// The vectors of a round are [pair][half].
struct WholeRound {
  static constexpr int kVectors = 4;

  static SHARDMESH_INLINE Shorts read(const char* round, int vector) {
    return load<Shorts>(round + vector * sizeof(Shorts));
  }
};

// Decoding waits for memory, so bfloat16 weights take 12 bits. Their scale is a power of two, and
// so a code has at most 8 significant bits: it is 9 bits with its sign, shifted right by 0 to 7.
// The 9 bits are at the top of a word and the shift at the bottom. The 4 bits between them in three
// vectors hold the fourth.
struct CompactRound {
  static constexpr int kVectors = 3;

  static void write(const char* whole, char* round) {
    Words words[4];
    for (int v = 0; v < 4; ++v) {
      Shorts codes = WholeRound::read(whole, v), shifts = {};
      for (int step = 0; step < 7; ++step) {
        const Shorts is_short = (codes & 0x7f) != 0;
        codes = is_short ? (Shorts)((Words)codes << 1) : codes;
        shifts -= is_short;
      }
      words[v] = (Words)(codes | shifts);
    }
    const Words last = words[3];
    const Words parts[] = {last >> 9, last >> 5, (last >> 1 & 0x40) | (last & 7) << 3};
    for (int v = 0; v < 3; ++v) store(round + v * sizeof(Words), words[v] | (parts[v] & 0x78));
  }

  static SHARDMESH_INLINE Shorts read(const char* round, int vector) {
    // As lanes of 32 bits, for which GCC combines bitwise operations.
    const auto word = [&](int v) { return load<Bits>(round + v * sizeof(Bits)); };
    if (vector < 3) return shifted(word(vector), word(vector));
    const Bits low = either(0x0f000f00, word(1) << 5, word(2) << 1);
    return shifted(either(0xf000f000, word(0) << 9, low), word(2) >> 3);
  }

 private:
  typedef uint16_t Words __attribute__((vector_size(sizeof(Shorts))));

  static SHARDMESH_INLINE Bits either(uint32_t mask, Bits inside, Bits outside) {
    return outside ^ ((inside ^ outside) & mask);
  }

  static SHARDMESH_INLINE Shorts shifted(Bits top, Bits bottom) {
    return (Shorts)(top & 0xff80ff80) >> (Shorts)(bottom & 0x00070007);
  }
};

template <typename Body>
void with_round_type(const Matrix& matrix, const Body& body) {
  if constexpr (kLanes == kCompactLanes)
    if (is_compact(matrix, kLanes)) return body(CompactRound{});
  body(WholeRound{});
}

template <typename Round, bool Vnni>
__attribute__((noinline)) void add_remainders(const char* round, int64_t rounds,
                                              const RoundedGroup& x, Vec* sums) {
  Ints dots[4] = {};
  for (int64_t pair = 0; pair < 2 * rounds; pair += 2, round += Round::kVectors * sizeof(Vec)) {
    SHARDMESH_UNROLL
    for (int v = 0; v < 4; ++v)
      add_pairs<Vnni>(dots[v], Round::read(round, v), x.remainders[pair + v / 2]);
  }
  for (int half = 0; half < 2; ++half)
    sums[half] += to_floats(dots[half] + dots[2 + half]) * x.remainder_scale;
}

template <typename Round>
constexpr int64_t kGroupBytes = kGroupRounds * Round::kVectors * sizeof(Vec);

// Adds one group's products to `sums`, which is [panel][kBandRows][half]. The panels' groups follow
// each other. `prefetch` is called for the first and the second pair of each round.
template <typename Round, int Rows, int Panels, bool Vnni, typename Fetch>
SHARDMESH_INLINE void add_group(const char* group, int64_t rounds, const RoundedGroup* x,
                                Vec (*sums)[2], const Fetch& prefetch) {
  constexpr int kVectors = 2 * Panels;
  Ints dots[Rows][kVectors] = {};
  const char* round = group;
  for (int64_t pair = 0; pair < 2 * rounds; pair += 2, round += Round::kVectors * sizeof(Vec)) {
    SHARDMESH_UNROLL
    for (int second = 0; second < 2; ++second) {
      prefetch(second);
      Shorts weights[kVectors];
      SHARDMESH_UNROLL
      for (int v = 0; v < kVectors; ++v)
        weights[v] = Round::read(round + v / 2 * kGroupBytes<Round>, 2 * second + v % 2);
      SHARDMESH_UNROLL
      for (int row = 0; row < Rows; ++row)
        for (int v = 0; v < kVectors; ++v)
          add_pairs<Vnni>(dots[row][v], weights[v], x[row].pairs[pair + second]);
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const Vec scale = splat(x[row].scale);
    for (int v = 0; v < kVectors; ++v) {
      Vec& sum = sums[v / 2 * kBandRows + row][v % 2];
      sum = multiply_add(to_floats(dots[row][v]), scale, sum);
    }
  }
  SHARDMESH_UNROLL
  for (int row = 0; row < Rows; ++row)
    if (__builtin_expect(x[row].remainder_scale > 0, false))
      for (int p = 0; p < Panels; ++p)
        add_remainders<Round, Vnni>(group + p * kGroupBytes<Round>, rounds, x[row],
                                    sums[p * kBandRows + row]);
}

// It is packed in whole rounds, which `copy_compact` can then shorten.
class SixteenBitPanel {
 public:
  SixteenBitPanel(const Matrix& matrix, char* start) : inputs_(matrix.inputs), start_(start) {}

  Vec scale(int half) const { return load(start_ + half * sizeof(Vec)); }
  char* rounds() const { return start_ + 2 * sizeof(Vec); }
  int64_t round_count() const { return divide_up(inputs_, kInputsAtOnce); }
  int64_t whole_bytes() const { return (2 + WholeRound::kVectors * round_count()) * sizeof(Vec); }

  void pack_column(int half, int lane, const float* weights) const {
    float finest = 0;
    for (int64_t k = 0; k < inputs_ && __builtin_isfinite(finest); k += kSixteenBitGroup)
      finest = at_least(finest, scale_for(sizes_of(weights + k, group_size(k)), kGroupNorm));
    const float scale = power_of_two_above(finest);
    store(start_ + (half * kLanes + lane) * sizeof(float), scale);
    for (int64_t first = 0; first < inputs_; first += kSixteenBitGroup) {
      int16_t codes[kSixteenBitGroup];
      round_to_int16(weights + first, group_size(first), scale, codes);
      int16_t* to = reinterpret_cast<int16_t*>(rounds()) + first * kPanelWidth + half * 2 * kLanes;
      for (int64_t k = 0; k < group_size(first); k += 2, to += 2 * kPanelWidth)
        for (int second = 0; second < 2; ++second) to[pair_slot(lane, second)] = codes[k + second];
    }
  }

  void copy_compact(char* to) const {
    __builtin_memcpy(to, start_, 2 * sizeof(Vec));
    for (int64_t round = 0; round < round_count(); ++round)
      CompactRound::write(rounds() + round * WholeRound::kVectors * sizeof(Vec),
                          to + (2 + round * CompactRound::kVectors) * sizeof(Vec));
  }

  template <typename Round>
  void read_column(int half, int lane, float* out) const {
    const float factor = scale(half)[lane];
    for (int64_t k = 0; k < inputs_; k += 2) {
      const char* round = rounds() + k / kInputsAtOnce * Round::kVectors * sizeof(Vec);
      const Shorts codes = Round::read(round, k % kInputsAtOnce + half);
      for (int second = 0; second < smaller(2, inputs_ - k); ++second)
        out[k + second] = codes[pair_slot(lane, second)] * factor;
    }
  }

  // `x` is [group][Rows].
  template <typename Round, int Rows, bool Vnni>
  SHARDMESH_INLINE void accumulate(const RoundedGroup* x, Prefetch prefetch,
                                   Vec (&sums)[Rows][2]) const {
    const char* group = rounds();
    for (int64_t first = 0; first < inputs_; first += kSixteenBitGroup, x += Rows) {
      const int64_t count = divide_up(group_size(first), kInputsAtOnce);
      add_group<Round, Rows, 1, Vnni>(group, count, x, sums, [&](int second) {
        for (int stream = 2 * second; stream < 2 * second + 2; ++stream)
          fetch<Rows == 1>(prefetch.at + stream * prefetch.apart);
        if (second) prefetch.at += prefetch.step;
      });
      group += count * Round::kVectors * sizeof(Vec);
    }
    apply_scales<Rows>(sums);
  }

  template <int Rows>
  SHARDMESH_INLINE void apply_scales(Vec (*sums)[2]) const {
    SHARDMESH_UNROLL
    for (int row = 0; row < Rows; ++row)
      for (int half = 0; half < 2; ++half) sums[row][half] *= scale(half);
  }

 private:
  int64_t group_size(int64_t first) const { return smaller(kSixteenBitGroup, inputs_ - first); }

  int64_t inputs_;
  char* start_;
};

__attribute__((noinline)) void round_remainders(const float* x, int64_t count, const Sizes& sizes,
                                                RoundedGroup& out) {
  int nonzero = 0;  // zeros lose nothing, and a ReLU gives many
  for (int64_t k = 0; k < count; ++k) nonzero += x[k] != 0;
  if (sizes.largest * nonzero <= kOutlier * sizes.total) return;
  int16_t codes[kSixteenBitGroup];
  float left[kSixteenBitGroup] = {};
  __builtin_memcpy(codes, out.pairs, count * sizeof(int16_t));
  for (int64_t k = 0; k < count; ++k) left[k] = x[k] - codes[k] * out.scale;
  out.remainder_scale = scale_for(sizes_of(left, kSixteenBitGroup), kGroupNorm);
  round_to_int16(left, kSixteenBitGroup, out.remainder_scale, out.remainders);
}

// A pass at a time for all, so that one group's wait for its scale overlaps with the next group.
SHARDMESH_INLINE void round_groups(const float* const* rows, int64_t height, int64_t first,
                                   int64_t count, RoundedGroup* out) {
  Sizes sizes[kBandRows];
  for (int64_t row = 0; row < height; ++row) sizes[row] = sizes_of(rows[row] + first, count);
  for (int64_t row = 0; row < height; ++row) {
    out[row].scale = scale_for(sizes[row], kGroupNorm), out[row].remainder_scale = 0;
    round_to_int16(rows[row] + first, count, out[row].scale, out[row].pairs);
    if (sizes[row].largest * count > kOutlier * sizes[row].total)
      round_remainders(rows[row] + first, count, sizes[row], out[row]);
  }
}

// Writes them as [group][row].
void round_rows(const Matrix& matrix, const float* const* rows, int64_t height, RoundedGroup* out) {
  int64_t first = 0;
  for (; first + kSixteenBitGroup <= matrix.inputs; first += kSixteenBitGroup, out += height)
    round_groups(rows, height, first, kSixteenBitGroup, out);
  if (first < matrix.inputs) round_groups(rows, height, first, matrix.inputs - first, out);
}

}  // namespace
}  // namespace shardmesh
