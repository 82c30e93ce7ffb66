// A matmul's epilogue: from the sums of a few tiles to their outputs.
#pragma once

#include "kernels/activation.h"
#include "kernels/lora.h"
#include "kernels/panels.h"

namespace octavo::OCTAVO_ISA {

constexpr int kEpilogueTiles = 4;
constexpr int kEpilogueRows = std::max(kEpilogueTiles * kTileRows, kHasAmx ? 2 * kAmxRows : 0);  // the most in a call

// Scales the sums and writes them out, with the bias, and then the gate, or the activation, cap and residual.
template <class Sum>
void epilogue(const Matrix& matrix, const Inputs& inputs, int panel, int first_row, int rows, const Sum* sums,
              const Results& results) {
  // In passes over local copies: as far as the compiler knows, any store to `out` could change the arguments.
  const Rows out = results.out, residual = results.residual;
  const std::byte* scales = matrix.panels + panel * panel_bytes(matrix);
  const F32 left_scales = load(scales), right_scales = load(scales + sizeof(F32));
  const int column = panel * panel_outputs(matrix), count = matrix.outputs - column;
  const Activation activation = matrix.activation;
  F32 y[kEpilogueRows][2];
  for (int i = 0; i < rows; ++i, sums += 2) {
    Sum left = sums[0], right = sums[1];
    if constexpr (std::is_same_v<Sum, I32> && Int8Dot::bias != 0) {
      const uint32_t offset = inputs.offsets[first_row + i];
      left = I32(U32(left) - offset), right = I32(U32(right) - offset);
    }
    const float scale = inputs.scales[first_row + i];
    y[i][0] = to_float(left) * (left_scales * scale), y[i][1] = to_float(right) * (right_scales * scale);
  }
  for (int i = 0; results.lora_row && i < rows; ++i) {
    if (const LoraRow& lora_row = results.lora_row[first_row + i]; lora_row.adapter) {
      y[i][0] += lora_expand(lora_row, results.first_slice, column);
      y[i][1] += lora_expand(lora_row, results.first_slice + matrix.gated, matrix.gated ? column : column + kLanes);
    }
  }
  if (matrix.gated) {
    if (const float* bias = matrix.bias) {
      const F32 gate_bias = load(bias + column), up_bias = load(bias + round_up(matrix.outputs, kChunk) + column);
      for (int i = 0; i < rows; ++i) y[i][0] += gate_bias, y[i][1] += up_bias;
    }
    // A gated matrix stands alone in its padded rows, so whole vectors may be written.
    const auto gate_each = [&](Activation with) __attribute__((always_inline)) {
      for (int i = 0; i < rows; ++i) store(out[first_row + i] + column, activate_gated(with, y[i][0], y[i][1]));
    };
    // The usual one gets a loop without branches.
    return activation == Activation::silu ? gate_each(Activation::silu) : gate_each(activation);
  }

  const auto change_each = [&](auto change) {
    for (int i = 0; i < rows; ++i) y[i][0] = change(y[i][0], i, column), y[i][1] = change(y[i][1], i, column + kLanes);
  };
  if (const float* bias = matrix.bias) change_each([&](F32 x, int, int at) { return x + load(bias + at); });
  if (activation != Activation::none) change_each([&](F32 x, int, int) { return activate(activation, x); });
  if (const float cap = matrix.cap) change_each([&](F32 x, int, int) { return soft_cap(x, cap); });
  if (count >= kTileWidth) {
    if (residual.data) change_each([&](F32 x, int i, int at) { return x + load(residual[first_row + i] + at); });
    for (int i = 0; i < rows; ++i) {
      store(out[first_row + i] + column, y[i][0]);
      store(out[first_row + i] + column + kLanes, y[i][1]);
    }
    return;
  }
  // Another matrix's outputs may follow, which another thread is writing.
  for (int i = 0; i < rows; ++i) {
    for (int j = 0; j < count; ++j) {
      const float x = y[i][j / kLanes][j % kLanes];
      out[first_row + i][column + j] = residual.data ? x + residual[first_row + i][column + j] : x;
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
