#include "program.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace octavo {

namespace {

// Whether both multiply the same prepared inputs.
bool share_inputs(const Matrix& a, const Matrix& b) {
  const bool formats = a.format == b.format || (is_rotated(a.format) && is_rotated(b.format));
  return (formats || (is_grouped(a.format) && is_grouped(b.format))) && a.group == b.group && a.order == b.order;
}

}  // namespace

Program::Program(Runtime& runtime, int block_size, int num_blocks, int groups, int num_states)
    : runtime_(runtime),
      block_size_(block_size),
      num_blocks_(num_blocks),
      groups_(groups),
      num_states_(std::max(num_states, 0)) {
  require(block_size > 0 && block_size % kKernelBlockSize == 0, "the block size must be a multiple of 16");
  require(num_blocks >= 0 && groups > 0 && kernel_block_count() <= INT32_MAX, "there are too many blocks");
}

void Program::use(Buffer buffer, size_t width) {
  require(buffer.rows.stride >= size_t(round_up(int(width), kChunk)), "a buffer is too narrow");
  *limit_ = std::min(*limit_, buffer.capacity);
}

void Program::embed(Buffer out, Source table, float scale, std::optional<Source> positions,
                    std::optional<Source> token_types, int position_offset) {
  require(positions.value_or(table).columns == table.columns && token_types.value_or(table).columns == table.columns,
          "the embeddings differ in width");
  use(out, table.columns);
  vocabulary_ = std::min(vocabulary_, table.rows);
  if (positions) context_ = std::min(context_, positions->rows + position_offset);
  ops_.push_back([=, this] {
    const Kernels& kernels = runtime_.kernels;
    runtime_.for_each(rows_, round_up(table.columns, kChunk), [&](int row, float* scratch) {
      float* x = out.rows[row];
      const auto add = [&](const Source& other, int index) {
        kernels.read_row(other, index, scratch);
        kernels.add_scaled(x, x, scratch, 1, table.columns);
      };
      kernels.read_row(table, batch_.tokens[row], x);
      if (scale != 1) kernels.add_scaled(x, nullptr, x, scale, table.columns);
      if (positions) add(*positions, std::max(positions_[row] - position_offset, 0));
      if (token_types) add(*token_types, std::min(token_types_[row], token_types->rows - 1));
    });
  });
}

void Program::features(Buffer out, std::optional<Buffer> x, int width, int first_column, bool adds) {
  require(first_column >= 0 && limit_ == &max_rows_, "features need their columns and every row");
  use(out, width), use(x.value_or(out), width);
  feature_width_ = std::max(feature_width_, first_column + width);
  ops_.push_back([=, this] {
    const auto given = batch_.feature_rows;
    const bool in_place = x && x->rows.data == out.rows.data;
    runtime_.for_each(in_place && given.empty() ? 0 : rows_, 0, [&](int row, float*) {
      float* to = out.rows[row];
      const auto found = std::ranges::lower_bound(given, row);
      const float* own = found != given.end() && *found == row ? batch_.features[found - given.begin()] : nullptr;
      if (own && !(adds && x)) return void(std::copy_n(own + first_column, width, to));
      if (!in_place) x ? std::copy_n(x->rows[row], width, to) : std::fill_n(to, width, 0.f);
      for (int i = 0; own && i < width; ++i) to[i] += own[first_column + i];
    });
  });
}

void Program::norm(Buffer out, Buffer x, int width, int groups, Norm norm, std::optional<Buffer> residual) {
  for (const Buffer& buffer : {out, x, residual.value_or(x)}) use(buffer, width);
  require(groups > 0 && width % groups == 0 && (groups == 1 || !norm.bias), "the groups do not fit the norm");
  ops_.push_back([=, this] {
    const int size = width / groups;
    runtime_.for_each(rows_, width + 2 * kChunk, [&](int row, float* normalized) {
      Norm own = norm;
      for (int first = 0; first < width; first += size, own.weight += round_up(size, kChunk))
        runtime_.kernels.normalize(normalized + first, x.rows[row] + first, size, own);
      runtime_.kernels.add_scaled(out.rows[row], residual ? residual->rows[row] : nullptr, normalized, 1, width);
    });
  });
}

