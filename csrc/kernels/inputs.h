// A matmul's left side: rows of floats become tiles in the form that the weights' format multiplies.
#pragma once

#include "kernels/bytes.h"
#include "kernels/panels.h"

namespace octavo::OCTAVO_ISA {

// Inputs lie as [tile][chunk][row of the tile][the chunk's values].
template <class Dot>
TileInputs<Dot> tile_inputs(const Inputs& inputs, int first_row, int height, int first_chunk, int chunks) {
  constexpr size_t kStride = row_stride<Dot>(kChunk);
  const auto* tile =
      reinterpret_cast<typename Dot::Input*>(inputs.values) + first_row * kStride * ceil_div(inputs.width, kChunk);
  return {tile + first_chunk * kStride * height, height * kStride, chunks};
}

inline void prepare_row(const Inputs& inputs, int row, const float* x, const Preparation& how, float* scratch) {
  const int width = round_up(inputs.width, kChunk), tallest = tile_height(inputs.rows), first_row = row - row % tallest;
  if (width != inputs.width) {
    read_row({x, Type::float32, 1, inputs.width}, 0, scratch);
    x = scratch;
  }
  float scale = how.normalize ? 1 / sqrtf(sum_of_squares(x, width) / inputs.width + how.epsilon) : 1;
  for (int i = 0; i < width; i += kLanes) store(scratch + i, load(x + i) * scale * load(how.multipliers + i));
  scale = 1;
  if (inputs.order) {
    for (int i = 0; i < inputs.width; ++i) scratch[width + i] = scratch[inputs.order[i]];
    scratch += width;
  }
  if (is_grouped(inputs.format)) {
    scale = step_for(largest_magnitude(scratch, width), INT16_MAX);
    float* sums = inputs.sums + size_t(row) * (width / inputs.group);
    for (int first = 0; first < width; first += inputs.group) {
      F32 total{};
      for (int i = first; i < first + inputs.group; i += kLanes) {
        store(scratch + i, round(load(scratch + i) * (1 / scale)));
        total += load(scratch + i);
      }
      *sums++ = sum_lanes(total)[0];
    }
  } else if (is_rotated(inputs.format)) {
    rotate(scratch, width);
    scale = byte_step<true>(scratch, width);
    U32 total{};  // which may wrap, for a row that is not finite
    for (int i = 0; Int8Dot::bias && i < width; i += kLanes)
      total += U32(round_to_int(load(scratch + i) * (1 / scale)));
    inputs.offsets[row] = sum_lanes(total)[0] * Int8Dot::bias;
  }
  inputs.scales[row] = scale;
  with_dot(inputs.format, [&](auto dot) {
    using Dot = decltype(dot);
    const auto tile = tile_inputs<Dot>(inputs, first_row, std::min(tallest, inputs.rows - first_row), 0, 0);
    auto* to = const_cast<typename Dot::Input*>(tile.first) + (row - first_row) * row_stride<Dot>(kChunk);
    store_chunks(to, tile.chunk_stride, scratch, width, is_grouped(inputs.format) ? 1 : 1 / scale);
    if constexpr (Dot::narrow) store_words(to, tile.chunk_stride, width / kChunk);
  });
}

}  // namespace octavo::OCTAVO_ISA
