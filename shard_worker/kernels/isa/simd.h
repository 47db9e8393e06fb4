// The only file that knows instruction sets. The kernels are written once, on top of it.
//
// Nothing under isa/ may use the standard library's templates: the linker keeps one copy of
// each, and it could be the AVX-512 one.
#pragma once

#if defined(SHARDMESH_AVX512) || defined(SHARDMESH_AVX2)
#include <immintrin.h>
#elif defined(SHARDMESH_NEON)
#include <arm_neon.h>
#endif

#include "../kernels.h"

#define SHARDMESH_INLINE inline __attribute__((always_inline))
#define SHARDMESH_UNROLL _Pragma("GCC unroll 16")

namespace shardmesh {
namespace {

constexpr int kLanes = SHARDMESH_LANES;
// Vector registers that a tile may fill with sums; the rest hold its operands.
constexpr int kAccumulators = SHARDMESH_REGISTERS * 3 / 4;
constexpr float kInfinity = __builtin_inff();
constexpr float kRounder = 0x1.8p23f;  // adding it leaves an integer in the low bits
constexpr int64_t kCacheLine = 64;

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));
typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef uint16_t Halves __attribute__((vector_size(kLanes * 2)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));  // a pair for each lane
typedef int8_t Bytes __attribute__((vector_size(kLanes)));

constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

template <typename V = Vec>
SHARDMESH_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename V>
SHARDMESH_INLINE void store(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

SHARDMESH_INLINE Vec splat(float value) { return value - Vec{}; }

// Reads at most `count` floats and fills the remaining lanes.
SHARDMESH_INLINE Vec load_up_to(const float* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  Vec value = splat(fill);
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return value;
}

SHARDMESH_INLINE void store_up_to(float* to, int64_t count, Vec value) {
  if (count >= kLanes) return store(to, value);
  for (int lane = 0; lane < count; ++lane) to[lane] = value[lane];
}

// The build forbids the compiler to fuse on its own, so every tile shape rounds alike.
#if defined(SHARDMESH_AVX512)
SHARDMESH_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
SHARDMESH_INLINE Vec widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
SHARDMESH_INLINE Halves narrow(Vec v) {
  return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(SHARDMESH_AVX2)
SHARDMESH_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
SHARDMESH_INLINE Vec widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
SHARDMESH_INLINE Halves narrow(Vec v) {
  return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
}
#elif defined(SHARDMESH_NEON)
SHARDMESH_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
SHARDMESH_INLINE Vec widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
SHARDMESH_INLINE Halves narrow(Vec v) { return (Halves)vcvt_f16_f32(v); }
#else
SHARDMESH_INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
SHARDMESH_INLINE Vec widen(Halves h) {
  const Bits bits = __builtin_convertvector(h, Bits);
  const Bits finite = (Bits)((Vec)((bits & 0x7fff) << 13) * 0x1p112f);
  const Bits special = (Bits)((bits & 0x7c00) == 0x7c00) & 0x7f800000;
  return (Vec)(finite | special | (bits & 0x8000) << 16);
}
// Rounds to nearest even; right for values within float16's range.
SHARDMESH_INLINE Halves narrow(Vec v) {
  const Bits size = (Bits)v & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)((Vec)size + 0.5f) - (Bits)splat(0.5f);
  const Bits rounded = (Vec)size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(rounded | ((Bits)v >> 16 & 0x8000), Halves);
}
#endif

// Signed bytes, widened to lanes of 32 and of 16 bits. GCC's own conversions take many steps.
#if defined(SHARDMESH_AVX512)
SHARDMESH_INLINE Ints to_ints(Bytes b) {
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, (__m128i)b);
}
SHARDMESH_INLINE Halves to_halves(Bytes b) { return (Halves)_mm256_cvtepi8_epi16((__m128i)b); }
#elif defined(SHARDMESH_AVX2)
SHARDMESH_INLINE Ints to_ints(Bytes b) { return (Ints)_mm256_cvtepi8_epi32(__m128i{(long long)b}); }
SHARDMESH_INLINE Halves to_halves(Bytes b) {
  return (Halves)_mm_cvtepi8_epi16(__m128i{(long long)b});
}
#else
SHARDMESH_INLINE Ints to_ints(Bytes b) { return __builtin_convertvector(b, Ints); }
SHARDMESH_INLINE Halves to_halves(Bytes b) { return __builtin_convertvector(b, Halves); }
#endif

// FP8 (E4M3) bits, moved to their places in a float16, are a number that is so many times smaller.
constexpr float kFp8Factor = 256;
SHARDMESH_INLINE Vec widen_small(Bytes fp8) { return widen(to_halves(fp8) << 7 & 0xbfff); }

