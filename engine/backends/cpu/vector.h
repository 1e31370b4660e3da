// Vectors of floats as wide as this processor's, and the register tile that all matrix products share.
// The compiler's vector extensions turn one source into AVX-512, AVX2, SSE or NEON.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>
#include <type_traits>
#include <utility>
#if defined(__AVX__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 12;
#elif defined(__AVX__)
constexpr int LANES = 8, TILE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_ROWS = 6;
#endif
constexpr int TILE_COLUMNS = 2 * LANES;  // with TILE_ROWS, this fills the vector registers
constexpr int LINE_BYTES = 64;           // of the processor's caches
constexpr float ROUND = 12582912.f;      // adding 1.5 * 2^23 leaves the nearest integer in the low bits

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
struct BFloat {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

#define ALWAYS_INLINE __attribute__((always_inline))
#define INLINE static inline ALWAYS_INLINE

template <class V>
INLINE V read(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}
INLINE Floats splat(float x) { return x - Floats{}; }
template <class T>
INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}
INLINE long parts_of(long count, long part) { return (count + part - 1) / part; }

INLINE Floats load(const float* from) { return read<Floats>(from); }
INLINE Floats load(const BFloat* from) {
  return (Floats)(__builtin_convertvector(read<Halves>(from), Words) << 16);
}
INLINE void store(float* to, Floats v) { memcpy(to, &v, sizeof v); }
INLINE void store(BFloat* to, Floats v) {  // rounds to nearest even
  Words bits = (Words)v;
  Halves halves = __builtin_convertvector((bits + 0x7fff + ((bits >> 16) & 1)) >> 16, Halves);
  memcpy(to, &halves, sizeof halves);
}

#if defined(__AVX512F__) && defined(__F16C__)
INLINE Floats widened(Halves h) { return (Floats)_mm512_cvtph_ps((__m256i)h); }
INLINE Halves narrowed(Floats v) { return (Halves)_mm512_cvtps_ph((__m512)v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__F16C__)
INLINE Floats widened(Halves h) { return (Floats)_mm256_cvtph_ps((__m128i)h); }
INLINE Halves narrowed(Floats v) { return (Halves)_mm256_cvtps_ph((__m256)v, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__)
INLINE Floats widened(Halves h) { return (Floats)vcvt_f32_f16((float16x4_t)h); }
INLINE Halves narrowed(Floats v) { return (Halves)vcvt_f16_f32((float32x4_t)v); }
#else
// The exponents' biases differ by 112, and a product moves subnormal numbers too.
INLINE Floats widened(Halves h) {
  const Words bits = __builtin_convertvector(h, Words);
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
INLINE Halves narrowed(Floats v) {
  const Words bits = (Words)(v * 0x1p-112f), size = ((bits & 0x7fffffff) + 0xfff + (bits >> 13 & 1)) >> 13;
  return __builtin_convertvector((bits >> 16 & 0x8000) | smaller(size, Words{} + 0x7c00), Halves);
}
#endif
INLINE Floats load(const Float16* from) { return widened(read<Halves>(from)); }
INLINE void store(Float16* to, Floats v) {
  const Halves halves = narrowed(v);
  memcpy(to, &halves, sizeof halves);
}

INLINE void store_low_bytes(void* to, Ints v) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // where gcc would move the bytes one by one
  const __m256i quads = _mm256_shuffle_epi8((__m256i)v, _mm256_set1_epi32(0x0c080400));
  const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(quads), _mm256_extracti128_si256(quads, 1));
#else
  typedef int8_t Bytes __attribute__((vector_size(LANES)));
  const Bytes bytes = __builtin_convertvector(v, Bytes);
#endif
  memcpy(to, &bytes, LANES);
}

INLINE Floats magnitude(Floats v) { return (Floats)((Words)v & 0x7fffffff); }
INLINE float scalar(float x) { return x; }
INLINE float scalar(BFloat x) {
  uint32_t bits = uint32_t(x.bits) << 16;
  return read<float>(&bits);
}

INLINE Four quarter(Floats v, int at) { return Four{v[at], v[at + 1], v[at + 2], v[at + 3]}; }
INLINE Four folded(Floats v) {
  Four four = quarter(v, 0);
  for (int at = 4; at < LANES; at += 4) four += quarter(v, at);
  return four;
}
INLINE float sum(Floats v) {
  Four four = folded(v);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
INLINE float largest(Floats v) {
  Four four = quarter(v, 0);
  for (int at = 4; at < LANES; at += 4) four = larger(four, quarter(v, at));
  return larger(larger(four[0], four[2]), larger(four[1], four[3]));
}

using EachLane = std::make_integer_sequence<int, LANES>;
template <int... LANE>
INLINE Ints lane_numbers(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}
// Each lane trades places with the one DISTANCE away.
template <int DISTANCE, int... LANE>
INLINE Floats swapped(Floats v, std::integer_sequence<int, LANE...>) {
  return Floats{v[LANE ^ DISTANCE]...};
}
// Given LANES vectors, lane i of the result is the sum of vector i. Given fewer, it holds a part of the sum
// of vector i % COUNT, and a call with DONE = COUNT finishes several such results.
template <int COUNT, int DONE = 1>
INLINE Floats sums_by_lane(const Floats* v) {
  if constexpr (COUNT == 1) {
    return *v;
  } else {
    constexpr int HALF = COUNT / 2, DISTANCE = HALF * DONE;
    const Floats low = sums_by_lane<HALF, DONE>(v), high = sums_by_lane<HALF, DONE>(v + HALF);
    const Ints is_high = (lane_numbers(EachLane()) & DISTANCE) != 0;
    return (is_high ? high : low) + swapped<DISTANCE>(is_high ? low : high, EachLane());
  }
}

// e^x to within a few units in the last place: 2^n times a Taylor series on what is left. 0 below e^-87.
INLINE Floats exponential(Floats x) {
  Floats shifted = x * 1.44269504f + ROUND, n = shifted - ROUND;
  Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
  Floats series = splat(1.f / 720);
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  Floats result = (Floats)((Words)series + ((Words)shifted << 23));
  return x > -87.f ? result : Floats{};
}

INLINE Floats silu(Floats x) {
  Floats decay = exponential(x > 0 ? -x : x);
  return (x > 0 ? x : x * decay) / (1 + decay);
}

template <class T>
INLINE float inverse_rms(const T* row, long size, float eps) {
  Floats squares = {};
  for (long at = 0; at < size; at += LANES) squares += load(row + at) * load(row + at);
  return 1 / std::sqrt(sum(squares) / size + eps);
}

// One row of a panel, which is TILE_COLUMNS wide. In bfloat16 the two vectors are interleaved, so that
// a shift and a mask widen them.
INLINE void load_pair(const float* from, Floats& low, Floats& high) {
  low = load(from);
  high = load(from + LANES);
}
INLINE void load_pair(const BFloat* from, Floats& low, Floats& high) {
  Words both = read<Words>(from);
  low = (Floats)(both << 16);
  high = (Floats)(both & 0xffff0000);
}

// tile[i][:] += sum over k of a[i * row_step + k * k_step] * panel[k][:]
template <int ROWS, class P>
INLINE void multiply_tile(Floats (&tile)[ROWS][2], const float* a, long row_step, long k_step, const P* panel,
                          int depth) {
#pragma GCC unroll 2  // at 4, clang runs out of registers
  for (long k = 0; k < depth; k++) {
    Floats low, high;
    load_pair(panel + k * TILE_COLUMNS, low, high);
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++) {
      float x = a[i * row_step + k * k_step];
      tile[i][0] += x * low;
      tile[i][1] += x * high;
    }
  }
}

// Two bfloat16 numbers that are neighbours along a product's depth. Where the processor multiplies both in one
// instruction, products of bfloat16 take their operands so.
struct Pair {
  uint32_t bits;
};
INLINE Floats paired(Floats first, Floats second) {
  return (Floats)(((Words)first + 0x8000) >> 16 | (((Words)second + 0x8000) & 0xffff0000));
}

#ifdef __AVX512BF16__
template <class T>
using Operand = std::conditional_t<std::is_same_v<T, BFloat>, Pair, float>;

template <int ROWS>
INLINE void multiply_tile(Floats (&tile)[ROWS][2], const Pair* a, long row_step, long k_step, const Pair* panel,
                          int depth) {
#pragma GCC unroll 2
  for (long k = 0; k < depth; k++) {
    const Pair* row = panel + k * TILE_COLUMNS;
    const auto low = read<__m512bh>(row), high = read<__m512bh>(row + LANES);
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++) {
      const auto x = (__m512bh)_mm512_set1_epi32(read<int>(a + i * row_step + k * k_step));
      tile[i][0] = _mm512_dpbf16_ps(tile[i][0], x, low);
      tile[i][1] = _mm512_dpbf16_ps(tile[i][1], x, high);
    }
  }
}
#else
template <class T>
using Operand = float;
#endif

