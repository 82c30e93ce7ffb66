// The register tile behind matmuls and attention: up to kTileRows rows of inputs times two vectors of outputs.
// Every output adds its products in the same order whatever the tile's height, which makes results batch-invariant.
#pragma once

#include "kernels.h"

namespace octavo::OCTAVO_ISA {

constexpr int kTileWidth = 2 * kLanes;

#ifdef OCTAVO_AMX
constexpr bool kHasAmx = true;
#else
constexpr bool kHasAmx = false;
#endif
constexpr int kAmxRows = 16, kAmxRowBytes = 64;  // of a tile register

// Inputs lie as [chunk][row][the chunk's values], so that a tile's rows are a constant distance apart. For a narrow
// dot, two words follow the values; see kernels/quantize.h.
template <class Dot>
constexpr int row_stride(int chunk_length) {
  return chunk_length + (Dot::narrow ? 2 * Dot::depth : 0);
}

template <class Dot>
struct TileInputs {
  const typename Dot::Input* first;
  size_t chunk_stride;
  int chunks;
};

// Sums lie as [row][2].
template <class Dot>
struct TileSums {
  typename Dot::Sum* first;
  bool resume;  // add to what is there
};

// Vector `v` of a row whose outputs were made by several tiles, each with room for kTileRows rows.
template <class Sum>
struct TiledRow {
  const Sum* first;
  OCTAVO_INLINE Sum operator[](size_t v) const { return first[v / 2 * 2 * kTileRows + v % 2]; }
};

// One step of the dot: `depth` inputs of each row, which are `RowStride` apart.
template <class Dot, int Height, int RowStride>
OCTAVO_INLINE void add_step(typename Dot::Sum* sums, I32 left_lanes, I32 right_lanes, const typename Dot::Input* x) {
  OCTAVO_UNROLL
  for (int part = 0; part < Dot::parts; ++part) {
    const I32 left = Dot::weights(left_lanes, part), right = Dot::weights(right_lanes, part);
    OCTAVO_UNROLL
    for (int row = 0; row < Height; ++row) {
      const I32 word = splat(load<int32_t>(x + row * RowStride + part * Dot::depth / Dot::parts));
      if constexpr (requires { Dot::add_both(sums, left, right, word); }) {
        Dot::add_both(sums + 2 * row, left, right, word);
      } else {
        sums[2 * row] = Dot::add(sums[2 * row], left, word);
        sums[2 * row + 1] = Dot::add(sums[2 * row + 1], right, word);
      }
    }
  }
}

// `weights.open(chunk)` moves to a chunk of `Weights::length` inputs, and `weights.lanes(step, vector)` reads in it.
// With a narrow dot, `weights.start` and `weights.widen` also begin and end each chunk's sums, given a row's two words.
// The reader is made here from its `source`, since one that holds vectors is costly to pass.
template <class Dot, int Height, class Weights, class Source>
OCTAVO_INLINE void multiply_tile_inline(const Source& source, TileInputs<Dot> inputs, TileSums<Dot> out) {
  Weights weights{source};
  constexpr int kSteps = Weights::length / Dot::depth, kUnrolled = Dot::narrow ? kSteps : Weights::unrolled;
  constexpr int kRowStride = row_stride<Dot>(Weights::length);
  typename Dot::Sum sums[2 * Height];
  OCTAVO_UNROLL
  for (int i = 0; i < 2 * Height; ++i) {
    sums[i] = out.resume ? out.first[i] : typename Dot::Sum{};
    if (Dot::narrow) out.first[i] = sums[i];
  }
  const typename Dot::Input* x = inputs.first;
  for (int chunk = 0; chunk < inputs.chunks; ++chunk, x += inputs.chunk_stride) {
    weights.open(chunk);
    if constexpr (Dot::narrow) {
      OCTAVO_UNROLL
      for (int i = 0; i < 2 * Height; ++i) sums[i] = weights.start(x + i / 2 * kRowStride + Weights::length);
    }
    for (int first = 0; first < kSteps; first += kUnrolled) {
      OCTAVO_UNROLL
      for (int i = 0; i < kUnrolled; ++i) {
        const int step = first + i;
        add_step<Dot, Height, kRowStride>(sums, weights.lanes(step, 0), weights.lanes(step, 1), x + step * Dot::depth);
      }
    }
    if constexpr (Dot::narrow) {
      OCTAVO_UNROLL
      for (int i = 0; i < 2 * Height; ++i)
        out.first[i] += weights.template widen<Dot>(sums[i], i % 2, x + i / 2 * kRowStride + Weights::length);
    }
  }
  OCTAVO_UNROLL
  for (int i = 0; i < 2 * Height; ++i) {
    if (!Dot::narrow) out.first[i] = sums[i];
  }
}

// A function of its own has all the registers to itself.
template <class Dot, int Height, class Weights, class Source>
__attribute__((noinline)) void multiply_tile_of(const Source& source, TileInputs<Dot> inputs, TileSums<Dot> out) {
  multiply_tile_inline<Dot, Height, Weights>(source, inputs, out);
}

// Calls `work` with the height as a compile-time constant.
template <int MaxHeight = kTileRows, class Work>
OCTAVO_INLINE void with_height(int height, const Work& work) {
  if constexpr (MaxHeight > 1) {
    if (height < MaxHeight) return with_height<MaxHeight - 1>(height, work);
  }
  work(std::integral_constant<int, MaxHeight>{});
}

template <class Dot, class Weights, class Source>
OCTAVO_INLINE void multiply_tile(int height, const Source& source, TileInputs<Dot> inputs, TileSums<Dot> out) {
  with_height(height, [&](auto rows) __attribute__((always_inline)) {
    multiply_tile_of<Dot, rows, Weights>(source, inputs, out);
  });
}

// Cuts rows into tiles of nearly equal height: a short last tile would leave the multipliers idle.
inline int tile_height(int rows, int most = kTileRows) { return ceil_div(rows, ceil_div(rows, most)); }
inline int tile_height(const Inputs& inputs) {
  return tile_height(inputs.rows, inputs.tuning.tile_rows < kTileRows ? inputs.tuning.tile_rows : kTileRows);
}

}  // namespace octavo::OCTAVO_ISA
