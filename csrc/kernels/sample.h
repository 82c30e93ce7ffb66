// From one row of logits to a token, without sorting the vocabulary.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace octavo::OCTAVO_ISA {

constexpr int kMassBlock = 256;  // tokens whose weights are summed together

// A row, padded with minus infinity (or, as weights, with zeros) to a multiple of kChunk.
struct Logits {
  float* data;
  int count, padded;
};

struct Argmax {
  int token;  // kNoToken if the row holds NaN or infinity, or allows nothing
  float logit;
};

inline Argmax argmax(Logits logits) {
  F32 top[2] = {splat(-INFINITY), splat(-INFINITY)};
  I32 where[2] = {}, invalid = {};
  for (int i = 0; i < logits.padded; i += 2 * kLanes) {
    OCTAVO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const F32 x = load(logits.data + i + half * kLanes);
      invalid |= x != x;
      where[half] = x > top[half] ? splat(i + half * kLanes) : where[half];
      top[half] = max(x, top[half]);
    }
  }
  Argmax best{logits.padded, max_lanes(max(top[0], top[1]))[0]};
  if (any(invalid) || __builtin_isinf(best.logit)) return {kNoToken, NAN};
  for (int i = 0; i < 2 * kLanes; ++i) {
    const int half = i / kLanes, lane = i % kLanes;
    if (top[half][lane] == best.logit) best.token = std::min(best.token, where[half][lane] + lane);
  }
  return best;
}

// Keys order as their logits do, and put the lower id first on a tie.
inline uint64_t key_of(float logit, int token) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, logit + 0.f);
  return uint64_t(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | uint32_t(~token);
}
inline int token_of(uint64_t key) { return ~uint32_t(key); }

// Leaves the `keep` most likely tokens in `keys`, in linear time: few logits beat the least of those kept so far.
inline void select_top(Logits logits, int keep, uint64_t* keys, bool sorted) {
  int count = 0, i = 0;
  for (; i < round_up(keep, kLanes); ++i) {
    if (i < logits.count) keys[count++] = key_of(logits.data[i], i);
  }
  float least = -INFINITY;
  for (; i < logits.padded; i += kLanes) {
    if (!any(load(logits.data + i) > least)) continue;
    for (int token = i; token < i + kLanes; ++token) {
      if (logits.data[token] > least) keys[count++] = key_of(logits.data[token], token);
    }
    if (count >= 2 * keep + 64) {
      keep_largest(keys, std::exchange(count, keep), keep, false);
      least = logits.data[token_of(keys[keep - 1])];
    }
  }
  keep_largest(keys, count, keep, sorted);
}

// SplitMix64 of the seed and the position.
inline uint64_t noise_key(uint64_t seed, int position) {
  const auto mix = [](uint64_t z) {
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  };
  return mix(mix(seed) + (uint64_t(position) + 1) * 0x9e3779b97f4a7c15);
}

// A number in (0, 1] for each of the tokens from `first` on. Small ones keep 31 bits, since those decide a race.
OCTAVO_INLINE F32 uniform(uint64_t key, int first) {
  typedef uint32_t Words __attribute__((vector_size(sizeof(I32))));
  Words z = Words(lane_numbers() + first) + uint32_t(key);
  z = (z ^ z >> 16) * 0x21f0aaad;
  z = (z ^ z >> 15 ^ uint32_t(key >> 32)) * 0x735a2d97;
  z = (z ^ z >> 15) * 0x21f0aaad;
  return (to_float(I32((z ^ z >> 16) >> 1)) + 0.5f) * 0x1p-31f;
}

// The total of the weights above `floor`.
inline double mass_above(Logits weights, float floor) {
  double total = 0;
  for (int first = 0; first < weights.padded; first += kMassBlock) {
    F32 sum{};
    for (int i = first; i < std::min(first + kMassBlock, weights.padded); i += kLanes) {
      const F32 weight = load(weights.data + i);
      sum += weight > floor ? weight : F32{};
    }
    total += sum_lanes(sum)[0];
  }
  return total;
}

// The Gumbel-max trick: the token above `floor` with the largest weight / -ln(1 - u). Each token has its own noise, so
// a drafter with the same key mostly picks the same token. -ln(1 - u) is at least u, so few logarithms are needed.
inline int race(Logits weights, int top_token, float floor, uint64_t key) {
  const auto score = [&](int token, float u) { return weights.data[token] / -log1pf(-std::min(u, 1 - 0x1p-24f)); };
  int winner = top_token;
  float best = score(top_token, uniform(key, top_token)[0]);
  for (int i = 0; i < weights.padded; i += kLanes) {
    const F32 weight = load(weights.data + i), u = uniform(key, i);
    if (!any((weight > floor) & (weight > u * best))) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (weight[lane] <= floor || weight[lane] <= u[lane] * best) continue;
      if (const float own = score(i + lane, u[lane]); own > best) best = own, winner = i + lane;
    }
  }
  return winner;
}