// Rounds to nearest even; right for values within FP8's range.
SHARDMESH_INLINE Bytes narrow_to_fp8(Vec v) {
  const Bits size = (Bits)v & 0x7fffffff;
  const Bits normal = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  const Bits subnormal = (Bits)((Vec)size + 0x1p14f) - (Bits)splat(0x1p14f);
  const Bits rounded = (Vec)size < 0x1p-6f ? subnormal : normal;
  return __builtin_convertvector(rounded | ((Bits)v >> 24 & 0x80), Bytes);
}

// The lowest four bits of each lane, as FP4 (E2M1).
SHARDMESH_INLINE Vec widen_fp4(Bits codes) {
#if defined(SHARDMESH_AVX512)
  constexpr Vec kValues = {0, .5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -.5f, -1, -1.5f, -2, -3, -4, -6};
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, kValues);
#elif defined(SHARDMESH_AVX2)
  // Shifting the whole code up gives the sign. The table cancels its other three bits.
  constexpr Vec kSizes = {0, .5f, 1, 1.5f, 2, 3, 4, 6};
  const Vec table = (Vec)((Bits)kSizes ^ Bits{0, 1, 2, 3, 4, 5, 6, 7} << 28);
  return (Vec)((Bits)_mm256_permutevar8x32_ps(table, (__m256i)codes) ^ codes << 28);
#else
  const Vec normal = (Vec)(((codes & 7) << 22) + (126 << 23)), subnormal = normal + normal - 1;
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (codes & 8) << 28);
#endif
}

// For a tile's sums. Left to itself, GCC moves them from register to register, and spills some.
SHARDMESH_INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(SHARDMESH_AVX512) || defined(SHARDMESH_AVX2)
  Vec total = sum;
  asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
  sum = total;
#else
  sum = multiply_add(a, b, sum);
#endif
}

// Whether this build has kernels for VNNI, which run only on processors that have it.
#if defined(SHARDMESH_AVX512)
constexpr bool kMayHaveVnni = true;
#else
constexpr bool kMayHaveVnni = false;
#endif

inline bool is_amd() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Adds to each lane the products of its four bytes, none of which is -128.
// VNNI takes each weight plus 128.
template <bool Vnni>
SHARDMESH_INLINE Ints add_dots(Ints sums, Ints weights, Ints inputs) {
#if defined(SHARDMESH_AVX512)
  if constexpr (Vnni) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
  }
  const __m512i w = (__m512i)weights, x = (__m512i)inputs;
  const __m512i flipped = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8(w), flipped);
  return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(SHARDMESH_AVX2)
  const __m256i w = (__m256i)weights;
  const __m256i pairs =
      _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8((__m256i)inputs, w));
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(SHARDMESH_NEON)
  const int8x16_t w = (int8x16_t)weights, x = (int8x16_t)inputs;
  return vpadalq_s16(sums,
                     vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)));
#else
  for (int shift = 0; shift < 32; shift += 8)
    sums += ((Ints)((Bits)weights << shift) >> 24) * ((Ints)((Bits)inputs << shift) >> 24);
  return sums;
#endif
}

SHARDMESH_INLINE Vec to_floats(Ints values) { return __builtin_convertvector(values, Vec); }

// Where in a vector of pairs the first or the second of a lane lies, and all firsts or seconds.
#if defined(SHARDMESH_NEON)
constexpr int pair_slot(int lane, int second) { return second * kLanes + lane; }
SHARDMESH_INLINE Ints unpaired(Shorts pairs, int second) {
  return second ? vmovl_high_s16(pairs) : vmovl_s16(vget_low_s16(pairs));
}
#else
constexpr int pair_slot(int lane, int second) { return 2 * lane + second; }
SHARDMESH_INLINE Ints unpaired(Shorts pairs, int second) {
  return (Ints)((Bits)pairs << (second ? 0 : 16)) >> 16;
}
#endif

// Sets the first or the second of each pair to the low half of its lane.
SHARDMESH_INLINE void store_paired(int16_t* pairs, Bits codes, int second) {
#if defined(SHARDMESH_AVX512)
  _mm512_mask_storeu_epi16(pairs, 0x55555555u << second, (__m512i)(codes << 16 * second));
#else
  for (int lane = 0; lane < kLanes; ++lane) pairs[pair_slot(lane, second)] = codes[lane];
#endif
}

// Adds to each lane the dot product of its pair with `other`, which is two int16.
template <bool Vnni>
SHARDMESH_INLINE void add_pairs(Ints& sums, Shorts pairs, int32_t other) {
#if defined(SHARDMESH_AVX512) || defined(SHARDMESH_AVX2)
  Ints total = sums, products;  // see add_product
  if constexpr (Vnni)
    asm("vpdpwssd %2, %1, %0" : "+v"(total) : "v"(pairs), "v"(other - Ints{}));
  else
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(total), "=&v"(products)
        : "v"(pairs), "v"(other - Ints{}));
  sums = total;
