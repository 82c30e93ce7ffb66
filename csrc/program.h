// The forward pass: a model's ops over fixed buffers: recorded once, then replayed on each step's rows in one call.
#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "attention_plan.h"
#include "forward_batch.h"
#include "moe.h"

namespace octavo {

struct Buffer {
  Rows rows;
  size_t capacity;  // in rows
};

struct Columns {
  Buffer buffer;
  int first, count;
};

class Program {
 public:
  Program(Runtime& runtime, int block_size, int num_blocks, int groups = 1, int num_states = 0);

  // table[token] * scale + positions[position - position_offset] + token_types[0 or 1]
  void embed(Buffer out, Source table, float scale = 1, std::optional<Source> positions = {},
             std::optional<Source> token_types = {}, int position_offset = 0);
  // See Python's Features. `out` may be `x`.
  void features(Buffer out, std::optional<Buffer> x, int width, int first_column, bool adds);
  // Each of the `groups` has its own padded weight. `out` may be `x` or the residual.
  void norm(Buffer out, Buffer x, int width, int groups, Norm norm, std::optional<Buffer> residual);
  // residual + x * y, where y has x's width or one column, or is absent and stands for `factor`. `out` may be any.
  void multiply(Buffer out, Buffer x, int width, std::optional<Columns> y, float factor,
                std::optional<Buffer> residual);
  void clamp(Buffer out, Buffer x, int width, float low, float high, Activation activation);
  void concat(Buffer out, std::vector<Columns> parts);
  // What `attention` needs of each row's position; see Python's RotaryEmbedding.
  void cos_sin(Buffer out, std::vector<float> frequencies, float magnitude, float beta = 0, int period = 1,
               std::vector<int> axes = {});
  // The matrices' outputs lie side by side, and if `batched`, so do their inputs. `out` may be the residual.
  void linear(Buffer out, Buffer x, Prologue prologue, std::vector<Matrix> matrices, std::optional<Buffer> residual,
              bool batched = false);
  void experts(Buffer out, Buffer x, Buffer logits, std::optional<Buffer> residual, MoeLayer layer);
  void attention(Buffer out, Buffer qkv, Buffer cos_sin, AttentionLayer layer);
  // In these two, `out` may not be an input.
  void convolve(Buffer out, Buffer x, ConvLayer layer);
  void linear_attention(Buffer out, Buffer x, Buffer gates, LinearAttentionLayer layer);
  // Moves the rows that need logits to the front of these buffers. Later ops see only those rows.
  void keep_logit_rows(std::vector<Buffer> buffers);
  // Calls back between two ops, as for an all-reduce. The function gets the number of rows, and may change any buffer.
  void call(std::function<void(int)> function) {
    ops_.push_back([this, function] { function(rows_); });
  }

  // What the rows that name this slot add to each linear op, in the order that those were recorded.
  void set_adapter(int slot, std::vector<LoraWeights> ops);
  // The inputs of each linear op, and then the outputs of each of its slices.
  const std::vector<std::vector<int>>& linear_shapes() const { return linear_shapes_; }

  // With `only_op`, the ops must be run in order on the same batch. Other programs may run in between.
  void run(ForwardBatch batch, int only_op = -1);
  int num_ops() const { return int(ops_.size()); }

  Runtime& runtime() const { return runtime_; }
  size_t state_count() const { return num_states_; }
  size_t kernel_block_count() const { return size_t(num_blocks_) * (block_size_ / kKernelBlockSize); }

 private:
  void begin();
  void check(const ForwardBatch& batch) const;
  const LoraRow* choose_adapters(int linear);
  void use(Buffer buffer, size_t width);
  StateSpan state_span(int span, Buffer out, Buffer x, Buffer gates) const;

  Runtime& runtime_;
  const int block_size_, num_blocks_, groups_, num_states_;
  std::vector<std::function<void()>> ops_;
  size_t max_rows_ = INT32_MAX, max_logit_rows_ = INT32_MAX;
  size_t* limit_ = &max_rows_;  // that the op being recorded is under
  int vocabulary_ = INT32_MAX, context_ = 1 << 30, feature_width_ = 0;
  // By cache group, window and shape.
  std::map<std::array<int, 9>, AttentionPlan> attention_;
  std::vector<std::vector<int>> linear_shapes_;
  std::vector<std::span<const std::byte>> linear_weights_;  // only to prefetch: it assumes that matrices are adjacent
  std::vector<std::vector<LoraWeights>> adapters_;          // [slot][linear op]

  ForwardBatch batch_{};
  int rows_ = 0, next_op_ = 0;
  std::vector<int> positions_, token_types_, slots_;  // for each row
  std::vector<int> first_rows_;                       // of each span
  std::vector<int32_t> no_states_;
  std::vector<LoraRow> lora_rows_;
  Scratch lora_values_;
  MatmulBatch matmuls_{runtime_};
  FusedMoe moe_{runtime_, matmuls_};
};

}  // namespace octavo
