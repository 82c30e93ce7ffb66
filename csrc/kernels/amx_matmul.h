// The matmul on AMX. It reads the same panels as the vector kernel, and its integer sums are the same bits.
//
// Four tile registers hold the sums of 32 rows by 32 outputs, two hold inputs and two weights. A block of the panel
// stays in the L1 cache while all rows stream past it from L2. The vector units would be idle meanwhile, so they run
// the epilogue of the previous 32 rows, and prefetch the next block.
#pragma once

#include "kernels/grouped.h"
#include "kernels/weight_readers.h"

namespace octavo::OCTAVO_ISA {

constexpr int kAmxStepBytes = 16 * kPairBytes;  // of weights
// A block of weights must leave room in the 48 KB L1 cache for the inputs and the sums.
constexpr int kAmxBlockSteps = 16, kAmxGroupedBlockSteps = 12;

// One or two tiles of inputs. The second lies `lower` bytes after the first, and the next step `stride` bytes after.
struct AmxInputs {
  const std::byte* first;
  size_t lower, stride;
};

// Adds `steps` steps to the sums. `Lower` is void if there is one tile of inputs. `between` is called in each step.
template <class Upper, class Lower, class Sum, class Between>
OCTAVO_INLINE void multiply_tiles(const std::byte* weights, AmxInputs x, int steps, Sum* upper, bool resume,
                                  Between between) {
  constexpr bool both = !std::is_void_v<Lower>;
  Sum* lower = upper + 2 * kAmxRows;
  if (resume) {
    tiles::stream<0>(upper, kPairBytes), tiles::stream<1>(upper + 1, kPairBytes);
    if (both) tiles::stream<2>(lower, kPairBytes), tiles::stream<3>(lower + 1, kPairBytes);
  } else {
    tiles::zero<0>(), tiles::zero<1>();
    if (both) tiles::zero<2>(), tiles::zero<3>();
  }
  for (int step = 0; step < steps; ++step, weights += kAmxStepBytes, x.first += x.stride) {
    tiles::stream<4>(x.first, kAmxRowBytes);
    tiles::load<6>(weights, kPairBytes);
    tiles::multiply<Upper, 0, 4, 6>();
    tiles::load<7>(weights + sizeof(I32), kPairBytes);
    tiles::multiply<Upper, 1, 4, 7>();
    if constexpr (both) {
      tiles::stream<5>(x.first + x.lower, kAmxRowBytes);
      tiles::multiply<Lower, 2, 5, 6>();
      tiles::multiply<Lower, 3, 5, 7>();
    }
    between();
  }
  tiles::store<0>(upper, kPairBytes), tiles::store<1>(upper + 1, kPairBytes);
  if (both) tiles::store<2>(lower, kPairBytes), tiles::store<3>(lower + 1, kPairBytes);
}

template <class Dot, class Coded = void>
void multiply_on_amx(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                     float* scratch) {
  using Sum = typename Dot::Sum;
  using Input = typename Dot::Input;
  constexpr int kStepChunks = kAmxRowBytes / (kChunk * sizeof(Input)), kHeight = 2 * kAmxRows;
  const tiles::Scope scope;
  const std::byte* panel = matrix.panels + task.panel * panel_bytes(matrix);
  const int steps = ceil_div(matrix.inputs, kChunk) / kStepChunks;
  const int block = round_up(ceil_div(steps, ceil_div(steps, kAmxBlockSteps)), kGridChunks / kStepChunks);
  const int row_tiles = ceil_div(task.end_row - task.first_row, kHeight);

  // The rows from `finished` to `summed` have their sums, and wait for the epilogue. It finishes one tile's rows
  // during the next tile, so with one block of inputs a ring of two tiles holds them.
  int finished = task.first_row, summed = task.first_row;
  const auto sums_of = [&](int row) {
    const int index = row - task.first_row;
    return reinterpret_cast<Sum*>(scratch) + 2 * (block < steps ? index : index % (2 * kHeight));
  };
  const auto finish = [&](int most) {
    const int count = std::min(most, summed - finished);
    if (count) epilogue(matrix, inputs, task.panel, finished, count, sums_of(finished), results);
    finished += count;
  };

  for (int first = 0; first < steps; first += block) {
    const int count = std::min(block, steps - first);
    const bool last = first + count == steps;
    const std::byte* begin = panel + chunk_offset(matrix.format, first * kStepChunks);
    const std::byte* end = panel + chunk_offset(matrix.format, (first + count) * kStepChunks);
    const std::byte* weights = begin;
    if constexpr (!std::is_void_v<Coded>) {
      float* expanded = scratch + kScratchSums;
      expand<Dot>(Coded{{begin, {}}}, count * kStepChunks, reinterpret_cast<I32*>(expanded));
      weights = reinterpret_cast<const std::byte*>(expanded);
    }
    const int part_lines = ceil_div((end - begin) / 64, kBlockParts), lines = part_lines * kBlockParts;
    BlockPrefetcher<> prefetcher{end, size_t(part_lines) * 64, 0, ceil_div(lines, row_tiles * count)};
    const int rows_a_step = ceil_div(kHeight, count), column = task.panel * panel_outputs(matrix);

    for (int row = task.first_row; row < task.end_row; row += kHeight) {
      const int height = std::min(kHeight, task.end_row - row);
      if (int(prefetcher.line) >= lines) prefetcher.lines_per_chunk = 0;
      int unfetched = last ? row : row + height;
      const auto between = [&] {
        prefetcher.advance();
        for (const int until = std::min(unfetched + rows_a_step, row + height); unfetched < until; ++unfetched) {
          prefetch_to_l2(results.out[unfetched] + column);
          if (!matrix.gated) prefetch_to_l2(results.out[unfetched] + column + kLanes);
        }
        finish(rows_a_step);
      };
      const size_t stride = height * kAmxRowBytes;
      const AmxInputs x{inputs.values + size_t(row) * steps * kAmxRowBytes + first * stride, kAmxRows * kAmxRowBytes,
                        stride};
      if (height > kAmxRows)
        multiply_tiles<Input, Input>(weights, x, count, sums_of(row), first > 0, between);
      else
        multiply_tiles<Input, void>(weights, x, count, sums_of(row), first > 0, between);
      if (last) summed = row + height;
    }
  }
  finish(kHeight);
}

// A checkpoint's own codes meet 16-bit inputs, which AMX takes as a tile of high bytes and a tile of low bytes.
// Each group's sums are scaled as in grouped.h, while the next group is multiplied.
template <int Bits>
void multiply_grouped_on_amx(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                             float* scratch) {
  const tiles::Scope scope;
  const int groups = matrix.inputs / matrix.group, steps = matrix.group / kAmxRowBytes, units = matrix.group / kUnit;
  const size_t group_bytes = (1 + units * Bits / 2) * kPairBytes;
  const int block = kAmxGroupedBlockSteps / steps, row_tiles = ceil_div(task.end_row - task.first_row, kAmxRows);
  F32* totals = reinterpret_cast<F32*>(scratch);
  I32 *codes = reinterpret_cast<I32*>(scratch + kScratchSums), sums[2][4 * kAmxRows];
  std::memset(totals, 0, (task.end_row - task.first_row) * kPairBytes);

  for (int first = 0; first < groups; first += block) {
    const int count = std::min(block, groups - first);
    const std::byte* begin = matrix.panels + task.panel * panel_bytes(matrix) + kPairBytes + first * group_bytes;
    for (int unit = 0; unit < count * units; ++unit) {
      const std::byte* from = begin + (unit / units + 1 + unit * Bits / 2) * kPairBytes;
      OCTAVO_UNROLL
      for (int i = 0; i < 8; ++i) {
        const std::byte* side = from + i % 2 * sizeof(I32);
        codes[8 * unit + i] = unit_lanes<Bits>(side, i / 2 * 2) | unit_lanes<Bits>(side, i / 2 * 2 + 1) << 8;
      }
    }
    const int part_lines = ceil_div(block * group_bytes / 64, kBlockParts), lines = part_lines * kBlockParts;
    BlockPrefetcher<> prefetcher{begin + count * group_bytes, size_t(part_lines) * 64, 0,
                                 ceil_div(lines, row_tiles * count * steps)};

    for (int row = task.first_row; row < task.end_row; row += kAmxRows) {
      const int height = std::min(kAmxRows, task.end_row - row);
      const size_t lower = height * kAmxRowBytes;
      F32* total = totals + 2 * (row - task.first_row);
      const auto scale_group = [&](int index) {
        const float* input_sums = inputs.sums + size_t(row) * groups + first + index;
        for (int vector = 0; vector < 2; ++vector) {
          const I32 word = load<I32>(begin + index * group_bytes + vector * sizeof(I32)),
                    *high = sums[index % 2] + vector;
          const F32 scale = word_scale(word), zero = word_zero(word);
          for (int i = 0; i < height; ++i) {
            const F32 sum = to_float(I32(U32(high[2 * i]) << 8) + high[2 * (kAmxRows + i)]);
            total[2 * i + vector] =
                mul_add(mul_add(zero, splat(-input_sums[i * groups]), sum), scale, total[2 * i + vector]);
          }
        }
      };
      if (int(prefetcher.line) >= lines) prefetcher.lines_per_chunk = 0;
      for (int index = 0; index < count; ++index) {
        const AmxInputs x{inputs.values + 2 * (size_t(row) * matrix.inputs + (first + index) * steps * lower), lower,
                          2 * lower};
        multiply_tiles<int8_t, uint8_t>(reinterpret_cast<const std::byte*>(codes + 8 * index * units), x, steps,
                                        sums[index % 2], false, [&] { prefetcher.advance(); });
        if (index) scale_group(index - 1);
      }
      scale_group(count - 1);
      if (first + count == groups) epilogue(matrix, inputs, task.panel, row, height, total, results);
    }
  }
}

inline void multiply_amx(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                         float* scratch) {
  switch (matrix.format) {
    case WeightFormat::int8:
      return multiply_on_amx<Int8Dot>(matrix, inputs, task, results, scratch);
    case WeightFormat::int4:
      return multiply_on_amx<Int8Dot, CodedChunks>(matrix, inputs, task, results, scratch);
    case WeightFormat::grouped4:
      return multiply_grouped_on_amx<4>(matrix, inputs, task, results, scratch);
    case WeightFormat::grouped6:
      return multiply_grouped_on_amx<6>(matrix, inputs, task, results, scratch);
    case WeightFormat::grouped8:
      return multiply_grouped_on_amx<8>(matrix, inputs, task, results, scratch);
    default:
      return multiply_on_amx<Bf16Dot>(matrix, inputs, task, results, scratch);
  }
}

}  // namespace octavo::OCTAVO_ISA
