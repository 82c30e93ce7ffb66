#include "matmul_batch.h"

#include <algorithm>

namespace octavo {
namespace {

constexpr int kTasksPerThread = 4;

size_t row_bytes(int width) { return round_up(width, kChunk) * sizeof(float); }  // enough in any format

}  // namespace

void MatmulBatch::reserve(int width, int rows) {
  storage_.values = values_.reserve<std::byte>(rows * row_bytes(width) + kOverread);
  storage_.scales = scales_.reserve<float>(rows);
  storage_.offsets = offsets_.reserve<int32_t>(rows);
  storage_.sums = sums_.reserve<float>(size_t(rows) * (width / kUnit));
}

Inputs MatmulBatch::inputs(const Matrix& matrix, int first_row, int rows) const {
  return {matrix.format,
          rows,
          matrix.inputs,
          matrix.group,
          matrix.order,
          storage_.values + first_row * row_bytes(matrix.inputs),
          storage_.scales + first_row,
          storage_.offsets + first_row,
          storage_.sums + size_t(first_row) * (matrix.inputs / kUnit),
          runtime_.tuning()};
}

void MatmulBatch::add(const Matrix& matrix, const Inputs& inputs, const Results& results) {
  matmuls_.push_back({matrix, inputs, results, runtime_.kernels.panel_count(matrix)});
}

void MatmulBatch::run() {
  const Kernels& kernels = runtime_.kernels;
  int panels = 0, tasks = 0;
  for (const Matmul& product : matmuls_) panels += product.panels;
  const int streams = std::clamp(panels / (kTasksPerThread * runtime_.threads()), 1, runtime_.tuning().streams);
  const int regions = runtime_.pinned() ? runtime_.threads() : 1;  // so that a thread's streams stay on its NUMA node
  for (Matmul& product : matmuls_) {
    // Rows are split only as far as the scratch or the threads demand, since each block reads the weights again.
    const auto [height, max_rows, streamed] = kernels.row_tiling(product.inputs);
    const int rows = product.inputs.rows, tiles = ceil_div(rows, height);
    const int wanted = std::max(ceil_div(tiles, max_rows / height), kTasksPerThread * runtime_.threads() / panels);
    product.block_rows = ceil_div(tiles, std::min(wanted, tiles)) * height;
    // A region is `streams` runs of `stride` panels, and a task takes the same place in each run.
    product.streams = streamed ? streams : 1;
    product.stride = ceil_div(product.panels, product.streams * regions);
    const int region = product.stride * product.streams;
    product.block_tasks = product.panels / region * product.stride + std::min(product.panels % region, product.stride);
    product.first_task = tasks;
    tasks += ceil_div(rows, product.block_rows) * product.block_tasks;
  }
  runtime_.for_each(tasks, kernels.multiply_scratch, [&](int task, float* scratch) {
    const Matmul& p = std::ranges::upper_bound(matmuls_, task, {}, &Matmul::first_task)[-1];
    const int own = (task - p.first_task) % p.block_tasks, row = (task - p.first_task) / p.block_tasks * p.block_rows;
    const int panel = own / p.stride * p.stride * p.streams + own % p.stride;
    const MatmulTask work{panel, row, std::min(row + p.block_rows, p.inputs.rows),
                          std::min(ceil_div(p.panels - panel, p.stride), p.streams), p.stride};
    kernels.multiply(p.matrix, p.inputs, work, p.results, scratch);
  });
  matmuls_.clear();
}

}  // namespace octavo
