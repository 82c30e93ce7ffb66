// Several matmuls as one parallel loop: the parts of a linear op, or the experts that a step chose.
#pragma once

#include <vector>

#include "runtime.h"

namespace octavo {

class MatmulBatch {
 public:
  explicit MatmulBatch(Runtime& runtime) : runtime_(runtime) {}

  // Reserves space for inputs of this width with so many rows in all. They last until the next call.
  void reserve(int width, int rows);
  // Some of those rows, as the inputs of this matrix.
  Inputs inputs(const Matrix& matrix, int first_row, int rows) const;

  void add(const Matrix& matrix, const Inputs& inputs, const Results& results);
  void run();

 private:
  struct Matmul {
    Matrix matrix;
    Inputs inputs;
    Results results;
    int panels;
    int streams = 0, stride = 0;  // a task takes up to `streams` panels, this far apart
    int block_rows = 0, block_tasks = 0, first_task = 0;
  };

  Runtime& runtime_;
  std::vector<Matmul> matmuls_;
  Inputs storage_{};
  Scratch values_, scales_, offsets_, sums_;
};

}  // namespace octavo
