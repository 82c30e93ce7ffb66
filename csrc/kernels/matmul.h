// Rows of inputs times one panel of weights.
//
// Each block of the panel is multiplied by every tile of rows while the weights that follow it are prefetched, an equal
// share in each tile. Memory and multipliers thus work at once, whichever of them limits the step.
#pragma once

#include "kernels/grouped.h"
#include "kernels/weight_readers.h"
#ifdef OCTAVO_AMX
#include "kernels/amx_matmul.h"
#endif

namespace octavo::OCTAVO_ISA {

constexpr int kBlockBytes = 2048 * kTileWidth;  // of weights: this block and the next stay in the L2 cache
constexpr int kVectorTaskRows = 256;

constexpr size_t kMultiplyScratch = kScratchSums + kBlockBytes / sizeof(float);
static_assert(kFp4BlockGroups * Fp4Bytes<kMxfp4Group>::kVectors * sizeof(I32) <= kBlockBytes);

// Up to how many rows a task reads several panels in turn. More rows would spend too long on changing panels.
inline int max_streamed_rows(const Inputs& inputs) {
  return inputs.format == WeightFormat::int8 ? inputs.tuning.streamed_rows : kLanes == 16 ? kTileRows : 4;
}

// One tile of rows, which decodes a `Coded` format in registers. Memory is the limit, and some cores get more
// bandwidth from several streams than from one, so the task's panels are read in interleaved slices.
// A slice is too short to pay for a call, so the tile is inlined.
template <class Dot, class Coded, int Height>
__attribute__((noinline)) void multiply_streams(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task,
                                                const Results& results) {
  constexpr bool coded = !std::is_void_v<Coded>;
  using Reader = std::conditional_t<!coded, PlainChunks<Dot>, std::conditional_t<Dot::narrow, BareCodeChunks, Coded>>;
  constexpr int kChunkBytes = kChunk * kTileWidth * sizeof(typename Dot::Stored);
  const int chunks = ceil_div(matrix.inputs, kChunk), streams = task.panels, ahead = inputs.tuning.ahead / streams;
  const int slice = streams == 1 ? chunks : coded ? kGridChunks : std::max(kSliceBytes / kChunkBytes, 1);
  const size_t bytes = panel_bytes(matrix), stride = task.stride * bytes;
  const int pace = coded ? ceil_div(bytes / 64, chunks) : kChunkBytes / 64;
  const size_t slice_bytes = chunk_offset(matrix.format, slice) - chunk_offset(matrix.format, 0);
  const std::byte* weights = matrix.panels + task.panel * bytes + chunk_offset(matrix.format, 0);
  auto x = tile_inputs<Dot>(inputs, task.first_row, Height, 0, 0);
  typename Dot::Sum sums[kMaxStreams][2 * Height];
  for (int stream = 0; stream < streams; ++stream) std::fill_n(sums[stream], 2 * Height, typename Dot::Sum{});
  for (int first = 0; first < chunks; first += slice, weights += slice_bytes, x.first += slice * x.chunk_stride) {
    x.chunks = std::min(slice, chunks - first);
    const std::byte* begin = weights;
    for (int stream = 0; stream < streams; ++stream, begin += stride)
      multiply_tile_inline<Dot, Height, Reader>(Run<>{begin, {begin + ahead, pace}}, x, {sums[stream], true});
  }
  for (int stream = 0; stream < streams; ++stream)
    epilogue(matrix, inputs, task.panel + stream * task.stride, task.first_row, Height, sums[stream], results);
}

// Any number of tiles, for which a `Coded` format is decoded once, a block at a time.
template <class Dot, class Coded, int MaxParts>
void multiply_blocks(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                     float* scratch) {
  using Stored = typename Dot::Stored;
  using Ahead = BlockPrefetcher<MaxParts>;
  const int tile_rows = tile_height(inputs), tiles = ceil_div(task.end_row - task.first_row, tile_rows);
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
      float* expanded = scratch + kScratchSums;
      expand<Dot>(Coded{{begin, {}}}, count, reinterpret_cast<I32*>(expanded));
      weights = reinterpret_cast<const std::byte*>(expanded);
    }
    const int parts = MaxParts <= 2 ? MaxParts : inputs.tuning.block_streams;
    const int part_lines = ceil_div((end - begin) / 64, parts), lines = part_lines * parts;
    const int pace = ceil_div(lines, tiles * count);
    Run<Ahead> run{weights, {end, size_t(part_lines) * 64, 0, pace, unsigned(__builtin_ctz(parts))}};

    int written = task.first_row;
    for (int row = task.first_row; row < task.end_row; row += tile_rows, run.prefetcher.line += pace * count) {
      const int height = std::min(tile_rows, task.end_row - row);
      const TileSums<Dot> sums{all_sums + 2 * (row - task.first_row), first > 0};
      run.prefetcher.out = {results.out[row] + task.panel * panel_outputs(matrix), results.out.stride};
      run.prefetcher.out_rows = last ? height : 0, run.prefetcher.out_width = panel_outputs(matrix);
      if (int(run.prefetcher.line) >= lines) run.prefetcher.lines_per_chunk = 0;
      multiply_tile<Dot, PlainChunks<Dot, Ahead>>(height, run, tile_inputs<Dot>(inputs, row, height, first, count),
                                                  sums);
      // One tile has too few rows to hide the epilogue's latency.
      const int pending = row + height - written;
      if (last && (row + height == task.end_row || pending == kEpilogueTiles * tile_rows)) {
        epilogue(matrix, inputs, task.panel, written, pending, all_sums + 2 * (written - task.first_row), results);
        written += pending;
      }
    }
  }
}

inline RowTiling row_tiling(const Inputs& inputs) {
  if (!uses_amx(inputs)) {
    const int height = tile_height(inputs);
    const bool few = inputs.rows <= max_streamed_rows(inputs) && inputs.rows == height;
    return {height, kVectorTaskRows, few && !is_grouped(inputs.format)};
  }
  const int row_bytes = inputs.width * (is_rotated(inputs.format) ? 1 : 2);
  constexpr int kInputBytes = 1 << 20;  // half of the L2 cache
  return {2 * kAmxRows, std::clamp(kInputBytes / row_bytes, 4 * kAmxRows, kMaxTaskRows), false};
}

template <class Dot, class Coded = void>
void multiply_with(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                   float* scratch) {
  const int height = task.end_row - task.first_row;
  if (height > tile_height(inputs))
    return multiply_blocks<Dot, Coded, kBlockParts>(matrix, inputs, task, results, scratch);
  if constexpr (std::is_same_v<Dot, Int8Dot> && std::is_void_v<Coded>) {
    constexpr int kParts = std::max(kBlockParts, 2);  // with one tile, even a narrow dot has time for two
    if (!row_tiling(inputs).streamed)
      return multiply_blocks<Dot, Coded, kParts>(matrix, inputs, task, results, scratch);
  }
  with_height(height, [&](auto rows) { multiply_streams<Dot, Coded, rows>(matrix, inputs, task, results); });
}

inline void multiply(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                     float* scratch) {
#ifdef OCTAVO_AMX
  if (uses_amx(inputs)) return multiply_amx(matrix, inputs, task, results, scratch);
#endif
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
    case WeightFormat::e2m1:
      if (matrix.group == kMxfp4Group) return multiply_fp4<kMxfp4Group>(matrix, inputs, task, results, scratch);
      return multiply_fp4<kNvfp4Group>(matrix, inputs, task, results, scratch);
  }
}

}  // namespace octavo::OCTAVO_ISA
