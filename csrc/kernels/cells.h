// The KV cache's layout, and the way into it.
//
// A cell holds 16 tokens of one KV head: a scale for each key, the log2 of a scale for each value, the keys as
// [dimension][token] and the values as [token][dimension]. The outer index is packed `depth` to a lane, so that both
// products of attention are tiles with no sums across lanes. A token's scales depend on that token alone.
#pragma once

#include "kernels/norm.h"
#include "kernels/tile.h"

namespace octavo::OCTAVO_ISA {

// The ranges below keep 32-bit sums from overflowing. Queries and keys are scaled to a length, which bounds their
// product at any head size; a tile adds 64 products of a weight and a value.
constexpr float kVectorLength = 32000;
constexpr float kLargestValue = 8191;
constexpr float kLog2LargestWeight = 12;

template <class DotType>
struct Cells {
  using Dot = DotType;
  using Stored = typename Dot::Stored;
  static constexpr bool bytes = sizeof(Stored) == 1;
  static constexpr size_t header = 2 * kCellTokens * sizeof(float);

  int size;  // of a head, padded

  explicit Cells(int head_size) : size(round_up(head_size, kChunk)) {}
  size_t cell_bytes() const { return header + 2 * kCellTokens * size * sizeof(Stored); }
  std::byte* cell(const AttentionLayer& layer, int cell, int kv_head) const {
    return layer.cells + (size_t(cell) * layer.kv_heads + kv_head) * cell_bytes();
  }
  static float* key_scales(std::byte* cell) { return reinterpret_cast<float*>(cell); }
  static float* value_logs(std::byte* cell) { return key_scales(cell) + kCellTokens; }
  static Stored* keys(std::byte* cell) { return reinterpret_cast<Stored*>(cell + header); }
  Stored* values(std::byte* cell) const { return keys(cell) + kCellTokens * size; }

