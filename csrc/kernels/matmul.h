// Rows of inputs times one panel of weights.
//
// Each block of the panel is multiplied by every tile of rows while the weights that follow it are prefetched, an equal
// share in each tile. Memory and multipliers thus work at once, whichever of them limits the step.
#pragma once

#include "kernels/grouped.h"

namespace octavo::OCTAVO_ISA {

constexpr int kBlockBytes = 2048 * kTileWidth;              // of weights: this block and the next stay in the L2 cache
constexpr int kBlockParts = Int8Dot::narrow ? 1 : 4;        // a narrow dot has no time to spare for their addresses
constexpr int kStreamedRows = kLanes < 16 ? 4 : kTileRows;  // up to which memory is the limit
constexpr int kSliceBytes = 512, kSliceAhead = 1024;        // longer slices or a longer lead get less from memory

// Asks for memory a line at a time, at a set pace.
struct Prefetcher {
  const std::byte* next;
  int lines_per_chunk;

  OCTAVO_INLINE void advance() {
    for (int line = 0; line < lines_per_chunk; ++line, next += 64) prefetch(next);
  }
};

// The same for a whole block, whose parts take turns: memory gives more to a core that reads in several places at once.
struct BlockPrefetcher {
  const std::byte* first;
  size_t part_bytes;
  unsigned line;
  int lines_per_chunk;
  Rows out{};  // the tile's results: asked for all at once, they would stall the multipliers
  int out_rows = 0, out_width = 0;

  OCTAVO_INLINE void advance() {
    if (--out_rows >= 0) prefetch(out[out_rows]), prefetch(out[out_rows] + out_width - 1);
    for (const unsigned end = line + lines_per_chunk; line != end; ++line)
      prefetch_to_l2(first + line % kBlockParts * part_bytes + line / kBlockParts * 64);
  }
};

// Where a reader of chunks begins.
template <class Ahead = Prefetcher>
struct Run {
  const std::byte* first;
  Ahead prefetcher;
};

template <class Dot, class Ahead = Prefetcher>
struct PlainChunks : Run<Ahead> {
  static constexpr int length = kChunk, unrolled = 4;
  const typename Dot::Stored* from = nullptr;

  OCTAVO_INLINE void open(int chunk) {
    from = reinterpret_cast<const typename Dot::Stored*>(this->first) + size_t(chunk) * kChunk * kTileWidth;
    this->prefetcher.advance();
  }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    return Dot::load_lanes(from + (2 * step + vector) * kLanes * Dot::depth);
  }
  static OCTAVO_INLINE I32 start(const void* words) { return splat(load<int32_t>(words)); }
  template <class Narrow>
  static OCTAVO_INLINE I32 widen(I32 halves, int /*vector*/, const void* /*words*/) {
    return Narrow::widen(halves, splat(0x00010001));
  }
};

// Gives 4-bit weights as the 8-bit ones they stand for. The sums run on two bytes at a time: whatever a negative base
// borrows from the next byte is paid back, because every result fits.
struct CodedChunks : Run<> {
  static constexpr int length = kChunk, unrolled = 8;
  const std::byte* codes = nullptr;
  U16 steps[2] = {}, bases[2] = {};

  OCTAVO_INLINE void open(int chunk) {
    const unsigned place = unsigned(chunk) % kGridChunks;
    const std::byte* set = first + unsigned(chunk) / kGridChunks * (1 + kGridChunks * kCodePairs) * kPairBytes;
    codes = set + (1 + place * kCodePairs) * kPairBytes;
    OCTAVO_UNROLL
    for (int vector = 0; vector < 2; ++vector) {
      const U32 byte = load<U32>(set + vector * sizeof(U32)) >> 8 * place & 0xff;
      const U16 twice = U16(byte | byte << 16);
      steps[vector] = grid_step(twice);
      bases[vector] = grid_base(twice);
    }
    prefetcher.advance();
  }
  OCTAVO_INLINE U16 code(int step, int vector) const {
    const U16 both = load<U16>(codes + step / 2 * kPairBytes + vector * sizeof(U16));
    return (step % 2 ? both >> 4 : both) & 0x0f0f;
  }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    return I32(code(step, vector) * steps[vector] + bases[vector] * 0x0101);
  }
};