void Program::multiply(Buffer out, Buffer x, int width, std::optional<Columns> y, float factor,
                       std::optional<Buffer> residual) {
  for (const Buffer& buffer : {out, x, residual.value_or(x)}) use(buffer, width);
  require(!y || (y->first == 0 && (y->count == 1 || y->count == width)), "the factor does not fit");
  if (y) use(y->buffer, y->count);
  ops_.push_back([=, this] {
    runtime_.for_each(rows_, 0, [&](int row, float*) {
      const float* base = residual ? residual->rows[row] : nullptr;
      if (y && y->count > 1)
        return runtime_.kernels.add_product(out.rows[row], base, x.rows[row], y->buffer.rows[row], width);
      runtime_.kernels.add_scaled(out.rows[row], base, x.rows[row], y ? *y->buffer.rows[row] : factor, width);
    });
  });
}

void Program::clamp(Buffer out, Buffer x, int width, float low, float high, Activation activation) {
  use(out, width), use(x, width);
  ops_.push_back([=, this] {
    runtime_.for_each(rows_, 0, [&](int row, float*) {
      runtime_.kernels.clamp_row(out.rows[row], x.rows[row], width, low, high, activation);
    });
  });
}

void Program::concat(Buffer out, std::vector<Columns> parts) {
  int width = 0;
  for (const auto& [buffer, first, count] : parts) {
    require(first >= 0 && count >= 0, "a part's columns are negative");
    use(buffer, first + count);
    use(out, width += count);
  }
  ops_.push_back([=, this] {
    runtime_.for_each(rows_, 0, [&](int row, float*) {
      float* to = out.rows[row];
      for (const auto& [buffer, first, count] : parts) to = std::copy_n(buffer.rows[row] + first, count, to);
    });
  });
}

void Program::cos_sin(Buffer out, std::vector<float> frequencies, float magnitude, float beta, int period,
                      std::vector<int> axes) {
  axes.resize(frequencies.size());
  require(std::ranges::all_of(axes, [](int axis) { return axis >= 0 && axis < 3; }), "there is no such axis");
  require(period > 0, "the period must be positive");
  use(out, 2 * frequencies.size() + 1);
  ops_.push_back([=, this] {
    runtime_.for_each(rows_, 0, [&](int row, float*) {
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const int position = batch_.position_ids.empty() ? positions_[row] : batch_.position_ids[3 * row + axes[i]];
        const float angle = position * frequencies[i];  // rounded to a float, as in training
        out.rows[row][i] = magnitude * std::cos(angle);
        out.rows[row][frequencies.size() + i] = magnitude * std::sin(angle);
      }
      out.rows[row][2 * frequencies.size()] = 1 + beta * std::log1p(float(positions_[row] / period));
    });
  });
}

void Program::linear(Buffer out, Buffer x, Prologue prologue, std::vector<Matrix> matrices,
                     std::optional<Buffer> residual, bool batched) {
  require(!matrices.empty(), "a linear op needs a matrix");
  const Matrix first = matrices[0];
  std::vector<Matrix> layouts;  // one for each way in which the inputs must be prepared
  std::vector<int> layout_of;
  int columns = 0;
  size_t bytes = 0;
  std::vector<int> shape{first.inputs};
  for (const Matrix& matrix : matrices) {
    if (batched || layouts.empty() || !share_inputs(matrix, layouts.back())) layouts.push_back(matrix);
    layout_of.push_back(int(layouts.size()) - 1);
    require(matrix.inputs == first.inputs, "the matrices of one op must take the same inputs");
    require(!matrix.gated || (matrices.size() == 1 && !residual && !matrix.bias), "a gated matrix stands alone");
    require(!matrix.gated || matrix.activation != Activation::none, "a gated matrix needs an activation");
    use(out, columns + round_up(matrix.outputs, kChunk));
    if (residual) use(*residual, columns + round_up(matrix.outputs, kChunk));
    columns += matrix.outputs;
    bytes += runtime_.kernels.panel_count(matrix) * runtime_.kernels.panel_bytes(matrix);
    shape.insert(shape.end(), 1 + matrix.gated, matrix.outputs);
  }
  use(x, first.inputs * (batched ? matrices.size() : 1));
  const int linear = int(linear_shapes_.size());
  linear_shapes_.push_back(shape);
  linear_weights_.emplace_back(first.panels, bytes);

  ops_.push_back([=, this] {
    const auto inputs = [&](int layout) { return matmuls_.inputs(layouts[layout], layout * rows_, rows_); };
    const int prepared = int(layouts.size()) * rows_;
    matmuls_.reserve(first.inputs, prepared);
    const LoraRow* lora_row = choose_adapters(linear);
    runtime_.for_each(prepared, 2 * round_up(first.inputs, kChunk), [&](int task, float* scratch) {
      const float* row = x.rows[task % rows_] + (batched ? task / rows_ * first.inputs : 0);
      // Other cores wrote most of the next row, so it comes slowly.
      for (int i = 0; task + 1 < rows_ && i < first.inputs; i += 16) __builtin_prefetch(row + x.rows.stride + i);
      runtime_.kernels.prepare_row(inputs(task / rows_), task % rows_, row, prologue, scratch);
      if (lora_row && task < rows_ && lora_row[task].adapter)
        runtime_.kernels.lora_shrink(lora_rows_[task], x.rows[task], first.inputs, prologue, scratch);
    });
    for (int i = 0, column = 0; i < int(matrices.size()); column += matrices[i++].outputs) {
      const auto from_column = [&](Buffer b) { return Rows{b.rows.data + column, b.rows.stride}; };
      matmuls_.add(matrices[i], inputs(layout_of[i]),
                   {from_column(out), residual ? from_column(*residual) : Rows{}, lora_row, i});
    }
    runtime_.set_upcoming(linear_weights_[(linear + 1) % linear_weights_.size()]);
    matmuls_.run();
  });
}