  // Prepared queries lie as [KV head][chunk][query][head of the group][the chunk's values].
  TileInputs<Dot> queries(const AttentionLayer& layer, const AttentionStep& step, int kv_head, int row) const {
    const size_t rows = size_t(step.query_count) * (layer.heads / layer.kv_heads);
    const auto* first = reinterpret_cast<typename Dot::Input*>(step.prepared) + kv_head * rows * size + row * kChunk;
    return {first, rows * kChunk, size / kChunk};
  }
  static float* query_scales(const AttentionLayer& layer, const AttentionStep& step, int kv_head) {
    return step.query_scales + size_t(kv_head) * step.query_count * (layer.heads / layer.kv_heads);
  }
};

template <class Work>
auto with_cells(CacheFormat format, int head_size, Work work) {
  switch (format) {
    case CacheFormat::float32:
      return work(Cells<FloatDot<float>>(head_size));
    case CacheFormat::bfloat16:
      return work(Cells<Bf16Dot>(head_size));
    case CacheFormat::int16:
      return work(Cells<Int16Dot>(head_size));
    default:
      return work(Cells<WidenedDot<Int16Dot>>(head_size));
  }
}

inline size_t cell_bytes(CacheFormat format, int head_size) {
  return with_cells(format, head_size, [](auto cells) { return cells.cell_bytes(); });
}

// Copies a head with its first `pairs` pairs turned, and pads it with zeros.
inline void turn_head(const float* x, int size, const float* turns, int pairs, float* out) {
  int i = 0;
  for (; i + kLanes <= pairs; i += kLanes) {
    const F32 a = load(x + i), b = load(x + pairs + i), cos = load(turns + i), sin = load(turns + pairs + i);
    store(out + i, a * cos - b * sin);
    store(out + pairs + i, b * cos + a * sin);
  }
  for (; i < pairs; ++i) {
    out[i] = x[i] * turns[i] - x[pairs + i] * turns[pairs + i];
    out[pairs + i] = x[pairs + i] * turns[i] + x[i] * turns[pairs + i];
  }
  for (i = 2 * pairs; i + kLanes <= size; i += kLanes) store(out + i, load(x + i));
  for (; i < size; ++i) out[i] = x[i];
  for (; i % kChunk; ++i) out[i] = 0;
}

template <class Cells>
void store_key(const Cells& cells, std::byte* cell, int slot, float* key) {
  constexpr int depth = Cells::Dot::depth;
  if constexpr (Cells::bytes) rotate(key, cells.size);  // keys have outlier channels
  const float scale = Cells::bytes ? step_for(largest_magnitude(key, cells.size), 127)
                                   : step_for(sqrtf(sum_of_squares(key, cells.size)), kVectorLength);
  cells.key_scales(cell)[slot] = scale;
  alignas(64) typename Cells::Stored stored[kMostHeadSize];
  store_chunks(stored, kChunk, key, cells.size, 1 / scale);
  for (int i = 0; i < cells.size; i += depth) {
    std::memcpy(cells.keys(cell) + i * kCellTokens + slot * depth, stored + i, depth * sizeof *stored);
  }
}

template <class Cells>
void store_value(const Cells& cells, std::byte* cell, int slot, float* value) {
  constexpr int depth = Cells::Dot::depth;
  const float scale = step_for(largest_magnitude(value, cells.size), Cells::bytes ? 127 : kLargestValue);
  cells.value_logs(cell)[slot] = log2f(scale);
  alignas(64) typename Cells::Stored stored[kMostHeadSize];
  store_chunks(stored, kChunk, value, cells.size, 1 / scale);
  // The cell's next owner multiplies stale values by zero, so only the scale may carry a NaN.
  if (scale != scale) std::memset(stored, 0, sizeof stored);
  auto* to = cells.values(cell) + slot / depth * depth * cells.size + slot % depth;
  for (int i = 0; i < cells.size; ++i) to[i * depth] = stored[i];
}

// Where a token's key and value will go. In a step of decoding each has a cell of its own, long out of the cache.
template <class Cells>
OCTAVO_INLINE void prefetch_slot(const Cells& cells, std::byte* cell, int slot) {
  constexpr int depth = Cells::Dot::depth;
  prefetch(cells.key_scales(cell)), prefetch(cells.value_logs(cell));
  for (int i = 0; i < cells.size; i += depth) prefetch(cells.keys(cell) + i * kCellTokens + slot * depth);
  for (int i = 0; i < cells.size; i += 16) prefetch(cells.values(cell) + (slot / depth * cells.size + i) * depth);
}

OCTAVO_INLINE void prefetch_heads(const AttentionLayer& layer, const float* qkv, int kv_head) {
  const int size = layer.head_size, queries = layer.heads / layer.kv_heads * size;
  const float *key = qkv + (layer.heads + kv_head) * size, *value = key + layer.kv_heads * size;
  for (int i = 0; i < queries; i += 16) prefetch(qkv + kv_head * queries + i);
  for (int i = 0; i < size; i += 16) prefetch(key + i), prefetch(value + i);
}

// Applies norms and rope, puts the queries in the form that `attend` reads, and stores keys and values.
inline void store_heads(const AttentionLayer& layer, const AttentionStep& step, int first, int end, int kv_head) {
  with_cells(layer.format, layer.head_size, [&](auto cells) {
    using Input = typename decltype(cells)::Dot::Input;
    const int group = layer.heads / layer.kv_heads, size = layer.head_size;
    const float score_scale = layer.scale * kLog2E / (cells.bytes ? rotation_block(cells.size) : 1);
    alignas(64) float head[kMostHeadSize], normalized[kMostHeadSize];
    const auto under = [&](const Norm& norm, const float* x) -> const float* {
      if (!norm.gains) return x;
      normalize(normalized, x, size, norm);
      return normalized;
    };
    for (int index = first; index < end; ++index) {
      const Query& query = step.queries[index];
      const float *qkv = step.qkv[query.row], *turns = step.turns[query.row];
      std::byte* cell = cells.cell(layer, query.cell, kv_head);
      if (index + 1 < end) {
        const Query& next = step.queries[index + 1];
        if (next.cell != query.cell)
          prefetch_slot(cells, cells.cell(layer, next.cell, kv_head), next.position % kCellTokens);
        prefetch_heads(layer, step.qkv[next.row], kv_head);
      }
      for (int member = 0; member < group; ++member) {
        turn_head(under(layer.query_norm, qkv + (kv_head * group + member) * size), size, turns, layer.rotated_pairs,
                  head);
        if (cells.bytes) rotate(head, cells.size);
        const float scale = step_for(sqrtf(sum_of_squares(head, cells.size)), kVectorLength);
        const auto row = cells.queries(layer, step, kv_head, index * group + member);
        store_chunks(const_cast<Input*>(row.first), row.chunk_stride, head, cells.size, 1 / scale);
        cells.query_scales(layer, step, kv_head)[index * group + member] = scale * score_scale;
      }
      turn_head(under(layer.key_norm, qkv + (layer.heads + kv_head) * size), size, turns, layer.rotated_pairs, head);
      store_key(cells, cell, query.position % kCellTokens, head);
      turn_head(qkv + (layer.heads + layer.kv_heads + kv_head) * size, size, turns, 0, head);
      store_value(cells, cell, query.position % kCellTokens, head);
    }
  });
}

}  // namespace octavo::OCTAVO_ISA
