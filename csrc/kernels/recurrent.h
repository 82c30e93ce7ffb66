// Recurrent layers. Both step token by token in float32, so a result does not depend on where its span begins.
#pragma once

#include "kernels/activation.h"
#include "kernels/rows.h"

namespace octavo::OCTAVO_ISA {

// A state is the last taps - 1 inputs, oldest first, each a padded row.
inline void convolve(const ConvLayer& layer, const StateSpan& span, int first, float* scratch) {
  const int width = round_up(layer.channels, kChunk), count = std::min(kConvTaskChannels, width - first);
  const int kept = layer.taps - 1;
  const auto state_row = [&](int slot, int row) { return layer.states + (size_t(slot) * kept + row) * width + first; };
  // The span may overwrite the slot that it starts from.
  const Rows earlier{scratch, kConvTaskChannels};
  for (int row = 0; row < kept; ++row) {
    if (span.read == kNoState) {
      std::memset(earlier[row], 0, count * sizeof(float));
    } else {
      std::memcpy(earlier[row], state_row(span.read, row), count * sizeof(float));
    }
  }
  for (int token = 0; token < span.length; ++token) {
    const float* inputs[kMaxConvTaps];
    for (int tap = 0, at = token - kept; tap <= kept; ++tap, ++at)
      inputs[tap] = at < 0 ? earlier[kept + at] : span.x[at] + first;
    float* out = span.out[token] + first;
    for (int i = 0; i < count; i += kLanes) {
      F32 sum = layer.bias ? load(layer.bias + first + i) : F32{};
      for (int tap = 0; tap <= kept; ++tap)
        sum = mul_add(load(inputs[tap] + i), load(layer.weights + tap * width + first + i), sum);
      store(out + i, layer.activation == Activation::none ? sum : activate(layer.activation, sum));
    }
    for (int row = 0; span.writes[token] != kNoState && row < kept; ++row)
      std::memcpy(state_row(span.writes[token], row), inputs[row + 1], count * sizeof(float));
  }
}

// What one token's step multiplies by.
struct StepFactors {
  float decay, gain, key, query;
};

inline float inverse_length(const float* x, int size) {
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F32 v = lane_numbers() < size - i ? load(x + i) : F32{};
    squares = mul_add(v, v, squares);
  }
  return 1 / sqrtf(sum_lanes(squares)[0] + 1e-6f);
}

inline StepFactors step_factors(const LinearAttentionLayer& layer, int head, const float* gates, const float* q,
                                const float* k) {
  const float gate = gates[head] + layer.dt_bias[head], softplus = gate > 20 ? gate : log1pf(expf(gate));
  const float dt = softplus < layer.dt_min ? layer.dt_min : softplus > layer.dt_max ? layer.dt_max : softplus;
  const float exponent = expf(layer.a_log[head]) * dt;
  const float decay = exponent > 40 ? 0 : expf(-exponent);  // subnormal products can be very slow
  if (layer.skip) return {decay, dt, 1, 1};
  return {decay, 1 / (1 + expf(-gates[layer.value_heads + head])), inverse_length(k, layer.key_size),
          inverse_length(q, layer.key_size) / sqrtf(layer.key_size)};
}

// A head's state lies as [kChunk value dimensions][key dimension][those values]. Value dimensions do not interact, so
// each such block takes all of the span's tokens while it is in the L1 cache.
inline void linear_attention(const LinearAttentionLayer& layer, const StateSpan& span, int head, int first_block,
                             int end_block, float* scratch) {
  constexpr int kVectors = kChunk / kLanes;
  const int size = layer.key_size, block_floats = size * kChunk, blocks = ceil_div(layer.value_size, kChunk);
  const int key_width = layer.key_heads * size, value_width = layer.value_heads * layer.value_size;
  const int key_head = head / (layer.value_heads / layer.key_heads) * size;
  const bool delta = !layer.skip;
  const int q_at = key_head + (delta ? 0 : value_width + key_width),
            k_at = key_head + (delta ? key_width : value_width);
  const int v_at = head * layer.value_size + (delta ? 2 * key_width : 0);

  auto* factors = reinterpret_cast<StepFactors*>(scratch + block_floats);
  for (int token = 0; token < span.length; ++token)
    factors[token] = step_factors(layer, head, span.gates[token], span.x[token] + q_at, span.x[token] + k_at);

  for (int block = first_block; block < end_block; ++block) {
    const auto slot_block = [&](int slot) {
      if (slot == kNoState) return scratch;
      return layer.states + ((size_t(slot) * layer.value_heads + head) * blocks + block) * block_floats;
    };
    const float* from = slot_block(span.read);
    if (span.read == kNoState) std::memset(scratch, 0, block_floats * sizeof(float));
    for (int token = 0; token < span.length; ++token) {
      const float *q = span.x[token] + q_at, *k = span.x[token] + k_at, *v = span.x[token] + v_at + block * kChunk;
      const auto [decay, gain, key, query] = factors[token];
      F32 update[kVectors] = {}, out[kVectors] = {};
      for (int i = 0; delta && i < size; ++i) {
        OCTAVO_UNROLL
        for (int j = 0; j < kVectors; ++j)
          update[j] = mul_add(load(from + i * kChunk + j * kLanes), splat(k[i]), update[j]);
      }
      OCTAVO_UNROLL
      for (int j = 0; j < kVectors; ++j) update[j] = (load(v + j * kLanes) - update[j] * (decay * key)) * (gain * key);

      float* to = slot_block(span.writes[token]);
      const float* next = token ? from : from + block_floats;  // the next block, which is still in memory
      for (int i = 0; i < size; ++i) {
        prefetch_to_l2(next + i * kChunk), prefetch_to_l2(next + i * kChunk + kChunk / 2);
        const F32 key_part = splat(k[i]), query_part = splat(q[i]);
        OCTAVO_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          const F32 state = mul_add(key_part, update[j], load(from + i * kChunk + j * kLanes) * decay);
          store(to + i * kChunk + j * kLanes, state);
          out[j] = mul_add(state, query_part, out[j]);
        }
      }
      from = to;

      float result[kChunk];
      OCTAVO_UNROLL
      for (int j = 0; j < kVectors; ++j)
        store(result + j * kLanes,
              delta ? out[j] * query : mul_add(load(v + j * kLanes), splat(layer.skip[head]), out[j]));
      // The next head's outputs follow, which another thread may be writing.
      std::memcpy(span.out[token] + head * layer.value_size + block * kChunk, result,
                  std::min(kChunk, layer.value_size - block * kChunk) * sizeof(float));
    }
  }
}

}  // namespace octavo::OCTAVO_ISA