// Null if no row's adapter adds anything to this op.
const LoraRow* Program::choose_adapters(int linear) {
  if (batch_.adapters.empty()) return nullptr;
  size_t most = 0;
  lora_rows_.resize(rows_);
  for (int row = 0; row < rows_; ++row) {
    const LoraWeights* adapter = slots_[row] < 0 ? nullptr : &adapters_[slots_[row]][linear];
    lora_rows_[row].adapter = adapter && adapter->a ? adapter : nullptr;
    if (lora_rows_[row].adapter) most = std::max<size_t>(most, adapter->rank * adapter->slices);
  }
  if (!most) return nullptr;
  float* values = lora_values_.reserve<float>(rows_ * most);
  for (int row = 0; row < rows_; ++row) lora_rows_[row].values = values + row * most;
  return lora_rows_.data();
}

void Program::set_adapter(int slot, std::vector<LoraWeights> ops) {
  require(slot >= 0 && size_t(slot) <= adapters_.size() && ops.size() == linear_shapes_.size(),
          "the adapter does not fit");
  adapters_.resize(std::max<size_t>(adapters_.size(), slot + 1));
  adapters_[slot] = std::move(ops);
}

void Program::experts(Buffer out, Buffer x, Buffer logits, std::optional<Buffer> residual, MoeLayer layer) {
  const int count = int(layer.up.size());
  const Routing& routing = layer.routing;
  require(routing.top_k > 0 && routing.top_k <= count && layer.down.size() == layer.up.size(),
          "there are too few experts");
  require(routing.top_groups > 0 && routing.top_groups <= routing.groups && count % routing.groups == 0 &&
              (routing.groups == 1 || count >= 2 * routing.groups),
          "the groups do not fit the experts");
  for (int i = 0; i < count; ++i) {
    const Matrix &up = layer.up[i], &down = layer.down[i];
    require(!down.gated && up.inputs == layer.up[0].inputs && down.inputs == layer.down[0].inputs &&
                up.outputs == down.inputs && down.outputs == up.inputs,
            "all experts must be MLPs of one shape");
  }
  for (const Buffer& buffer : {out, x, residual.value_or(x)}) use(buffer, layer.up[0].inputs);
  use(logits, count);
  ops_.push_back(
      [=, this] { moe_.run(layer, rows_, x.rows, logits.rows, residual ? residual->rows : Rows{}, out.rows); });
}

