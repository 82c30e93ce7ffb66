// Paged attention: one arithmetic for prefill, decode and shared prefixes.
//
// A row is one query head. It takes the tiles of its context in order, at fixed positions, and adds each to an
// online softmax; which other rows share the tile never enters its sums. Scores are in log2 units with the value's
// scale added in, so that the softmax's weights multiply the stored values directly.
#pragma once

#include "kernels/kv_prefetcher.h"
#include "kernels/softmax_state.h"
#ifdef OCTAVO_AMX
#include "kernels/amx_attention.h"
#endif

namespace octavo::OCTAVO_ISA {

// The KV blocks of a visit.
struct VisitedBlocks {
  std::byte *at[kTileBlocks], *values[kTileBlocks];
};

template <class Dot>
struct KeyChunks {
  static constexpr int length = kChunk, unrolled = 4;
  const typename Dot::Stored* first[2];
  size_t offset = 0;

  OCTAVO_INLINE void open(int chunk) { offset = size_t(chunk) * kChunk * kKernelBlockSize; }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    return Dot::load_lanes(first[vector] + offset + step * Dot::depth * kKernelBlockSize);
  }
};

template <class Dot>
struct ValueChunks {
  static constexpr int length = kKernelBlockSize, unrolled = 4;
  const VisitedBlocks* blocks;
  size_t offset;  // in bytes, of this tile's dimensions in a block's values
  size_t step_stride;
  const typename Dot::Stored* from = nullptr;

  OCTAVO_INLINE void open(int block) {
    from = reinterpret_cast<const typename Dot::Stored*>(blocks->values[block] + offset);
  }
  OCTAVO_INLINE I32 lanes(int step, int vector) const {
    return Dot::load_lanes(from + step * step_stride + vector * kLanes * Dot::depth);
  }
};

// The scales of a tile's keys and values, which all rows of a visit use.
struct TileScales {
  F32 keys[kTileVectors], value_logs[kTileVectors], value_inverses[kTileVectors];
  float cap;  // of the scores, in their units; or 0
};

// What one row may see of a tile.
struct RowMask {
  int first, last;    // tokens
  const float* bias;  // of the scores, or null

  OCTAVO_INLINE I32 seen(int v) const {
    return (lane_numbers() >= first - v * kLanes) & (lane_numbers() <= last - v * kLanes);
  }
};

// Turns a row's products into scores, and returns the softmax's exponent. Without `Masked`, the row sees the whole
// tile, and no score is capped or biased.
template <bool Masked, class Sum>
OCTAVO_INLINE F32 score_row(TiledRow<Sum> products, float query_scale, const TileScales& scales, int vectors,
                            RowMask mask, F32* scores) {
  F32 top = splat(kMasked);
  OCTAVO_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    if (Masked && v >= vectors) break;
    const F32 product = to_float(products[v]) * scales.keys[v];
    F32 score = mul_add(product, splat(query_scale), scales.value_logs[v]);
    if (Masked && scales.cap) score = soft_cap(product * query_scale, scales.cap) + scales.value_logs[v];
    if (Masked && mask.bias) score = mul_add(load(mask.bias + v * kLanes), splat(kLog2E), score);
    scores[v] = !Masked ? score : mask.seen(v) ? score : splat(2 * kMasked);
    top = max(top, scores[v]);
  }
  return round(max(max_lanes(top), splat(-4e6f)) + (0.5f - kLog2LargestWeight));
}

// Turns its scores into weights, which are zero for tokens that it does not see. Returns the softmax's denominator.
template <bool Masked, class Input>
OCTAVO_INLINE F32 weigh_row(const F32* scores, F32 exponent, const TileScales& scales, int vectors, RowMask mask,
                            Input* weights) {
  F32 denominator{};
  OCTAVO_UNROLL
  for (int v = 0; v < kTileVectors; ++v) {
    if (Masked && v >= vectors) break;
    const F32 weight = exp2<sizeof(Input) == 2>(scores[v] - exponent);  // 16 bits would round a finer one away
    const F32 inverse = !Masked ? scales.value_inverses[v] : mask.seen(v) ? scales.value_inverses[v] : F32{};
    denominator = mul_add(weight, inverse, denominator);
    store_as(weights + v * kLanes / kKernelBlockSize * kTileRows * kKernelBlockSize + v * kLanes % kKernelBlockSize,
             weight);
  }
  return denominator;
}

template <class KvLayout>
class AttentionKernel {
  using Dot = typename KvLayout::Dot;
  using Sum = typename Dot::Sum;

 public:
  AttentionKernel(KvLayout layout, const AttentionLayer& layer, const AttentionStep& step, const AttentionTask& task,
                  float* scratch)
      : layout_(layout),
        layer_(layer),
        step_(step),
        task_(task),
        scratch_(scratch),
        group_(layer.heads / layer.kv_heads),
        prefetcher_(layer, task, layout.kv_block_bytes()) {
    scales_.cap = layer.cap * kLog2E;
  }

  void run(F32* states) {
    const int stride = state_vectors(layout_.size);
    clear_states(states, (task_.end_query - task_.first_query) * group_, layout_.size);
    int turns_left = 0;
    for (const Visit* visit = task_.visits; visit < task_.visits_end; ++visit) turns_left += turns(*visit);
    for (const Visit* visit = task_.visits; visit < task_.visits_end; turns_left -= turns(*visit++)) {
      prefetcher_.begin(visit, turns(*visit), turns_left);
      open(*visit);
      const int end = visit->end_query * group_, height = tile_height(end - visit->first_query * group_);
      for (int row = visit->first_query * group_; row < end; row += height) {
        attend_rows(*visit, row, std::min(height, end - row), states + (row - task_.first_query * group_) * stride);
      }
    }
  }

