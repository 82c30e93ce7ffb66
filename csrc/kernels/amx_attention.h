// Paged attention on AMX, for a bfloat16 KV cache. Like the vector kernel, it gives a row the same bits in any batch.
//
// A visit's rows are taken 16 at a time, through three stages: scores, softmax, values. The tile unit does the first
// and the last, and is slow to restart once it has idled. So the stages are pipelined: each row of a softmax runs
// between two multiplications of the next rows' scores or the previous rows' values.
//
// The tile unit adds straight into the rows' numerators. They are rescaled only when a score rises far above the
// row's exponent, which is rare after the first tile.
#pragma once

#include "kernels/softmax_state.h"

namespace octavo::OCTAVO_ISA {

class AmxAttention {
 public:
  AmxAttention(const AttentionLayer& layer, const AttentionStep& step, const AttentionTask& task)
      : layer_(layer), step_(step), task_(task) {}

  void run(F32* states) {
    clear_states(states, (task_.end_query - task_.first_query) * group_, layout_.size);
    for (const Visit* visit = task_.visits; visit < task_.visits_end; ++visit) {
      const bool last = visit + 1 == task_.visits_end;
      open(*visit, last ? *task_.next_visit : visit[1], last ? task_.next_kv_head : task_.kv_head);
      const int first_row = visit->first_query * group_, rows = visit->end_query * group_ - first_row;
      const int stages = ceil_div(rows, kAmxRows);
      states_ = states + (first_row - task_.first_query * group_) * stride_;
      query_ = step_.queries + visit->first_query, first_token_ = visit->tile * kTileTokens;
      row_ = member_ = 0;
      for (int stage = -1; stage <= stages; ++stage) {
        end_row_ = std::min((stage + 1) * kAmxRows, rows);
        if (stage + 1 < stages) multiply_keys(first_row + (stage + 1) * kAmxRows, scores_[(stage + 1) % 2]);
        if (const int row = (stage - 1) * kAmxRows; row >= 0) add_values(row, std::min(kAmxRows, rows - row));
        while (row_ < end_row_) softmax_row();
      }
    }
  }

 private:
  static constexpr int kStepTokens = kAmxRowBytes / sizeof(Bf16);
  static constexpr float kHeadroom = 16;  // how far a score may rise above the exponent, in log2 units

  // A block's keys are tiles as they lie. Its values fill only half a tile, so those of a visit are copied together.
  void open(const Visit& visit, const Visit& next, int next_kv_head) {
    const int vectors = layout_.size / kLanes;
    for (int i = 0; i < kTileBlocks; ++i) {
      std::byte* block = layout_.block(layer_, visit.blocks[std::min(i, visit.block_count - 1)], task_.kv_head);
      std::byte* upcoming = layout_.block(layer_, next.blocks[std::min(i, next.block_count - 1)], next_kv_head);
      keys_[i] = layout_.keys(block);
      const Bf16 *values = layout_.values(block), *next_keys = layout_.keys(upcoming),
                 *next_values = layout_.values(upcoming);
      for (int pair = 0, at = 0; pair < kKernelBlockSize / 2; ++pair) {
        for (int v = 0; v < vectors; ++v, at += 2 * kLanes) {
          values_[v][i * kKernelBlockSize / 2 + pair] = load<I32>(values + at);
          prefetch_to_l2(next_keys + at), prefetch_to_l2(next_values + at);
        }
      }
    }
  }

  // Adds one tile of rows times `Count` tiles of 16 columns, which `right(i)` points to, to the first tile registers.
  template <int Count, class Right>
  OCTAVO_INLINE void add_products(const void* left, Right right) {
    const auto overlap = [&] {
      if (row_ < end_row_) softmax_row();
    };
    tiles::load<4>(left, kAmxRowBytes);
    tiles::load<5>(right(0), kAmxRowBytes), tiles::multiply<Bf16, 0, 4, 5>(), overlap();
    tiles::load<6>(right(1), kAmxRowBytes), tiles::multiply<Bf16, 1, 4, 6>(), overlap();
    if (Count == 2) return;
    tiles::load<7>(right(2), kAmxRowBytes), tiles::multiply<Bf16, 2, 4, 7>(), overlap();
    tiles::load<5>(right(3), kAmxRowBytes), tiles::multiply<Bf16, 3, 4, 5>(), overlap();
  }

  // Past the visit's last row, this multiplies whatever follows. Those scores are never read.
  OCTAVO_INLINE void multiply_keys(int first_row, F32 (*scores)[kTileVectors]) {
    const auto queries = layout_.queries(layer_, step_, task_.kv_head, first_row);
    tiles::zero<0>(), tiles::zero<1>(), tiles::zero<2>(), tiles::zero<3>();
    for (int chunk = 0; chunk < queries.chunks; ++chunk) {
      add_products<4>(queries.first + chunk * queries.chunk_stride,
                      [&](int i) { return keys_[i] + chunk * kChunk * kKernelBlockSize; });
    }
    tiles::store<0>(*scores, sizeof *scores), tiles::store<1>(*scores + 1, sizeof *scores);
    tiles::store<2>(*scores + 2, sizeof *scores), tiles::store<3>(*scores + 3, sizeof *scores);
  }

