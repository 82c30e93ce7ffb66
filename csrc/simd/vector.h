// Vector types and the operations that read the same on every instruction set.
// The including header defines kLanes first, and the few operations declared below afterwards.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define OCTAVO_INLINE inline __attribute__((always_inline))
#define OCTAVO_UNROLL _Pragma("GCC unroll 32")

namespace octavo::OCTAVO_ISA {

template <class T, int N = kLanes>
using Vector __attribute__((vector_size(N * sizeof(T)))) = T;
using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using I16 = Vector<int16_t, 2 * kLanes>;
using U16 = Vector<uint16_t, 2 * kLanes>;

enum class Bf16 : uint16_t {};

OCTAVO_INLINE F32 mul_add(F32 a, F32 b, F32 c);
OCTAVO_INLINE F32 max(F32 a, F32 b);  // gives NaN if `b` is
OCTAVO_INLINE I32 round_to_int(F32 x);
OCTAVO_INLINE bool any(I32 mask);
OCTAVO_INLINE I16 load_widened(const int8_t* from);
OCTAVO_INLINE I32 look_up(const uint8_t* table, I32 indices);  // for each byte, which must be under 16

template <class V = F32>
OCTAVO_INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
OCTAVO_INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

OCTAVO_INLINE F32 splat(float x) { return x - F32{}; }
OCTAVO_INLINE I32 splat(int32_t x) { return x - I32{}; }
OCTAVO_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
OCTAVO_INLINE F32 to_float(F32 x) { return x; }
OCTAVO_INLINE F32 abs(F32 x) { return F32(I32(x) & 0x7fffffff); }
OCTAVO_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
OCTAVO_INLINE F32 round(F32 x) { return to_float(round_to_int(x)); }
OCTAVO_INLINE F32 clamp(F32 x, float low, float high) { return min(max(x, splat(low)), splat(high)); }
OCTAVO_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }
// A plain prefetch in the AVX2 builds, because the first processors with AVX2 lack PREFETCHW.
OCTAVO_INLINE void prefetch_for_write(const void* address) { __builtin_prefetch(address, 1); }
OCTAVO_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

template <int... Lane>
OCTAVO_INLINE I32 lane_numbers(std::integer_sequence<int, Lane...>) {
  return I32{Lane...};
}
OCTAVO_INLINE I32 lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>{}); }

template <int Distance, class V, int... Lane>
OCTAVO_INLINE V swap_lanes(V v, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(v, v, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(v, I32{(Lane ^ Distance)...});
#endif
}
template <int Distance, class V>
OCTAVO_INLINE V swap_lanes(V v) {
  return swap_lanes<Distance>(v, std::make_integer_sequence<int, kLanes>{});
}

// Both leave their result in every lane.
template <int Distance = kLanes / 2, class V>
OCTAVO_INLINE V sum_lanes(V v) {
  if constexpr (Distance == 0)
    return v;
  else
    return sum_lanes<Distance / 2>(v + swap_lanes<Distance>(v));
}
template <int Distance = kLanes / 2>
OCTAVO_INLINE F32 max_lanes(F32 v) {
  if constexpr (Distance == 0)
    return v;
  else
    return max_lanes<Distance / 2>(max(v, swap_lanes<Distance>(v)));
}

inline I32 look_up_bytewise(const uint8_t* table, I32 indices) {
  uint8_t bytes[sizeof indices];
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load<I32>(bytes);
}

// Stores kLanes values as T, rounded to nearest. They must be in T's range.
template <class T>
OCTAVO_INLINE void store_as(T* to, F32 x) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, x);
  } else if constexpr (std::is_same_v<T, Bf16>) {
#ifdef __AVX512BF16__
    store(to, _mm512_cvtneps_pbh(x));
#else
    const U32 bits = U32(x);
    store(to, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Vector<uint16_t>));
#endif
  } else if constexpr (sizeof(T) == 1 && kLanes < 16) {  // in one step, GCC would narrow them lane by lane
    store(to, __builtin_convertvector(__builtin_convertvector(round_to_int(x), Vector<int16_t>), Vector<T>));
  } else {
    store(to, __builtin_convertvector(round_to_int(x), Vector<T>));
  }
}

// 2^n for whole n up to 127; exactly 0 from -127 down.
OCTAVO_INLINE F32 power_of_two(F32 n) { return F32((round_to_int(max(splat(-127.f), n)) + 127) << 23); }

// 2^x for x under 127, to a relative error of 2e-7, or of 1e-4 if `Coarse`; exactly 0 from -127 down.
template <bool Coarse = false>
OCTAVO_INLINE F32 exp2(F32 x) {
  x = max(splat(-127.f), x);
  const F32 shifted = x + 12583039.f;  // 1.5 * 2^23 + 127: leaves the biased exponent in the low bits
  const F32 f = x - (shifted - 12583039.f);
  F32 p;
  if constexpr (Coarse) {
    p = mul_add(mul_add(f, splat(5.500896e-2f), splat(2.4221137e-1f)), f, splat(6.9328297e-1f));
  } else {
    p = mul_add(mul_add(f, splat(1.3264727e-3f), splat(9.6715128e-3f)), f, splat(5.5507337e-2f));
    p = mul_add(mul_add(p, f, splat(2.4022242e-1f)), f, splat(6.9314698e-1f));
  }
  return mul_add(p, f, splat(1.f)) * F32(U32(shifted) << 23);
}

constexpr float kLog2E = 1.44269504f;

// x * sigmoid(y)
OCTAVO_INLINE F32 times_sigmoid(F32 x, F32 y) { return x / (1 + exp2(min(y * -kLog2E, splat(126.f)))); }

// cap * tanh(x / cap). NaN stays NaN.
OCTAVO_INLINE F32 soft_cap(F32 x, float cap) { return x == x ? times_sigmoid(splat(2 * cap), x * (2 / cap)) - cap : x; }

}  // namespace octavo::OCTAVO_ISA
