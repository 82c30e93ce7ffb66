#include "products.h"

#include <algorithm>

namespace octavo {
namespace {

constexpr int kTasksPerThread = 4;

size_t row_bytes(int width) { return round_up(width, kChunk) * sizeof(float); }  // enough in any format

}  // namespace

void Products::reserve(int width, int rows) {
  room_.values = values_.reserve<std::byte>(rows * row_bytes(width));
  room_.scales = scales_.reserve<float>(rows);
  room_.offsets = offsets_.reserve<int32_t>(rows);
  room_.sums = sums_.reserve<float>(size_t(rows) * (width / kUnit));
}

Inputs Products::inputs(const Matrix& matrix, int first_row, int rows) const {
  return {matrix.format,
          rows,
          matrix.inputs,
          matrix.group,
          matrix.order,
          room_.values + first_row * row_bytes(matrix.inputs),
          room_.scales + first_row,
          room_.offsets + first_row,
          room_.sums + size_t(first_row) * (matrix.inputs / kUnit)};
}

void Products::add(const Matrix& matrix, const Inputs& inputs, const Results& results) {
  products_.push_back({matrix, inputs, results, machine_.kernels.panel_count(matrix), 0, 0, 0});
}

void Products::run() {
  const Kernels& kernels = machine_.kernels;
  int panels = 0, tasks = 0;
  for (const Product& product : products_) panels += product.panels;
  const int streams = std::clamp(panels / (kTasksPerThread * machine_.threads()), 1, kMostStreams);
  for (Product& product : products_) {
    // Rows are split only as far as the scratch or the threads demand, since each block reads the weights again.
    const int rows = product.inputs.rows, height = kernels.tile_height(rows), tiles = ceil_div(rows, height);
    const int wanted = std::max(ceil_div(tiles, kMostRows / height), kTasksPerThread * machine_.threads() / panels);
    product.block_rows = ceil_div(tiles, std::min(wanted, tiles)) * height;
    const bool streamed = rows <= kernels.streamed_rows && !is_grouped(product.matrix.format);
    product.stride = ceil_div(product.panels, streamed ? streams : 1);
    product.first_task = tasks;
    tasks += ceil_div(rows, product.block_rows) * product.stride;
  }
  machine_.for_each(tasks, kernels.multiply_scratch, [&](int task, float* scratch) {
    const Product& p = std::ranges::upper_bound(products_, task, {}, &Product::first_task)[-1];
    const int own = task - p.first_task, panel = own % p.stride, row = own / p.stride * p.block_rows;
    const MatmulTask work{panel, row, std::min(row + p.block_rows, p.inputs.rows), ceil_div(p.panels - panel, p.stride),
                          p.stride};
    kernels.multiply(p.matrix, p.inputs, work, p.results, scratch);
  });
  products_.clear();
}

}  // namespace octavo