// A narrow dot multiplies the codes themselves, and applies their step and base as it widens. The sums are the same.
struct BareCodeChunks : CodedChunks {
  OCTAVO_INLINE I32 lanes(int step, int vector) const { return I32(code(step, vector)); }
  static OCTAVO_INLINE I32 start(const void* /*words*/) { return I32{}; }
  template <class Narrow>
  OCTAVO_INLINE I32 widen(I32 halves, int vector, const int8_t* words) const {
    return Narrow::widen(halves, I32(steps[vector])) +
           Narrow::widen(splat(load<int32_t>(words + 4)), I32(bases[vector] - 128));
  }
};

// Gives e4m3 weights as floats, scaled.
struct FloatCodeChunks : Run<> {
  static constexpr int length = kChunk, unrolled = 4;
  const std::byte *words = nullptr, *codes = nullptr;

  OCTAVO_INLINE void open(int chunk) {
    words = first + unsigned(chunk) / kGridChunks * (1 + kGridChunks * kChunk / 4) * kPairBytes;
    codes = words + (1 + unsigned(chunk) % kGridChunks * kChunk / 4) * kPairBytes;
    prefetcher.advance();
  }
  OCTAVO_INLINE I32 lanes(unsigned step, int vector) const {
    const U32 four = load<U32>(codes + step / 4 * kPairBytes + vector * sizeof(U32));
    return I32(widen_e4m3(four << (24 - step % 4 * 8)) * load(words + vector * sizeof(F32)));
  }
};

template <class Dot, class Coded>
void expand(Coded coded, int chunks, I32* out) {
  for (int chunk = 0; chunk < chunks; ++chunk) {
    coded.open(chunk);
    _Pragma("GCC unroll 16") for (int i = 0; i < 2 * kChunk / Dot::depth; ++i)* out++ = coded.lanes(i / 2, i % 2);
  }
}

constexpr size_t kMultiplyScratch = kMostRows * kTileWidth + kBlockBytes / sizeof(float);

// One tile of rows, which decodes a `Coded` format in registers. Memory is the limit, and gives more to a core that
// reads in several places at once, so the task's panels take turns with a slice each.
template <class Dot, class Coded>
void multiply_streams(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results) {
  constexpr bool coded = !std::is_void_v<Coded>;
  using Reader = std::conditional_t<!coded, PlainChunks<Dot>, std::conditional_t<Dot::narrow, BareCodeChunks, Coded>>;
  constexpr int kChunkBytes = kChunk * kTileWidth * sizeof(typename Dot::Stored);
  const int chunks = ceil_div(matrix.inputs, kChunk), height = task.end_row - task.first_row;
  const int slice = task.panels == 1 ? chunks : coded ? kGridChunks : std::max(kSliceBytes / kChunkBytes, 1);
  const size_t bytes = panel_bytes(matrix);
  const int pace = coded ? ceil_div(bytes / 64, chunks) : kChunkBytes / 64;
  typename Dot::Sum sums[kMostStreams][2 * kTileRows];
  for (int first = 0; first < chunks; first += slice) {
    const auto x = tile_inputs<Dot>(inputs, task.first_row, height, first, std::min(slice, chunks - first));
    const std::byte* begin = matrix.panels + task.panel * bytes + chunk_offset(matrix.format, first);
    for (int stream = 0; stream < task.panels; ++stream, begin += task.stride * bytes) {
      const Run<> run{begin, {begin + (task.panels == 1 ? kStreamAhead : kSliceAhead), pace}};
      multiply_tile<Dot, Reader>(height, run, x, {sums[stream], first > 0});
    }
  }
  for (int stream = 0; stream < task.panels; ++stream) {
    finish_tile(matrix, inputs, task.panel + stream * task.stride, task.first_row, height, sums[stream], results);
  }
}

