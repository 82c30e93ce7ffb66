// A model's ops over fixed buffers: recorded once, then replayed on each step's rows in one call.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "attention_plan.h"
#include "experts.h"
#include "step.h"

namespace octavo {

struct Buffer {
  Rows rows;
  size_t capacity;  // in rows
};

class Program {
 public:
  Program(Machine& machine, int page_size, int pages, int groups = 1);

  // table[token] * scale + positions[position] + segments[0 or 1]
  void embed(Buffer out, Source table, float scale = 1, std::optional<Source> positions = {},
             std::optional<Source> segments = {});
  // `out` may be `x` or the residual.
  void norm(Buffer out, Buffer x, int width, Norm norm, std::optional<Buffer> residual);
  // The cosines and sines of each row's position, for `attention`.
  void turns(Buffer out, std::vector<float> frequencies, float magnitude);
  // The matrices' outputs lie side by side. `out` may be the residual.
  void linear(Buffer out, Buffer x, Preparation how, std::vector<Matrix> matrices, std::optional<Buffer> residual);
  void experts(Buffer out, Buffer x, Buffer scores, Buffer residual, ExpertLayer layer);
  void attention(Buffer out, Buffer qkv, Buffer turns, AttentionLayer layer);
  // Moves the rows that need logits to the front of these buffers. Later ops see only those rows.
  void keep_logit_rows(std::vector<Buffer> buffers);
  // Ends a segment of the recording: between two ops, the caller gets the number of rows and may change any buffer.
  void call(std::function<void(int)> function) {
    ops_.push_back([this, function] { function(rows_); });
  }

  // What the rows that name this slot add to each linear op, in the order that those were recorded.
  void set_adapter(int slot, std::vector<LowRank> ops);
  // The inputs of each linear op, and then the outputs of each of its sides.
  const std::vector<std::vector<int>>& linear_shapes() const { return linear_shapes_; }

  void run(Step step);

  Machine& machine() const { return machine_; }
  size_t cell_count() const { return size_t(pages_) * (page_size_ / kCellTokens); }

 private:
  void check(const Step& step) const;
  const Lowered* choose_adapters(int linear);
  void use(Buffer buffer, size_t width);

  Machine& machine_;
  const int page_size_, pages_, groups_;
  std::vector<std::function<void()>> ops_;
  size_t most_rows_ = INT32_MAX, most_logit_rows_ = INT32_MAX;
  size_t* limit_ = &most_rows_;  // that the op being recorded is under
  int vocabulary_ = INT32_MAX, context_ = 1 << 30;
  // By cache group and window: a layer, for its shape, and the plan.
  std::map<std::pair<int, int>, std::pair<AttentionLayer, AttentionPlan>> attention_;
  std::vector<std::vector<int>> linear_shapes_;
  std::vector<std::vector<LowRank>> adapters_;  // [slot][linear op]

  Step step_{};
  int rows_ = 0;
  std::vector<int> positions_, segments_, slots_;  // for each row
  std::vector<Lowered> lowered_;
  Scratch lowered_values_;
  Products products_{machine_};
  Experts experts_{machine_, products_};
};

}  // namespace octavo