void Program::attention(Buffer out, Buffer qkv, Buffer cos_sin, AttentionLayer layer) {
  require(layer.kv_heads > 0 && layer.heads >= 0 && layer.heads % layer.kv_heads == 0,
          "KV heads must divide the heads");
  require(layer.head_size <= kMaxHeadSize && 2 * layer.rotary_pairs <= layer.head_size && layer.latent >= 0 &&
              layer.latent <= layer.head_size,
          "the head size is not supported");
  require(layer.window > 0 && limit_ == &max_rows_, "attention needs a window and every row");
  require(layer.first_key >= 0 && layer.first_key < layer.end_key, "the range of keys is empty");
  require(layer.cache_group >= 0 && layer.cache_group < groups_, "there is no such cache group");
  const std::array key{layer.cache_group, layer.window,    layer.heads,
                       layer.kv_heads,    layer.head_size, int(layer.causal),
                       layer.first_key,   layer.end_key,   int(layer.bidirectional_media)};
  use(out, layer.heads * layer.value_size());
  use(qkv, (layer.heads + (layer.shares_kv ? 0 : layer.latent ? 1 : 2) * layer.kv_heads) * layer.head_size);
  use(cos_sin, 2 * layer.rotary_pairs + 1);
  AttentionPlan& plan = attention_[key];
  plan.add_layer(layer);
  ops_.push_back([=, this, plan = &plan] { plan->run(layer, qkv.rows, cos_sin.rows, out.rows, runtime_); });
}

StateSpan Program::state_span(int span, Buffer out, Buffer x, Buffer gates) const {
  const int row = first_rows_[span];
  const auto own = [&](Buffer buffer) { return Rows{buffer.rows[row], buffer.rows.stride}; };
  return {own(x), own(gates), own(out), batch_.lengths[span], batch_.state_reads[span], &batch_.state_writes[row]};
}

void Program::convolve(Buffer out, Buffer x, ConvLayer layer) {
  require(layer.taps > 1 && layer.taps <= kMaxConvTaps, "the convolution's width is not supported");
  require(limit_ == &max_rows_ && out.rows.data != x.rows.data, "a recurrent op needs every row, and its own output");
  use(out, layer.channels), use(x, layer.channels);
  ops_.push_back([=, this] {
    const int parts = ceil_div(layer.channels, kConvTaskChannels);
    runtime_.for_each(int(first_rows_.size()) * parts, layer.taps * kConvTaskChannels, [&](int task, float* scratch) {
      runtime_.kernels.convolve(layer, state_span(task / parts, out, x, x), task % parts * kConvTaskChannels, scratch);
    });
  });
}

void Program::linear_attention(Buffer out, Buffer x, Buffer gates, LinearAttentionLayer layer) {
  const int heads = layer.value_heads;
  require(layer.key_heads > 0 && heads % layer.key_heads == 0, "key heads must divide the value heads");
  require(limit_ == &max_rows_ && out.rows.data != x.rows.data && out.rows.data != gates.rows.data,
          "a recurrent op needs every row, and its own output");
  use(out, heads * layer.value_size);
  use(x, 2 * layer.key_heads * layer.key_size + heads * layer.value_size + kChunk);  // a head is read in whole chunks
  use(gates, layer.skip ? heads : 2 * heads);
  ops_.push_back([=, this] {
    // A head is split only if threads would be idle, since each part computes the head's gates again.
    const int blocks = ceil_div(layer.value_size, kChunk), all_heads = int(first_rows_.size()) * heads;
    const int parts = all_heads < 2 * runtime_.threads() ? blocks : 1;
    runtime_.for_each(all_heads * parts, layer.key_size * kChunk + 4 * rows_, [&](int task, float* scratch) {
      const int head = task / parts, first = task % parts;
      runtime_.kernels.linear_attention(layer, state_span(head / heads, out, x, gates), head % heads, first,
                                        first + blocks / parts, scratch);
    });
  });
}

void Program::keep_logit_rows(std::vector<Buffer> buffers) {
  for (const Buffer& buffer : buffers) use(buffer, 0);
  limit_ = &max_logit_rows_;
  ops_.push_back([this, buffers] {
    if (std::exchange(rows_, int(batch_.logit_rows.size())) == int(batch_.logit_rows.size())) return;
    for (int row = 0; row < rows_; ++row) slots_[row] = slots_[batch_.logit_rows[row]];
    runtime_.for_each(int(buffers.size()), 0, [&](int index, float*) {
      const Rows rows = buffers[index].rows;
      for (int row = 0; row < rows_; ++row)
        std::memmove(rows[row], rows[batch_.logit_rows[row]], rows.stride * sizeof(float));
    });
  });
}

