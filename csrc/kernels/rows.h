// Work on one row of floats. Lengths are multiples of kLanes unless stated.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace octavo::OCTAVO_ISA {

OCTAVO_INLINE F32 widen_bfloat16(U32 bits) { return F32(bits << 16); }

OCTAVO_INLINE F32 widen_float16(U32 bits) {
  const U32 magnitude = (bits & 0x7fff) << 13;
  const U32 rebiased = U32(F32(magnitude) * 0x1p112f);
  return F32((magnitude >= 0x7c00 << 13 ? magnitude | 0x7f800000 : rebiased) | (bits & 0x8000) << 16);
}

template <F32 widen(U32)>
void widen_row(const uint16_t* from, int count, float* out) {
  using Halves = Vector<uint16_t>;
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, widen(__builtin_convertvector(load<Halves>(from + i), U32)));
  for (; i < count; ++i) out[i] = widen(U32{from[i]})[0];
}

OCTAVO_INLINE F32 word_scale(I32 word) { return F32(word & ~0x1fff); }
OCTAVO_INLINE F32 word_zero(I32 word) { return to_float(word & 0x1fff) * 0x1p-5f; }

// The e4m3 number in the top byte of each lane. No float here is subnormal, since those can be very slow.
OCTAVO_INLINE F32 widen_e4m3(U32 bits) {
  const F32 normal = F32((bits >> 4 & 0x07f00000) + (120 << 23));
  return F32(U32(min(normal, mul_add(normal, splat(2.f), splat(-0x1p-6f)))) | (bits & 0x80000000));
}

// The e2m1 number in the low 4 bits of each lane.
OCTAVO_INLINE F32 widen_e2m1(U32 bits) {
  const F32 normal = F32(((bits & 7) << 22) + (126 << 23));
  return F32(U32(min(normal, mul_add(normal, splat(2.f), splat(-1.f)))) | bits >> 3 << 31);
}

inline void decode_row(const Source& source, int row, float* out) {
  const auto* codes = static_cast<const uint8_t*>(source.data) + size_t(row) * source.columns;
  const int32_t* words = source.words + size_t(row) * (source.columns / source.group);
  for (int i = 0; i < source.columns; i += kLanes) {
    const U32 code = __builtin_convertvector(load<Vector<uint8_t>>(codes + i), U32);
    const I32 word = splat(words[i / source.group]);
    const F32 value = source.type == Type::e4m3   ? widen_e4m3(code << 24)
                      : source.type == Type::e2m1 ? widen_e2m1(code) * source.scale
                                                  : to_float(I32(code)) - word_zero(word);
    store(out + i, value * word_scale(word));
  }
}

// Fills `out` to a multiple of kChunk, with zeros past the row's end.
inline void read_row(const Source& source, int row, float* out) {
  const size_t first = size_t(row) * source.columns;
  const auto* halves = static_cast<const uint16_t*>(source.data) + first;
  switch (source.type) {
    case Type::float32:
      std::memcpy(out, static_cast<const float*>(source.data) + first, source.columns * sizeof(float));
      break;
    case Type::float16:
      widen_row<widen_float16>(halves, source.columns, out);
      break;
    case Type::bfloat16:
      widen_row<widen_bfloat16>(halves, source.columns, out);
      break;
    default:
      decode_row(source, row, out);
  }
  for (int i = source.columns; i % kChunk; ++i) out[i] = 0;
}

// out = base + x * factor, up to a multiple of kLanes. A null base is zero.
inline void add_scaled(float* out, const float* base, const float* x, float factor, int width) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, mul_add(load(x + i), splat(factor), base ? load(base + i) : F32{}));
}

// The same with x * y.
inline void add_product(float* out, const float* base, const float* x, const float* y, int width) {
  for (int i = 0; i < width; i += kLanes)
    store(out + i, mul_add(load(x + i), load(y + i), base ? load(base + i) : F32{}));
}