// Several tiles of rows, for which a `Coded` format is decoded once, a block at a time.
template <class Dot, class Coded = void>
void multiply_with(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                   float* scratch) {
  using Stored = typename Dot::Stored;
  const int tallest = tile_height(inputs.rows), tiles = ceil_div(task.end_row - task.first_row, tallest);
  if (tiles == 1) return multiply_streams<Dot, Coded>(matrix, inputs, task, results);
  const std::byte* panel = matrix.panels + task.panel * panel_bytes(matrix);
  const int chunks = ceil_div(matrix.inputs, kChunk), most = kBlockBytes / (kChunk * kTileWidth * sizeof(Stored));
  const int block = round_up(ceil_div(chunks, ceil_div(chunks, most)), kGridChunks);
  auto* all_sums = reinterpret_cast<typename Dot::Sum*>(scratch);

  for (int first = 0; first < chunks; first += block) {
    const int count = std::min(block, chunks - first);
    const std::byte* begin = panel + chunk_offset(matrix.format, first);
    const std::byte* end = panel + chunk_offset(matrix.format, first + count);
    const bool last = first + count == chunks;
    const std::byte* weights = begin;
    if constexpr (!std::is_void_v<Coded>) {
      float* expanded = scratch + kMostRows * kTileWidth;
      expand<Dot>(Coded{{begin, {}}}, count, reinterpret_cast<I32*>(expanded));
      weights = reinterpret_cast<const std::byte*>(expanded);
    }
    const int part_lines = ceil_div((end - begin) / 64, kBlockParts), lines = part_lines * kBlockParts;
    const int pace = ceil_div(lines, tiles * count);
    Run<BlockPrefetcher> run{weights, {end, size_t(part_lines) * 64, 0, pace}};

    for (int row = task.first_row; row < task.end_row; row += tallest, run.prefetcher.line += pace * count) {
      const int height = std::min(tallest, task.end_row - row);
      const TileSums<Dot> sums{all_sums + 2 * (row - task.first_row), first > 0};
      run.prefetcher.out = {results.out[row] + task.panel * panel_outputs(matrix), results.out.stride};
      run.prefetcher.out_rows = last ? height : 0, run.prefetcher.out_width = panel_outputs(matrix);
      if (int(run.prefetcher.line) >= lines) run.prefetcher.lines_per_chunk = 0;
      multiply_tile<Dot, PlainChunks<Dot, BlockPrefetcher>>(height, run,
                                                            tile_inputs<Dot>(inputs, row, height, first, count), sums);
      if (last) finish_tile(matrix, inputs, task.panel, row, height, sums.first, results);
    }
  }
}

inline void multiply(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                     float* scratch) {
  switch (matrix.format) {
    case WeightFormat::float32:
      return multiply_with<FloatDot<float>>(matrix, inputs, task, results, scratch);
    case WeightFormat::bfloat16:
      return multiply_with<Bf16Dot>(matrix, inputs, task, results, scratch);
    case WeightFormat::int8:
      return multiply_with<Int8Dot>(matrix, inputs, task, results, scratch);
    case WeightFormat::int4:
      return multiply_with<Int8Dot, CodedChunks>(matrix, inputs, task, results, scratch);
    case WeightFormat::grouped4:
      return multiply_grouped<4>(matrix, inputs, task, results);
    case WeightFormat::grouped6:
      return multiply_grouped<6>(matrix, inputs, task, results);
    case WeightFormat::grouped8:
      return multiply_grouped<8>(matrix, inputs, task, results);
    case WeightFormat::e4m3:
      return multiply_with<FloatDot<float>, FloatCodeChunks>(matrix, inputs, task, results, scratch);
  }
}

}  // namespace octavo::OCTAVO_ISA
