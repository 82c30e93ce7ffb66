// AVX2 with FMA, with or without AVX-VNNI.
#pragma once

#include <immintrin.h>

namespace octavo::OCTAVO_ISA {
constexpr int kLanes = 8;
constexpr int kTileRows = 6;
}  // namespace octavo::OCTAVO_ISA

#include "simd/dots.h"

namespace octavo::OCTAVO_ISA {

F32 mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
F32 max(F32 a, F32 b) { return _mm256_max_ps(a, b); }
I32 round_to_int(F32 x) { return I32(_mm256_cvtps_epi32(x)); }
bool any(I32 mask) { return _mm256_movemask_ps(__m256(mask)); }
I16 load_widened(const int8_t* from) { return I16(_mm256_cvtepi8_epi16(load<__m128i>(from))); }
I32 look_up(const uint8_t* table, I32 indices) {
  return I32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(table)), __m256i(indices)));
}

// GCC would mask the values first, and shuffle across the vector's halves, which is slow.
OCTAVO_INLINE __m128i round_to_halves(F32 x) {
  const __m256i whole = _mm256_cvtps_epi32(x);
  return _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
}
template <>
OCTAVO_INLINE void store_as(int16_t* to, F32 x) {
  store(to, round_to_halves(x));
}
template <>
OCTAVO_INLINE void store_as(int8_t* to, F32 x) {
  _mm_storeu_si64(to, _mm_packs_epi16(round_to_halves(x), round_to_halves(x)));
}

// The dots are in assembly because GCC otherwise reorders the integer sums and runs out of registers.
#ifdef __AVXVNNI__

struct Int8Dot : DotOf<uint8_t, int8_t, I32> {
  static constexpr int bias = 128;
  static OCTAVO_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
  }
};

struct Int16Dot : DotOf<int16_t, int16_t, I32> {
  static OCTAVO_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
    return sum;
  }
};

#else

// `add_both` puts two products before their sums, and so fewer additions take a multiplier's turn.
#define OCTAVO_ACCUMULATE(times, plus)                                                                     \
  static OCTAVO_INLINE I32 add(I32 sum, I32 weights, I32 inputs) {                                         \
    I32 products;                                                                                          \
    asm(times " %3, %2, %1;" plus " %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(weights), "x"(inputs)); \
    return sum;                                                                                            \
  }                                                                                                        \
  static OCTAVO_INLINE void add_both(I32* sums, I32 left, I32 right, I32 inputs) {                         \
    I32 products;                                                                                          \
    asm(times " %3, %4, %2;" times " %3, %5, %3;" plus " %2, %0, %0;" plus " %3, %1, %1"                   \
        : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(inputs)                                     \
        : "x"(left), "x"(right));                                                                          \
  }

struct Int16Dot : DotOf<int16_t, int16_t, I32> {
  OCTAVO_ACCUMULATE("vpmaddwd", "vpaddd")
};

struct Int8Dot : DotOf<uint8_t, int8_t, I32> {
  static constexpr int bias = 0;
  static constexpr bool narrow = true;
  OCTAVO_ACCUMULATE("vpmaddubsw", "vpaddw")
  static OCTAVO_INLINE I32 widen(I32 halves, I32 factors) {
    return I32(_mm256_madd_epi16(__m256i(halves), __m256i(factors)));
  }
};

#endif

using Bf16Dot = Bf16AsFloatDot;

}  // namespace octavo::OCTAVO_ISA