// This takes a multiple of kChunk.
inline float sum_of_squares(const float* x, int count) {
  F32 even{}, odd{};
  for (int i = 0; i < count; i += 2 * kLanes) {
    even = mul_add(load(x + i), load(x + i), even);
    odd = mul_add(load(x + i + kLanes), load(x + i + kLanes), odd);
  }
  return sum_lanes(even + odd)[0];
}

// NaN if any value is not finite.
inline float largest_magnitude(const float* x, int count) {
  I32 largest{};
  for (int i = 0; i < count; i += kLanes) {
    const I32 bits = I32(abs(load(x + i)));
    largest = bits > largest ? bits : largest;
  }
  return any(largest >= 0x7f800000) ? NAN : max_lanes(F32(largest))[0];
}

// The step between stored numbers that makes `magnitude` span `range`. NaN stays NaN.
inline float scale_for(float magnitude, float range) { return (magnitude < 1e-12f ? 1e-12f : magnitude) / range; }

template <int Distance = 1>
OCTAVO_INLINE F32 hadamard_lanes(F32 v) {
  if constexpr (Distance == kLanes) {
    return v;
  } else {
    const F32 signs = (lane_numbers() & Distance) ? splat(-1.f) : splat(1.f);
    return hadamard_lanes<2 * Distance>(mul_add(v, signs, swap_lanes<Distance>(v)));
  }
}

// The run of values that one Hadamard transform mixes: the longer, the flatter an outlier becomes.
constexpr int rotation_block(int count) { return std::min(count & -count, 512); }

// The Hadamard transform across `Count` vectors that lie `distance` apart, in registers.
template <int Count, bool WithinLanes>
OCTAVO_INLINE void hadamard_vectors(float* x, int distance) {
  F32 v[Count];
  OCTAVO_UNROLL
  for (int i = 0; i < Count; ++i) v[i] = WithinLanes ? hadamard_lanes(load(x + i * distance)) : load(x + i * distance);
  OCTAVO_UNROLL
  for (int apart = 1; apart < Count; apart *= 2) {
    OCTAVO_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (i & apart) continue;
      const F32 a = v[i], b = v[i + apart];
      v[i] = a + b, v[i + apart] = a - b;
    }
  }
  OCTAVO_UNROLL
  for (int i = 0; i < Count; ++i) store(x + i * distance, v[i]);
}

// The transform of as much of each block as eight vectors hold. Returns that length.
template <int Length = 8 * kLanes>
OCTAVO_INLINE int rotate_in_registers(float* x, int count, int block) {
  if constexpr (Length > kChunk) {
    if (block < Length) return rotate_in_registers<Length / 2>(x, count, block);
  }
  for (int i = 0; i < count; i += Length) hadamard_vectors<Length / kLanes, true>(x + i, kLanes);
  return Length;
}

// An unnormalized Hadamard transform of each block, in place: it multiplies dot products by the block's length.
inline void rotate(float* x, int count) {
  const int block = rotation_block(count);
  int distance = rotate_in_registers(x, count, block);
  for (; 4 * distance <= block; distance *= 4) {
    for (int i = 0; i < count / 4; i += kLanes) hadamard_vectors<4, false>(x + i + 3 * (i & -distance), distance);
  }
  for (int i = 0; distance < block && i < count / 2; i += kLanes)
    hadamard_vectors<2, false>(x + i + (i & -distance), distance);
}

// Stores x * factor as one row of a tile's inputs. `count` is a multiple of kChunk.
template <class T>
void store_chunks(T* to, size_t chunk_stride, const float* x, int count, float factor) {
  for (int chunk = 0; chunk < count; chunk += kChunk, to += chunk_stride) {
    OCTAVO_UNROLL
    for (int i = 0; i < kChunk; i += kLanes) store_as(to + i, load(x + chunk + i) * factor);
  }
}

}  // namespace octavo::OCTAVO_ISA