#elif defined(SHARDMESH_NEON)
  const int16x4_t both = (int16x4_t)vdup_n_s32(other);
  sums = vmlal_high_lane_s16(vmlal_lane_s16(sums, vget_low_s16(pairs), both, 0), pairs, both, 1);
#elif defined(__SSE2__)
  sums += __builtin_ia32_pmaddwd128(pairs, (Shorts)(other - Ints{}));
#else
  // Unsigned, since the codes of a row that is not finite may overflow.
  sums = (Ints)((Bits)sums + (Bits)(unpaired(pairs, 0) * int32_t{int16_t(other)}) +
                (Bits)(unpaired(pairs, 1) * (other >> 16)));
#endif
}

// Both give `b` if either is NaN. Left to itself, GCC often compares and then blends.
#if defined(SHARDMESH_AVX512)
SHARDMESH_INLINE Vec maximum(Vec a, Vec b) { return _mm512_maskz_max_ps(0xffff, a, b); }
SHARDMESH_INLINE Vec minimum(Vec a, Vec b) { return _mm512_maskz_min_ps(0xffff, a, b); }
#elif defined(SHARDMESH_AVX2)
SHARDMESH_INLINE Vec maximum(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SHARDMESH_INLINE Vec minimum(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
SHARDMESH_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }
SHARDMESH_INLINE Vec minimum(Vec a, Vec b) { return a < b ? a : b; }
#endif

SHARDMESH_INLINE Vec magnitude(Vec v) { return (Vec)((Bits)v & 0x7fffffff); }
SHARDMESH_INLINE Vec clamp(Vec v, float low, float high) {
  return minimum(splat(high), maximum(splat(low), v));
}

// Combines all lanes, half with half.
template <typename Combine>
SHARDMESH_INLINE float fold(Vec v, const Combine& combine) {
  SHARDMESH_UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2) {
    Vec others;
    SHARDMESH_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) others[lane] = v[lane ^ distance];
    v = combine(v, others);
  }
  return v[0];
}

SHARDMESH_INLINE float sum_of(Vec v) {
  return fold(v, [](Vec a, Vec b) { return a + b; });
}

SHARDMESH_INLINE float largest_lane(Vec v) {
  return fold(v, [](Vec a, Vec b) { return maximum(a, b); });
}

inline float largest_of(const float* values, int64_t count) {
  Vec best = splat(-kInfinity);
  for (int64_t i = 0; i < count; i += kLanes)
    best = maximum(load_up_to(values + i, count - i, -kInfinity), best);
  return largest_lane(best);
}

// The highest power's factor comes first.
template <int Count>
SHARDMESH_INLINE Vec polynomial(Vec x, const float (&terms)[Count]) {
  Vec sum = splat(terms[0]);
  SHARDMESH_UNROLL
  for (int i = 1; i < Count; ++i) sum = multiply_add(sum, x, splat(terms[i]));
  return sum;
}

// e^x for x up to 80, and exactly 0 below -80, which keeps slow subnormals out of what follows.
SHARDMESH_INLINE Vec exponential(Vec x) {
  const Vec shifted = multiply_add(x, splat(1.44269504f), splat(kRounder + 127));
  const Vec power = shifted - (kRounder + 127);
  Vec rest = multiply_add(power, splat(-0.693359375f), x);
  rest = multiply_add(power, splat(2.12194440e-4f), rest);
  constexpr float kTerms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  const Vec result = polynomial(rest, kTerms) * (Vec)((Bits)shifted << 23);
  return x < -80.f ? Vec{} : result;
}

// 2^x for x from -126 to 0, with a polynomial for the range from -0.5 to 0.5.
template <int Count>
SHARDMESH_INLINE Vec power_of_two(Vec x, const float (&terms)[Count]) {
  const Vec shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  return polynomial(rest, terms) * (Vec)((Bits)shifted << 23);
}

// value / (1 + e^-x)
SHARDMESH_INLINE Vec times_sigmoid(Vec value, Vec x) {
  return value / (1.f + exponential(-maximum(splat(-80.f), x)));
}

// Into the second cache, or all the way into the first.
template <bool Nearest = false>
SHARDMESH_INLINE void fetch(const void* address) {
  __builtin_prefetch(address, 0, Nearest ? 3 : 2);
}

// A long step's rows have left the core's caches, and the hardware stops fetching at each page.
SHARDMESH_INLINE void fetch_floats(const float* start, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(float)) fetch(start + i);
}

}  // namespace
}  // namespace shardmesh
