// Rows of inputs times a panel of a checkpoint's own integers, whose groups each have a scale and a zero point.
//
// Such weights cannot be rotated, so the inputs keep their outliers and get 16 bits. A group's products are summed
// exactly, and then scaled.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/prologue.h"

namespace octavo::OCTAVO_ISA {

template <int Bits>
OCTAVO_INLINE I32 unit_lanes(const std::byte* side, int step) {
  if (Bits == 8) return I32(load<U16>(side + step / 2 * kPairBytes) >> step % 2 * 8 & 0xff);
  const U16 low = load<U16>(side + step / 4 * kPairBytes) >> step % 4 * 4 & 15;
  if (Bits == 4) return I32(low);
  const U16 high = load<U16>(side + 2 * kPairBytes);
  return I32(low | ((step < 2 ? high << (4 - 2 * step) : high >> (2 * step - 4)) & 0x30));
}

template <int Bits, int Height>
__attribute__((noinline)) void multiply_groups(const std::byte* at, int group, TileInputs<Int16Dot> inputs,
                                               const float* input_sums, F32* out) {
  const int groups = inputs.chunks * kChunk / group;
  for (int i = 0; i < 2 * Height; ++i) out[i] = F32{};
  for (int index = 0, first = 0; index < groups; ++index) {
    const std::byte* words = std::exchange(at, at + kPairBytes);
    prefetch(words + kStreamAhead);
    if (kPairBytes > 64) prefetch(words + kStreamAhead + 64);
    Int16Dot::Sum sums[2 * Height] = {};
    for (const int end = first + group; first < end; first += kUnit, at += Bits / 2 * kPairBytes) {
      const Int16Dot::Input* x =
          inputs.first + unsigned(first) / kChunk * inputs.chunk_stride + unsigned(first) % kChunk;
      OCTAVO_UNROLL
      for (size_t line = 0; line < Bits / 2 * kPairBytes; line += 64) prefetch(at + kStreamAhead + line);
      OCTAVO_UNROLL
      for (int step = 0; step < kUnit / 2; ++step) {
        add_step<Int16Dot, Height, kChunk>(sums, unit_lanes<Bits>(at, step), unit_lanes<Bits>(at + sizeof(I32), step),
                                           x + 2 * step);
      }
    }
    OCTAVO_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      const I32 word = load<I32>(words + vector * sizeof(I32));
      const F32 scale = word_scale(word), zero = word_zero(word);
      OCTAVO_UNROLL
      for (int row = 0; row < Height; ++row) {
        const F32 sum = mul_add(zero, splat(-input_sums[row * groups + index]), to_float(sums[2 * row + vector]));
        out[2 * row + vector] = mul_add(sum, scale, out[2 * row + vector]);
      }
    }
  }
}

template <int Bits, int MaxHeight = kTileRows, class... Arguments>
OCTAVO_INLINE void multiply_groups_of(int height, Arguments... arguments) {
  if (height == MaxHeight) return multiply_groups<Bits, MaxHeight>(arguments...);
  if constexpr (MaxHeight > 1) multiply_groups_of<Bits, MaxHeight - 1>(height, arguments...);
}

template <int Bits>
void multiply_grouped(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results) {
  const std::byte* groups = matrix.panels + task.panel * panel_bytes(matrix) + kPairBytes;
  const int tile_rows = tile_height(inputs);
  for (int row = task.first_row; row < task.end_row; row += tile_rows) {
    const int height = std::min(tile_rows, task.end_row - row);
    F32 sums[2 * kTileRows];
    multiply_groups_of<Bits>(height, groups, matrix.group,
                             tile_inputs<Int16Dot>(inputs, row, height, 0, matrix.inputs / kChunk),
                             inputs.sums + size_t(row) * (matrix.inputs / matrix.group), sums);
    epilogue(matrix, inputs, task.panel, row, height, sums, results);
  }
}

}  // namespace octavo::OCTAVO_ISA