// Calls run(rows as a constant, first row) over `count` rows, in tiles of nearly equal height.
template <int ROWS, class F>
INLINE void with_height(int height, int first, F&& run) {
  if (height == ROWS)
    run(std::integral_constant<int, ROWS>(), first);
  else if constexpr (ROWS > 1)
    with_height<ROWS - 1>(height, first, run);
}
template <int MOST = TILE_ROWS, class F>
INLINE void for_each_tile(int count, F&& run) {
  for (int first = 0, tiles = (count + MOST - 1) / MOST; tiles; tiles--) {
    int height = (count - first + tiles - 1) / tiles;
    with_height<MOST>(height, first, run);
    first += height;
  }
}

// What every kernel returns: no exception may reach Python.
enum Status { DONE, OUT_OF_MEMORY };

template <class F>
INLINE Status guarded(F&& run) {
  try {
    run();
    return DONE;
  } catch (const std::bad_alloc&) {
    return OUT_OF_MEMORY;
  }
}

// Calls run(a null pointer of the element type).
template <class F>
INLINE Status with_type(long is_bfloat, F&& run) {
  return guarded([&] { is_bfloat ? run((BFloat*)nullptr) : run((float*)nullptr); });
}

// Keys, values and embeddings are of the element type, or float16 beside float32.
using Stored = void;

// Calls run(a null pointer of the element type, and one of the stored type).
template <class F>
INLINE Status with_types(long is_bfloat, long stores_float16, F&& run) {
  if (stores_float16) return guarded([&] { run((float*)nullptr, (Float16*)nullptr); });
  return with_type(is_bfloat, [&](auto type) { run(type, type); });
}
#define ELEMENT(pointer) std::remove_pointer_t<decltype(pointer)>
