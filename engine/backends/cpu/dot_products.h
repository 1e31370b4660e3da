// add_products(sums, x, w) adds to each lane the four products of its signed bytes in `x` and in `w`, with
// the best instruction that this processor has. No byte is -128. Where the instruction takes one side
// unsigned, each byte of `x` must come with INPUT_OFFSET added.
#pragma once
#include "vector.h"

#if defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__))
constexpr int INPUT_OFFSET = 128;
// Around the intrinsic, gcc copies every sum from one register to another.
INLINE Ints add_products(Ints sums, Ints x, Ints w) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(x), "v"(w));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(x), "x"(w));
#endif
  return sums;
}
#else
constexpr int INPUT_OFFSET = 0;
INLINE Ints add_products(Ints sums, Ints x, Ints w) {
#if defined(__AVX512BW__)
  // The signs of `x` move to `w`, so that no pair of products overflows 16 bits.
  const __mmask64 negative = _mm512_movepi8_mask((__m512i)x);
  const __m512i signs = _mm512_mask_sub_epi8((__m512i)w, negative, __m512i{}, (__m512i)w);
  const __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)x), signs);
  return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i signs = _mm256_sign_epi8((__m256i)w, (__m256i)x);
  const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)x), signs);
  return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)x, (int8x16_t)w);
#else
  auto byte = [](Ints four, int at) { return (Ints)((Words)four << (24 - 8 * at)) >> 24; };
  for (int at = 0; at < 4; at++) sums += byte(x, at) * byte(w, at);
  return sums;
#endif
}
#endif