// Top-p by rejection: keep the winner if the more likely tokens weigh less than top_p. Otherwise only those can be in
// the nucleus, so race again among them. That takes 1 / top_p rounds or fewer on average.
inline int sample_token(Logits logits, Argmax top, const SamplingRow& params, Logits weights, uint64_t* keys) {
  const float inverse_temperature = kLog2E / params.temperature;
  for (int i = 0; i < logits.padded; i += kLanes) {
    store(weights.data + i, exp2((load(logits.data + i) - top.logit) * inverse_temperature));
  }
  float least = params.min_p;
  if (params.top_k > 0 && params.top_k < logits.count) {
    select_top(logits, params.top_k, keys, false);
    least = std::max(least, weights.data[token_of(keys[params.top_k - 1])]);
  }
  float floor = nextafterf(std::min(least, 1.f), 0);
  const uint64_t key = noise_key(params.seed, params.position);
  if (params.top_p >= 1) return race(weights, top.token, floor, key);
  const double nucleus = params.top_p * mass_above(weights, floor);
  while (true) {
    const int token = race(weights, top.token, floor, key);
    const double mass = mass_above(weights, floor = weights.data[token]);
    if (mass < nucleus || mass == 0) return token;
  }
}

// Whisper's rule: if the timestamps together are likelier than any other token, the others are banned.
inline void prefer_timestamps(Logits logits, int first_timestamp) {
  float top = -INFINITY, total = 0;
  for (int i = 0; i < first_timestamp; ++i) top = logits.data[i] > top ? logits.data[i] : top;
  for (int i = first_timestamp; i < logits.count; ++i) total += expf(logits.data[i] - top);
  for (int i = 0; total > 1 && i < first_timestamp; ++i) logits.data[i] = -INFINITY;
}

inline void write_logprobs(Logits logits, float top, int token, int top_count, const SampledRow& output,
                           uint64_t* keys) {
  double total = 0;
  I32 more_likely{};
  for (int first = 0; first < logits.padded; first += kMassBlock) {
    F32 sum{};
    for (int i = first; i < std::min(first + kMassBlock, logits.padded); i += kLanes) {
      sum += exp2((load(logits.data + i) - top) * kLog2E);
      more_likely -= load(logits.data + i) > logits.data[token];
    }
    total += sum_lanes(sum)[0];
  }
  const float log_total = log(total);
  *output.logprob = logits.data[token] - top - log_total;
  *output.rank = 1 + sum_lanes(more_likely)[0];
  if (top_count) select_top(logits, top_count, keys, true);
  for (int i = 0; i < top_count; ++i) {
    output.top_ids[i] = token_of(keys[i]);
    output.top_logprobs[i] = logits.data[token_of(keys[i])] - top - log_total;
  }
}

inline size_t sample_scratch(int vocabulary) { return 4 * size_t(round_up(vocabulary, kChunk)); }

inline void sample(float* row, int vocabulary, const SamplingRow& params, const SampledRow& output, float* scratch) {
  const int padded = round_up(vocabulary, kChunk);
  const Logits raw{row, vocabulary, padded}, weights{scratch, vocabulary, padded};
  auto* keys = reinterpret_cast<uint64_t*>(scratch + 2 * padded);
  for (int i = vocabulary; i < padded; ++i) row[i] = -INFINITY;
  for (int i = 0; params.mask && i < padded; i += kLanes) {
    const I32 allowed = splat(int32_t(params.mask[i / 32] >> i % 32)) >> lane_numbers() & 1;
    store(row + i, allowed ? load(row + i) : splat(-INFINITY));
  }

  Logits adjusted = raw;
  if ((params.biases || params.first_timestamp || params.penalties != params.penalties_end) && params.logprobs >= 0) {
    adjusted.data = static_cast<float*>(std::memcpy(scratch + padded, row, padded * sizeof(float)));
  }
  if (params.biases) {
    int i = 0;
    for (; i + kLanes <= vocabulary; i += kLanes)
      store(adjusted.data + i, load(adjusted.data + i) + load(params.biases + i));
    for (; i < vocabulary; ++i) adjusted.data[i] += params.biases[i];
  }
  for (const TokenPenalty* entry = params.penalties; entry != params.penalties_end; ++entry) {
    const float logit = adjusted.data[entry->token] + entry->bias;
    const float changed = (logit > 0 ? logit / entry->repetition : logit * entry->repetition) - entry->penalty;
    adjusted.data[entry->token] = changed > 3e38f ? 3e38f : changed;  // a tiny repetition penalty can overflow
  }
  if (params.first_timestamp) prefer_timestamps(adjusted, params.first_timestamp);

  const Argmax best = argmax(adjusted);
  if (best.token == kNoToken || params.forced_token != kNoToken) {
    *output.token = best.token == kNoToken ? kNoToken : params.forced_token;
  } else {
    *output.token = params.temperature > 1e-30f ? sample_token(adjusted, best, params, weights, keys) : best.token;
  }
  if (params.logprobs >= 0 && *output.token != kNoToken) {
    write_logprobs(raw, adjusted.data == row ? best.logit : argmax(raw).logit, *output.token, params.logprobs, output,
                   keys);
  }
}

}  // namespace octavo::OCTAVO_ISA