void Program::check(const ForwardBatch& batch) const {
  const auto all_below = [](std::span<const int32_t> values, int64_t end) {
    return std::all_of(values.begin(), values.end(), [&](int32_t value) { return value >= 0 && value < end; });
  };
  require(batch.starts.size() == batch.lengths.size(), "every span needs a start and a length");
  require(batch.tokens.size() <= max_rows_ && batch.logit_rows.size() <= max_logit_rows_, "the step has too many rows");
  require(all_below(batch.tokens, vocabulary_), "a token is outside the vocabulary");
  for (const auto each : {batch.token_type_starts, batch.adapters}) {
    require(each.empty() || each.size() == batch.starts.size(),
            "token types and adapters must be given for all spans or none");
  }
  for (const int slot : batch.adapters)
    require(slot >= -1 && slot < int(adapters_.size()), "an adapter's slot is empty");
  require(batch.state_reads.empty()
              ? batch.state_writes.empty()
              : batch.state_reads.size() == batch.starts.size() && batch.state_writes.size() == batch.tokens.size(),
          "state slots must be given for all spans and rows, or none");
  for (const auto slots : {batch.state_reads, batch.state_writes}) {
    for (const int slot : slots) require(slot >= kNoState && slot < num_states_, "a state slot is outside the pool");
  }
  require(batch.position_ids.empty() || batch.position_ids.size() == 3 * batch.tokens.size(),
          "every row needs its ids");
  require(batch.last_visible.empty() || batch.last_visible.size() == batch.tokens.size(), "every row needs its limit");
  require(batch.feature_rows.empty() || batch.features.stride >= size_t(feature_width_), "the features are too narrow");
  size_t rows = 0;
  for (size_t span = 0; span < batch.starts.size(); ++span) {
    const int64_t end = int64_t(batch.starts[span]) + batch.lengths[span];
    require(batch.starts[span] >= 0 && batch.lengths[span] > 0, "a span is empty or starts before its sequence");
    require(end <= int64_t(batch.table_width / groups_) * block_size_, "a span runs past its block table");
    require(end <= context_, "a span runs past the model's positions");
    require(all_below(batch.block_table(int(span)), num_blocks_), "a block is outside the pool");
    require(rows + batch.lengths[span] <= batch.tokens.size(), "the spans do not add up to the rows");
    if (!batch.last_visible.empty()) {
      const auto own = batch.last_visible.subspan(rows, batch.lengths[span]);
      require(std::ranges::is_sorted(own) && own[0] >= batch.starts[span] && own.back() < end,
              "a row sees past its span");
    }
    rows += batch.lengths[span];
  }
  require(rows == batch.tokens.size(), "the spans do not add up to the rows");
  for (const auto chosen : {batch.logit_rows, batch.feature_rows}) {
    require(
        all_below(chosen, int64_t(rows)) && std::ranges::adjacent_find(chosen, std::greater_equal{}) == chosen.end(),
        "logit rows and feature rows must ascend within the step");
  }
}

void Program::run(ForwardBatch batch, int only_op) {
  require(only_op <= 0 || only_op == next_op_, "the ops must run in order");
  batch.block_size = block_size_, batch.groups = groups_;
  check(batch);
  batch_ = batch;
  if (batch.state_reads.empty()) {
    no_states_.resize(batch.tokens.size(), kNoState);
    batch_.state_reads = batch_.state_writes = no_states_;
  }
  if (only_op <= 0) begin();
  for (const int end = only_op < 0 ? num_ops() : std::min(only_op + 1, num_ops()); next_op_ < end; ++next_op_) {
    if (rows_) ops_[next_op_]();
  }
}

void Program::begin() {
  const ForwardBatch& batch = batch_;
  rows_ = int(batch.tokens.size()), next_op_ = 0;
  positions_.clear(), token_types_.clear(), slots_.clear(), first_rows_.clear();
  for (size_t span = 0; span < batch.starts.size(); ++span) {
    first_rows_.push_back(int(positions_.size()));
    for (int i = 0; i < batch.lengths[span]; ++i) {
      positions_.push_back(batch.starts[span] + i);
      token_types_.push_back(!batch.token_type_starts.empty() && positions_.back() >= batch.token_type_starts[span]);
      slots_.push_back(batch.adapters.empty() ? -1 : batch.adapters[span]);
    }
  }
  for (auto& [kind, plan] : attention_) {
    if (rows_) plan.make(batch, runtime_);
  }
}

}  // namespace octavo
