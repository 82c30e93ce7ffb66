// The layout of packed weights. One layout serves one row of inputs and a thousand.
//
// A panel holds kTileWidth outputs, one to a lane, as two vectors side by side: first a scale for each output, then
// the inputs in order, `depth` to a lane. A gated matrix has gate outputs in the left vector and up outputs in the
// right.
//
// 8-bit and 4-bit weights are rotated, as their inputs are, which leaves both without outliers. One scale for a whole
// output then suffices, and the inner loop is integer work alone.
//
// A 4-bit weight is a code for an 8-bit one: code * step + base, with a step and a base for each output and chunk,
// both given by one grid byte. Four chunks follow each pair of vectors of grid bytes. A byte of codes holds one weight
// of an even step of the dot in its low half, and one of the next step in its high half.
//
// A quantized checkpoint's codes are kept as they are. In the grouped formats each group is a pair of vectors of words,
// then its units of 16 inputs. A unit is a few pairs whose 16-bit halves hold fields of 4 or 8 bits, one for each step
// of the dot; 6-bit codes add a pair with their top two bits. In e4m3, four chunks follow each pair of words.
// In e2m1, four groups follow each pair of vectors of scale bytes, and codes lie as 4-bit ones do.
#pragma once

#include "kernels/tile.h"

namespace octavo::OCTAVO_ISA {

constexpr size_t kPairBytes = 2 * sizeof(I32);
constexpr int kCodePairs = kChunk / 8;  // in one chunk of 4-bit weights
constexpr int kGridChunks = 4;
constexpr int kStreamAhead = 3072;  // bytes to prefetch, when each weight is used once
constexpr int kSliceBytes = 512;    // read from each of several streams in turn; more gets less from memory

// A matmul's scratch holds a task's sums, and then a block of decoded weights.
constexpr size_t kScratchSums = kMaxTaskRows * kTileWidth;

constexpr int kMinStep = 2, kBaseUnit = 4, kMinMiddle = 102;
// In the low half of a grid byte: the step. In the high half: where the code 8 lies.
template <class V>
OCTAVO_INLINE V grid_step(V grid) {
  return (grid & 15) + kMinStep;
}
template <class V>
OCTAVO_INLINE V grid_base(V grid) {
  return (grid >> 4) * kBaseUnit + kMinMiddle - grid_step(grid) * 8;
}

// Where a chunk starts in its panel. One that begins a set of four starts at the set's grid bytes or words.
constexpr size_t chunk_offset(WeightFormat format, int chunk) {
  switch (format) {
    case WeightFormat::float32:
      return (1 + chunk * kChunk) * kPairBytes;
    case WeightFormat::bfloat16:
      return (1 + chunk * kChunk / 2) * kPairBytes;
    case WeightFormat::int8:
      return (1 + chunk * kChunk / 4) * kPairBytes;
    case WeightFormat::e4m3:
      return (1 + chunk * kChunk / 4 + ceil_div(chunk, kGridChunks)) * kPairBytes;
    default:
      return (1 + chunk * kCodePairs + ceil_div(chunk, kGridChunks)) * kPairBytes;
  }
}

// The same for a group of e2m1.
constexpr size_t fp4_offset(int group_size, int group) {
  return (1 + group * group_size / 8 + ceil_div(group, kGridChunks)) * kPairBytes;
}

constexpr int code_bits(WeightFormat format) {
  return format == WeightFormat::grouped4 ? 4 : format == WeightFormat::grouped6 ? 6 : 8;
}

inline size_t panel_bytes(const Matrix& matrix) {
  if (matrix.format == WeightFormat::e2m1) return fp4_offset(matrix.group, matrix.inputs / matrix.group);
  if (!is_grouped(matrix.format)) return chunk_offset(matrix.format, ceil_div(matrix.inputs, kChunk));
  return (1 + matrix.inputs / matrix.group + matrix.inputs / kUnit * code_bits(matrix.format) / 2) * kPairBytes;
}
inline int panel_outputs(const Matrix& matrix) { return matrix.gated ? kLanes : kTileWidth; }
inline int panel_count(const Matrix& matrix) { return ceil_div(matrix.outputs, panel_outputs(matrix)); }

template <class Work>
auto with_dot(WeightFormat format, Work work) {
  if (is_rotated(format)) return work(Int8Dot{});
  if (is_grouped(format)) return work(Int16Dot{});
  return format == WeightFormat::bfloat16 ? work(Bf16Dot{}) : work(FloatDot<float>{});
}

}  // namespace octavo::OCTAVO_ISA