  __attribute__((noinline)) void softmax_row() {
    const unsigned row = row_++;
    const int last = query_->last_visible - first_token_, first = query_->first_visible - first_token_;
    const float* bias = layer_.tile_bias(task_.kv_head * group_ + member_, first_token_ - query_->position);
    if (++member_ == group_) member_ = 0, ++query_;
    F32 *state = states_ + row * stride_, scores[kTileVectors];
    OCTAVO_UNROLL
    for (int v = 0; v < kTileVectors; ++v) scores[v] = scores_[row / kAmxRows % 2][row % kAmxRows][v];
    if (first > 0 || last < kTileTokens - 1 || layer_.cap || bias) {
      OCTAVO_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const I32 token = lane_numbers() + v * kLanes;
        if (layer_.cap) scores[v] = soft_cap(scores[v], layer_.cap * kLog2E);
        if (bias) scores[v] = mul_add(load(bias + v * kLanes), splat(kLog2E), scores[v]);
        scores[v] = (token >= first) & (token <= last) ? scores[v] : splat(2 * kMasked);
      }
    }
    const F32 top = max(max(scores[0], scores[1]), max(scores[2], scores[3]));
    F32 exponent = state[0];
    if (any(top > exponent + kHeadroom)) {
      const F32 larger = round(max(max_lanes(top), splat(-4e6f))), keep = power_of_two(exponent - larger);
      for (int i = 1; exponent[0] != kMasked && i < stride_; ++i) state[i] *= keep;
      state[0] = exponent = larger;
    }
    OCTAVO_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      scores[v] = exp2<true>(scores[v] - exponent);
      store_as(&weights_[row / kAmxRows % 2][v / 2][row % kAmxRows][v % 2 * kLanes], scores[v]);
    }
    state[1] += (scores[0] + scores[1]) + (scores[2] + scores[3]);
  }

  OCTAVO_INLINE void add_values(int first_row, int height) {
    int v = 0;
    for (; v + 4 <= layout_.size / kLanes; v += 4) add_value_tiles<4>(first_row, height, v);
    if (v < layout_.size / kLanes) add_value_tiles<2>(first_row, height, v);
  }

  // A tile is stored whole, so fewer than 16 rows go through a copy: the states after them are not ours.
  template <int Count>
  OCTAVO_INLINE void add_value_tiles(int first_row, int height, int first_vector) {
    F32 *numerators = states_ + first_row * stride_ + 2 + first_vector, *sums = height < kAmxRows ? *copy_ : numerators;
    const size_t stride = height < kAmxRows ? sizeof *copy_ : stride_ * sizeof(F32);
    for (int row = 0; height < kAmxRows && row < height; ++row)
      std::memcpy(copy_[row], numerators + row * stride_, Count * sizeof(F32));
    tiles::load<0>(sums, stride), tiles::load<1>(sums + 1, stride);
    if (Count > 2) tiles::load<2>(sums + 2, stride), tiles::load<3>(sums + 3, stride);
    for (int step = 0; step < kTileTokens / kStepTokens; ++step) {
      add_products<Count>(weights_[first_row / kAmxRows % 2][step],
                          [&](int i) { return &values_[first_vector + i][step * kStepTokens / 2]; });
    }
    tiles::store<0>(sums, stride), tiles::store<1>(sums + 1, stride);
    if (Count > 2) tiles::store<2>(sums + 2, stride), tiles::store<3>(sums + 3, stride);
    for (int row = 0; height < kAmxRows && row < height; ++row)
      std::memcpy(numerators + row * stride_, copy_[row], Count * sizeof(F32));
  }

  const AttentionLayer& layer_;
  const AttentionStep& step_;
  const AttentionTask& task_;
  const KvLayout<Bf16Dot> layout_{layer_.head_size};
  const int group_ = layer_.heads / layer_.kv_heads, stride_ = state_vectors(layout_.size);
  const tiles::Scope scope_;

  // Of the visit. `row_` is the softmax's next row, which is head `member_` of `query_`.
  F32* states_;
  const Query* query_;
  int first_token_, row_, member_, end_row_;
  const Bf16* keys_[kTileBlocks];

  // The stages take turns with two of each.
  F32 scores_[2][kAmxRows][kTileVectors];
  alignas(64) Bf16 weights_[2][kTileTokens / kStepTokens][kAmxRows][kStepTokens];
  F32 copy_[kAmxRows][4];
  I32 values_[kMaxHeadSize / kLanes][kTileTokens / 2];  // [16 dimensions][two tokens]
};

}  // namespace octavo::OCTAVO_ISA
