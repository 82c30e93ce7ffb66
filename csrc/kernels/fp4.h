// Rows of inputs times a panel of MXFP4 or NVFP4 weights, on the checkpoint's own codes.
//
// Twice an e2m1 number is a whole number up to 12, so a table turns codes into bytes for the 8-bit dot. The weights
// cannot be rotated, so the inputs get a scale for each group, as the weights have. A group's products are summed
// exactly, and then scaled.
#pragma once

#include "kernels/epilogue.h"

namespace octavo::OCTAVO_ISA {

// What is added to make a weight unsigned. A narrow dot would saturate with more; see kernels/quantize.h.
constexpr int kFp4Bias = Int8Dot::narrow ? 12 : 128;
constexpr uint8_t kFp4Bytes[16] = {kFp4Bias,     kFp4Bias + 1,  kFp4Bias + 2, kFp4Bias + 3, kFp4Bias + 4, kFp4Bias + 6,
                                   kFp4Bias + 8, kFp4Bias + 12, kFp4Bias,     kFp4Bias - 1, kFp4Bias - 2, kFp4Bias - 3,
                                   kFp4Bias - 4, kFp4Bias - 6,  kFp4Bias - 8, kFp4Bias - 12};
constexpr int kFp4BlockGroups = 48;  // decoded at a time for several tiles of rows; a multiple of kGridChunks

// Inputs lie as [tile][group][row of the tile].
template <int Group>
struct Fp4Inputs {
  Int8Dot::Input values[Group];
  int32_t start;  // of the sums: it takes away what the bias adds
  float scale;

  static Fp4Inputs* at(const Inputs& inputs, int first_row, int height, int group) {
    return reinterpret_cast<Fp4Inputs*>(inputs.values) + size_t(first_row) * (inputs.width / Group) + group * height;
  }
};

template <int Group>
void store_fp4_inputs(const Inputs& inputs, int row, const float* x) {
  const int tile_rows = tile_height(inputs), first_row = row - row % tile_rows;
  const int height = std::min(tile_rows, inputs.rows - first_row);
  auto* to = Fp4Inputs<Group>::at(inputs, first_row, height, 0) + row - first_row;
  for (const float* end = x + inputs.width; x < end; x += Group, to += height) {
    to->scale = scale_for(largest_magnitude(x, Group), 127);
    const float inverse = 1 / to->scale;
    U32 total{};  // which may wrap, for a row that is not finite
    OCTAVO_UNROLL
    for (int i = 0; i < Group; i += kLanes) {
      store_as(to->values + i, load(x + i) * inverse);
      total += U32(round_to_int(load(x + i) * inverse));
    }
    if constexpr (Int8Dot::narrow) {  // each 16-bit half of a sum takes every other pair of inputs
      total += swap_lanes<1>(total);
      total = (total + swap_lanes<kLanes / 2>(total)) * -kFp4Bias;
      to->start = (total[0] & 0xffff) | total[2] << 16;
    } else {
      to->start = sum_lanes(total)[0] * -Int8Dot::bias;
    }
  }
}

// Decodes the groups in registers.
template <int Group>
struct Fp4Codes {
  const std::byte* first;  // of a set of groups
  int ahead;               // bytes to prefetch
  const std::byte *set = nullptr, *codes = nullptr;
  unsigned place = 0;

  OCTAVO_INLINE void open(unsigned group) {
    place = group % kGridChunks;
    set = first + group / kGridChunks * (1 + kGridChunks * Group / 8) * kPairBytes;
    codes = set + (1 + place * Group / 8) * kPairBytes;
    OCTAVO_UNROLL
    for (size_t line = 0; line < (1 + Group / 8) * kPairBytes; line += 64) prefetch(codes + ahead + line);
  }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    const U16 both = load<U16>(codes + step / 2 * kPairBytes + vector * sizeof(U16));
    return look_up(kFp4Bytes, I32((step % 2 ? both >> 4 : both) & 0x0f0f));
  }
  OCTAVO_INLINE F32 scale(int vector) const {
    const U32 top = load<U32>(set + vector * sizeof(U32)) >> 8 * place << 24;
    return Group == kMxfp4Group ? F32(top >> 1) : widen_e4m3(top);
  }
};

// Reads groups that are decoded already: for each, its steps and then its scales.
template <int Group>
struct Fp4Bytes {
  static constexpr int kVectors = Group / 2 + 2;
  const I32 *first, *from = nullptr;

