// The state of one query head's online softmax, which both attention kernels keep.
#pragma once

#include "kernels/kv_cache.h"

namespace octavo::OCTAVO_ISA {

constexpr int kTileVectors = kTileTokens / kLanes;
constexpr float kMasked = -1e30f;

// A row's state is this many vectors: an exponent in every lane, the parts of the denominator, then the numerators.
// The exponent is whole, so rescaling never rounds.
constexpr int state_vectors(int padded_size) { return 2 + padded_size / kLanes; }
inline size_t state_floats(int head_size) { return state_vectors(round_up(head_size, kChunk)) * kLanes; }

template <class Row>
OCTAVO_INLINE void merge_state(F32* state, F32 exponent, F32 denominator, Row numerators, size_t count) {
  const F32 larger = max(state[0], exponent);
  const F32 keep = power_of_two(state[0] - larger), gain = power_of_two(exponent - larger);
  state[0] = larger;
  state[1] = mul_add(denominator, gain, state[1] * keep);
  for (size_t i = 0; i < count; i += 2) {
    state[2 + i] = mul_add(to_float(numerators[i]), gain, state[2 + i] * keep);
    state[3 + i] = mul_add(to_float(numerators[i + 1]), gain, state[3 + i] * keep);
  }
}

inline void clear_states(F32* states, int count, int padded_size) {
  for (int row = 0; row < count; ++row) {
    *states++ = splat(kMasked);
    for (int i = 1; i < state_vectors(padded_size); ++i) *states++ = F32{};
  }
}

inline void merge_states(float* total, const float* next, int count, int head_size) {
  const int stride = state_floats(head_size) / kLanes;
  for (int row = 0; row < count; ++row) {
    const F32* from = reinterpret_cast<const F32*>(next) + row * stride;
    merge_state(reinterpret_cast<F32*>(total) + row * stride, from[0], from[1], from + 2, stride - 2);
  }
}

inline void write_states(const AttentionLayer& layer, const AttentionStep& step, const AttentionTask& task,
                         const float* states) {
  const int group = layer.heads / layer.kv_heads, size = layer.value_size();
  for (int query = task.first_query; query < task.end_query; ++query) {
    float* out = step.out[step.queries[query].row] + task.kv_head * group * size;
    for (int member = 0; member < group; ++member, out += size, states += state_floats(layer.head_size)) {
      const float sink = layer.sinks ? exp2f(layer.sinks[task.kv_head * group + member] * kLog2E - states[0]) : 0;
      const float factor = 1 / (sum_lanes(load(states + kLanes))[0] + sink);
      const float* numerators = states + 2 * kLanes + layer.head_size - size;
      int i = 0;
      for (; i + kLanes <= size; i += kLanes) store(out + i, load(numerators + i) * factor);
      for (; i < size; ++i) out[i] = numerators[i] * factor;
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