 private:
  // About how often `attend_rows` advances the prefetcher in this visit: before each product with keys or values, the
  // softmax and the merge.
  int turns(const Visit& visit) const {
    const int per_tile = ceil_div(visit.block_count * kKernelBlockSize, kTileWidth) + layout_.size / kTileWidth + 2;
    return ceil_div((visit.end_query - visit.first_query) * group_, kTileRows) * per_tile;
  }

  void open(const Visit& visit) {
    for (int i = 0; i < kTileBlocks; ++i) {
      std::byte* block = layout_.block(layer_, visit.blocks[std::min(i, visit.block_count - 1)], task_.kv_head);
      auto* values = layout_.values(block);
      if (layout_.latent) {
        values = reinterpret_cast<typename Dot::Stored*>(scratch_) + i * kKernelBlockSize * layout_.size;
        if (i < visit.block_count) keys_as_values(layout_, block, values);
      }
      visited_.at[i] = block;
      visited_.values[i] = reinterpret_cast<std::byte*>(values);
      for (int token = 0; token < kKernelBlockSize; token += kLanes) {
        const int v = (i * kKernelBlockSize + token) / kLanes;
        scales_.keys[v] = load(layout_.key_scales(block) + token);
        scales_.value_logs[v] = load(layout_.value_logs(block) + token);
        scales_.value_inverses[v] = exp2(-scales_.value_logs[v]);
      }
    }
  }

  void attend_rows(const Visit& visit, int first_row, int height, F32* states) {
    const int tile_start = visit.tile * kTileTokens;
    RowMask masks[kTileRows];
    int furthest = 0;
    bool masked = layer_.cap;
    for (int row = 0, query = first_row / group_, member = first_row % group_; row < height; ++row) {
      const Query& own = step_.queries[query];
      const RowMask mask{own.first_visible - tile_start, own.last_visible - tile_start,
                         layer_.tile_bias(task_.kv_head * group_ + member, tile_start - own.position)};
      masks[row] = mask;
      masked |= mask.first > 0 || mask.last < kTileTokens - 1 || mask.bias;
      furthest = std::max(furthest, mask.last);
      if (++member == group_) member = 0, ++query;
    }
    const int block_count = std::min(furthest / kKernelBlockSize + 1, kTileBlocks);

    Sum products[kTileRows * kTileVectors];
    const auto queries = layout_.queries(layer_, step_, task_.kv_head, first_row);
    for (int token = 0; token < block_count * kKernelBlockSize; token += kTileWidth) {
      KeyChunks<Dot> keys;
      for (int v = 0; v < 2; ++v) {
        const int at = token + v * kLanes;
        keys.first[v] = layout_.keys(visited_.at[at / kKernelBlockSize]) + at % kKernelBlockSize * Dot::depth;
      }
      prefetcher_.advance();
      multiply_tile<Dot, KeyChunks<Dot>>(height, keys, queries, {products + token / kLanes * kTileRows, false});
    }

    alignas(64) typename Dot::Input weights[kTileBlocks][kTileRows][kKernelBlockSize];
    F32 exponents[kTileRows], denominators[kTileRows];
    const float* query_scales = layout_.query_scales(layer_, step_, task_.kv_head) + first_row;
    // In two passes, so that no row waits for its own maximum.
    const auto softmax = [&]<bool Masked>() __attribute__((always_inline)) {
      const TileScales scales = scales_;  // a copy, which stays in registers across the stores
      F32 scores[kTileRows][kTileVectors];
      const int vectors = block_count * kKernelBlockSize / kLanes;
      for (int row = 0; row < height; ++row) {
        const TiledRow<Sum> own{products + 2 * row};
        exponents[row] = score_row<Masked>(own, query_scales[row], scales, vectors, masks[row], scores[row]);
      }
      for (int row = 0; row < height; ++row)
        denominators[row] =
            weigh_row<Masked>(scores[row], exponents[row], scales, vectors, masks[row], weights[0][row]);
    };
    prefetcher_.advance();
    masked ? softmax.template operator()<true>() : softmax.template operator()<false>();

    Sum numerators[kTileRows * kMaxHeadSize / kLanes];
    for (int v = 0; v < layout_.size / kLanes; v += 2) {
      const ValueChunks<Dot> values{&visited_, v * kLanes * Dot::depth * sizeof(typename Dot::Stored),
                                    size_t(layout_.size) * Dot::depth};
      prefetcher_.advance();
      multiply_tile<Dot, ValueChunks<Dot>>(height, values, {weights[0][0], kTileRows * kKernelBlockSize, block_count},
                                           {numerators + v * kTileRows, false});
    }
    prefetcher_.advance();
    for (int row = 0; row < height; ++row) {
      merge_state(states + row * state_vectors(layout_.size), exponents[row], denominators[row],
                  TiledRow<Sum>{numerators + 2 * row}, layout_.size / kLanes);
    }
  }

  const KvLayout layout_;
  const AttentionLayer& layer_;
  const AttentionStep& step_;
  const AttentionTask& task_;
  float* const scratch_;
  const int group_;
  KvPrefetcher prefetcher_;
  VisitedBlocks visited_;
  TileScales scales_;
};

inline void attend(const AttentionLayer& layer, const AttentionStep& step, const AttentionTask& task, float* states,
                   float* scratch) {
#ifdef OCTAVO_AMX
  if (layer.format == CacheFormat::bfloat16 && !layer.latent)
    return AmxAttention(layer, step, task).run(reinterpret_cast<F32*>(states));
#endif
  with_kv_layout(layer.format, layer.head_size, layer.latent, [&](auto layout) {
    AttentionKernel(layout, layer, step, task, scratch).run(reinterpret_cast<F32*>(states));
  });
}

}  // namespace octavo::OCTAVO_ISA