  OCTAVO_INLINE void open(unsigned group) { from = first + group * kVectors; }
  OCTAVO_INLINE I32 lanes(int step, int vector) const { return from[2 * step + vector]; }
  OCTAVO_INLINE F32 scale(int vector) const { return F32(from[Group / 2 + vector]); }
};

// Adds to `out`.
template <int Group, int Height, class Weights>
__attribute__((noinline)) void multiply_fp4_tile_of(Weights weights, const Fp4Inputs<Group>* x, int groups, F32* out) {
  F32 totals[2 * Height];  // or the compiler stores each to `out` and to the stack
  std::memcpy(totals, out, sizeof totals);
  for (int group = 0; group < groups; ++group, x += Height) {
    weights.open(group);
    I32 sums[2 * Height];
    OCTAVO_UNROLL
    for (int i = 0; i < 2 * Height; ++i) sums[i] = splat(x[i / 2].start);
    OCTAVO_UNROLL
    for (int step = 0; step < Group / 4; ++step) {
      add_step<Int8Dot, Height, sizeof *x / sizeof *x->values>(sums, weights.lanes(step, 0), weights.lanes(step, 1),
                                                               x->values + 4 * step);
    }
    const F32 scales[2] = {weights.scale(0), weights.scale(1)};
    OCTAVO_UNROLL
    for (int i = 0; i < 2 * Height; ++i)
      totals[i] = mul_add(to_float(whole_sums<Int8Dot>(sums[i])), scales[i % 2] * x[i / 2].scale, totals[i]);
  }
  std::memcpy(out, totals, sizeof totals);
}

template <int Group, int MaxHeight, class... Arguments>
OCTAVO_INLINE void multiply_fp4_tile(int height, Arguments... arguments) {
  if (height == MaxHeight) return multiply_fp4_tile_of<Group, MaxHeight>(arguments...);
  if constexpr (MaxHeight > 1) multiply_fp4_tile<Group, MaxHeight - 1>(height, arguments...);
}

// As in kernels/matmul.h: one tile of rows reads its panels in interleaved slices, and several decode a block once.
template <int Group>
void multiply_fp4(const Matrix& matrix, const Inputs& inputs, const MatmulTask& task, const Results& results,
                  float* scratch) {
  const int groups = matrix.inputs / Group, rows = task.end_row - task.first_row, tile_rows = tile_height(inputs);
  const bool decoded = rows > tile_rows;
  const int slice = task.panels > 1 ? 128 / Group : decoded ? kFp4BlockGroups : groups;
  F32* sums = reinterpret_cast<F32*>(scratch);  // [panel][row][2]
  I32* bytes = reinterpret_cast<I32*>(scratch + kScratchSums);
  std::memset(sums, 0, task.panels * rows * 2 * sizeof(F32));
  const size_t panel_size = panel_bytes(matrix);
  for (int first = 0; first < groups; first += slice) {
    const int count = std::min(slice, groups - first);
    const std::byte* begin = matrix.panels + task.panel * panel_size + fp4_offset(Group, first);
    for (int stream = 0; stream < task.panels; ++stream, begin += task.stride * panel_size) {
      Fp4Codes<Group> codes{begin, inputs.tuning.ahead / task.panels};
      if (!decoded) {
        const auto* x = Fp4Inputs<Group>::at(inputs, task.first_row, rows, first);
        multiply_fp4_tile<Group, kTileRows>(rows, codes, x, count, sums + 2 * rows * stream);
        continue;
      }
      for (int group = 0; group < count; ++group) {
        I32* to = bytes + group * Fp4Bytes<Group>::kVectors;
        codes.open(group);
        OCTAVO_UNROLL
        for (int i = 0; i < Group / 2; ++i) to[i] = codes.lanes(i / 2, i % 2);
        to[Group / 2] = I32(codes.scale(0)), to[Group / 2 + 1] = I32(codes.scale(1));
      }
      for (int row = 0; row < rows; row += tile_rows) {
        const int height = std::min(tile_rows, rows - row);
        const auto* x = Fp4Inputs<Group>::at(inputs, task.first_row + row, height, first);
        multiply_fp4_tile<Group, kTileRows>(height, Fp4Bytes<Group>{bytes}, x, count, sums + 2 * row);
      }
    }
  }
  for (int stream = 0; stream < task.panels; ++stream) {
    for (int row = 0; row < rows; row += kEpilogueRows) {
      epilogue(matrix, inputs, task.panel + stream * task.stride, task.first_row + row,
               std::min(kEpilogueRows, rows - row), sums + 2 * (rows * stream + row), results);
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
