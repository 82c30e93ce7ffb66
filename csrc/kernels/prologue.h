// A matmul's prologue: rows of floats become tiles in the form that the weights' format multiplies.
#pragma once

#include "kernels/fp4.h"
#include "kernels/quantize.h"

namespace octavo::OCTAVO_ISA {

// Integer sums are the same on AMX and in vectors, so each takes the shapes that suit it. bfloat16 sums are not, so
// they always use AMX.
inline bool uses_amx(const Inputs& inputs) {
  if (!kHasAmx) return false;
  if (is_rotated(inputs.format)) return inputs.rows > 6 && round_up(inputs.width, kChunk) % kAmxRowBytes == 0;
  if (is_grouped(inputs.format)) return inputs.rows > 4 && inputs.group % kAmxRowBytes == 0;
  return inputs.format == WeightFormat::bfloat16;
}

// For AMX, inputs lie as [32 rows][step][row][64 bytes of values].
template <class Input>
void store_for_amx(const Inputs& inputs, int row, const float* x, float factor) {
  constexpr int kStep = kAmxRowBytes / sizeof(Input);
  const int width = round_up(inputs.width, kChunk), first_row = row - row % (2 * kAmxRows);
  const int height = std::min(2 * kAmxRows, inputs.rows - first_row);
  Input* to = reinterpret_cast<Input*>(inputs.values) + size_t(first_row) * width + (row - first_row) * kStep;
  for (int i = 0; i < width; i += kStep) store_chunks(to + i * height, kChunk, x + i, kStep, factor);
}

// 16-bit inputs are split into bytes, as [16 rows][step][high or low][row][64 bytes]. Each four are in the order
// 0, 2, 1, 3, as the codes come out of their fields.
inline void split_for_amx(const Inputs& inputs, int row, const float* x) {
  const int first_row = row - row % kAmxRows, height = std::min(kAmxRows, inputs.rows - first_row);
  std::byte* to = inputs.values + size_t(first_row) * 2 * inputs.width + (row - first_row) * kAmxRowBytes;
  const I32 middle = (lane_numbers() ^ lane_numbers() >> 1) & 1;
  for (int i = 0; i < inputs.width; i += kLanes) {
    const I32 in_order = round_to_int(load(x + i)), values = middle ? swap_lanes<3>(in_order) : in_order;
    std::byte* high = to + i / kAmxRowBytes * 2 * height * kAmxRowBytes + i % kAmxRowBytes;
    store(high, __builtin_convertvector(values >> 8, Vector<uint8_t>));
    store(high + height * kAmxRowBytes, __builtin_convertvector(values, Vector<uint8_t>));
  }
}

// For the vector kernels, they lie as [tile][chunk][row of the tile][the chunk's values].
template <class Dot>
TileInputs<Dot> tile_inputs(const Inputs& inputs, int first_row, int height, int first_chunk, int chunks) {
  constexpr size_t kStride = row_stride<Dot>(kChunk);
  const auto* tile =
      reinterpret_cast<typename Dot::Input*>(inputs.values) + first_row * kStride * ceil_div(inputs.width, kChunk);
  return {tile + first_chunk * kStride * height, height * kStride, chunks};
}

inline void prepare_row(const Inputs& inputs, int row, const float* x, const Prologue& prologue, float* scratch) {
  const int width = round_up(inputs.width, kChunk), tile_rows = tile_height(inputs), first_row = row - row % tile_rows;
  if (is_rotated(inputs.format) && !uses_amx(inputs)) {  // other cores have read these lines, and must give them up
    const auto tile = tile_inputs<Int8Dot>(inputs, first_row, std::min(tile_rows, inputs.rows - first_row), 0, 0);
    const auto* own = tile.first + (row - first_row) * row_stride<Int8Dot>(kChunk);
    for (int chunk = 0; chunk < width / kChunk; ++chunk) prefetch_for_write(own + chunk * tile.chunk_stride);
  }
  if (width != inputs.width) {
    read_row({x, Type::float32, 1, inputs.width}, 0, scratch);
    x = scratch;
  }
  float scale = prologue.normalize ? 1 / sqrtf(sum_of_squares(x, width) / inputs.width + prologue.epsilon) : 1;
  for (int i = 0; i < width; i += kLanes) store(scratch + i, load(x + i) * scale * load(prologue.multipliers + i));
  scale = 1;
  if (inputs.order) {
    for (int i = 0; i < inputs.width; ++i) scratch[width + i] = scratch[inputs.order[i]];
    scratch += width;
  }
  if (inputs.format == WeightFormat::e2m1) {
    inputs.scales[row] = 1;
    return (inputs.group == kMxfp4Group ? store_fp4_inputs<kMxfp4Group> : store_fp4_inputs<kNvfp4Group>)(inputs, row,
                                                                                                         scratch);
  }
  if (is_grouped(inputs.format)) {
    scale = scale_for(largest_magnitude(scratch, width), INT16_MAX);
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
    scale = int8_scale<true>(scratch, width);
    U32 total{};  // which may wrap, for a row that is not finite
    for (int i = 0; Int8Dot::bias && i < width; i += kLanes)
      total += U32(round_to_int(load(scratch + i) * (1 / scale)));
    inputs.offsets[row] = sum_lanes(total)[0] * Int8Dot::bias;
  }
  inputs.scales[row] = scale;
  if (uses_amx(inputs) && is_grouped(inputs.format)) return split_for_amx(inputs, row, scratch);
  with_dot(inputs.format, [&](auto dot) {
    using Dot = decltype(dot);
    if (uses_amx(inputs)) return store_for_amx<typename Dot::Input>(inputs, row, scratch, 1 / scale);
    const auto tile = tile_inputs<Dot>(inputs, first_row, std::min(tile_rows, inputs.rows - first_row), 0, 0);
    auto* to = const_cast<typename Dot::Input*>(tile.first) + (row - first_row) * row_stride<Dot>(kChunk);
    store_chunks(to, tile.chunk_stride, scratch, width, is_grouped(inputs.format) ? 1 : 1 / scale);
    if constexpr (Dot::narrow) store_words(to, tile.chunk_stride, width / kChunk);
  });
}

}  // namespace octavo::OCTAVO_ISA
