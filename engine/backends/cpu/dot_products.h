// Products of bytes, with the best instructions that this processor has. Inputs are signed, and weights come
// with WEIGHT_OFFSET added, as x86 takes one side unsigned. int8.py says why no sum here can overflow.
#pragma once
#include "vector.h"

constexpr int WEIGHT_OFFSET = 128;
constexpr int QUADS = 4, GROUP = 4 * QUADS;  // a product goes through its inputs a group at a time

using Quad = int32_t;  // four bytes that are neighbours along a product's depth
struct WeightGroup {
  Quad quads[QUADS];
};
struct InputGroup {
  Quad quads[QUADS];
  // What cancels WEIGHT_OFFSET in the products of the quads' first pairs, and in those of their second.
  uint16_t cancels[2];
};

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr bool TAKES_OFFSET = true;
// Around the intrinsic, gcc copies every sum from one register to another.
INLINE Words add_products(Words sums, Ints x, Ints w) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(w), "v"(x));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(w), "x"(x));
#endif
  return sums;
}
#elif defined(__AVX512BW__)
#define ADDS_IN_16_BITS
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
INLINE Shorts pair_products(Ints x, Ints w) { return (Shorts)_mm512_maddubs_epi16((__m512i)w, (__m512i)x); }
INLINE Words pair_sums(Shorts v) { return (Words)_mm512_madd_epi16((__m512i)v, _mm512_set1_epi16(1)); }
#elif defined(__AVX2__) && !defined(__AVX512F__)
#define ADDS_IN_16_BITS
typedef uint16_t Shorts __attribute__((vector_size(4 * LANES)));
INLINE Shorts pair_products(Ints x, Ints w) { return (Shorts)_mm256_maddubs_epi16((__m256i)w, (__m256i)x); }
INLINE Words pair_sums(Shorts v) { return (Words)_mm256_madd_epi16((__m256i)v, _mm256_set1_epi16(1)); }
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr bool TAKES_OFFSET = false;
INLINE Words add_products(Words sums, Ints x, Ints w) {
  return (Words)vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)((Words)w ^ 0x80808080));
}
#else
constexpr bool TAKES_OFFSET = true;
INLINE Words add_products(Words sums, Ints x, Ints w) {
  for (int at = 0; at < 32; at += 8)
    sums += (Words)((Ints)((Words)x << (24 - at)) >> 24) * ((Words)w >> at & 255);
  return sums;
}
#endif

// multiply_group: tile[i][:] += the products of x[i * row_step] and weights of [QUADS][TILE_COLUMNS].
// first_sum: what a tile's row starts from, given the sum of its inputs. It may wrap around on the way.
#ifdef ADDS_IN_16_BITS
constexpr int INT8_TILE_ROWS = TILE_ROWS * 2 / 3;  // which leaves registers for the products in flight

INLINE uint32_t first_sum(int inputs) { return 0; }

template <int ROWS>
INLINE void multiply_group(Words (&tile)[ROWS][2], const InputGroup* x, long row_step, const Quad* weights) {
  Shorts sums[ROWS][2];
#pragma GCC unroll 4
  for (int k = 0; k < QUADS; k++, weights += TILE_COLUMNS) {
    const Ints w[2] = {read<Ints>(weights), read<Ints>(weights + LANES)};
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++) {
      const InputGroup& group = x[i * row_step];
#pragma GCC unroll 2
      for (int half = 0; half < 2; half++) {
        if (k == 0) sums[i][half] = (Shorts)(read<int>(group.cancels) + Ints{});
        sums[i][half] += pair_products(group.quads[k] + Ints{}, w[half]);
        asm("" : "+v"(sums[i][half]));  // or the compiler would reorder the sums, and run out of registers
      }
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < ROWS; i++)
    for (int half : {0, 1}) tile[i][half] += pair_sums(sums[i][half]);
}
#else
constexpr int INT8_TILE_ROWS = TILE_ROWS;

INLINE uint32_t first_sum(int inputs) { return TAKES_OFFSET ? uint32_t(inputs) * -WEIGHT_OFFSET : 0; }

template <int ROWS>
INLINE void multiply_group(Words (&tile)[ROWS][2], const InputGroup* x, long row_step, const Quad* weights) {
#pragma GCC unroll 1  // or the compiler would run out of registers
  for (int k = 0; k < QUADS; k++, weights += TILE_COLUMNS) {
    const Ints low = read<Ints>(weights), high = read<Ints>(weights + LANES);
#pragma GCC unroll 16
    for (int i = 0; i < ROWS; i++) {
      const Ints quad = x[i * row_step].quads[k] + Ints{};
      tile[i][0] = add_products(tile[i][0], quad, low);
      tile[i][1] = add_products(tile[i][1], quad, high);
    }
  }
}
#endif
