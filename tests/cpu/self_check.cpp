// Runs two small layers and the sampler on every build of the kernels that this processor has, with no Python, so that
// it can run under an emulator or a sanitizer. Each build is compared with plain double-precision loops, and with
// itself, bit for bit, on other chunks and threads.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdio>
#include <deque>
#include <numeric>
#include <random>

#include "program.h"

using namespace octavo;

namespace {

// The first matmul is wide enough for several blocks of AMX. The second is too narrow for it in the integer formats.
constexpr int kTokens = 290, kWidth = 1152, kHeads = 3, kHeadSize = 32, kAttended = kHeads * kHeadSize;
constexpr int kQkv = (kHeads + 2) * kHeadSize, kOutputs = 70, kStride = kWidth,
              kBlocks = ceil_div(kTokens, kKernelBlockSize);
using Table = std::vector<double>;

std::vector<float> random_values(int count, float deviation) {
  static std::mt19937 generator(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(count);
  for (float& value : values) value = normal(generator);
  return values;
}

const auto embedding = random_values(kTokens * kWidth, 3), qkv_weights = random_values(kQkv * kWidth, 0.029f),
           gate_weights = random_values(kOutputs * kAttended, 0.3f),
           up_weights = random_values(kOutputs * kAttended, 0.1f), frequencies = random_values(kHeadSize / 2, 0.1f);

Table times(const Table& x, const std::vector<float>& weights, int outputs) {
  const int width = weights.size() / outputs;
  Table y(kTokens * outputs);
  for (int i = 0; i < kTokens * outputs; ++i) {
    y[i] =
        std::inner_product(&x[i / outputs * width], &x[i / outputs * width] + width, &weights[i % outputs * width], 0.);
  }
  return y;
}

// With `latent`, a key is its own value.
Table expected_outputs(bool latent) {
  Table x(embedding.begin(), embedding.end());
  for (double* row = x.data(); row < x.data() + x.size(); row += kWidth) {
    const double scale = 1 / std::sqrt(std::inner_product(row, row + kWidth, row, 0.) / kWidth);
    for (int i = 0; i < kWidth; ++i) row[i] *= scale;
  }
  Table qkv = times(x, qkv_weights, kQkv), attended(kTokens * kAttended);
  for (int token = 0; token < kTokens; ++token) {
    for (int pair = 0; pair < (kHeads + 1) * kHeadSize / 2; ++pair) {
      const int i = pair % (kHeadSize / 2);
      double &a = qkv[token * kQkv + 2 * (pair - i) + i], &b = (&a)[kHeadSize / 2], angle = token * frequencies[i];
      std::tie(a, b) = std::pair(a * std::cos(angle) - b * std::sin(angle), b * std::cos(angle) + a * std::sin(angle));
    }
    for (int head = 0; head < kHeads; ++head) {
      const double* query = &qkv[token * kQkv + head * kHeadSize];
      double total = 0, *out = &attended[token * kAttended + head * kHeadSize];
      for (int seen = 0; seen <= token; ++seen) {
        const double* key = &qkv[seen * kQkv + kHeads * kHeadSize];
        const double weight = std::exp(0.2 * std::inner_product(query, query + kHeadSize, key, 0.));
        total += weight;
        for (int i = 0; i < kHeadSize; ++i) out[i] += weight * key[(latent ? 0 : kHeadSize) + i];
      }
      for (int i = 0; i < kHeadSize; ++i) out[i] /= total;
    }
  }
  Table out = times(attended, gate_weights, kOutputs), up = times(attended, up_weights, kOutputs);
  for (size_t i = 0; i < out.size(); ++i) out[i] *= up[i] / (1 + std::exp(-out[i]));
  return out;
}

struct Case {
  WeightFormat format;
  CacheFormat cache;
  double tolerance;
  int fp4_group = 0;
  bool latent = false;
};

// Returns the group's word. Its scale is a power of two, which suits both MXFP4 and NVFP4.
int32_t fp4_codes(std::span<const float> weights, uint8_t* codes) {
  constexpr float kValues[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  const float scale = std::exp2(std::ceil(std::log2(std::abs(*std::ranges::max_element(weights, {}, fabsf)) / 6)));
  for (const float weight : weights) {
    const auto miss = [&](float value) { return std::abs(value * scale - std::abs(weight)); };
    *codes++ = std::ranges::min_element(kValues, {}, miss) - kValues + 8 * (weight < 0);
  }
  return std::bit_cast<int32_t>(scale);
}

// Runs kTokens tokens of one sequence, `chunk` at a time.
Table run(Program& program, Buffer out, int width, int chunk, bool recurrent) {
  std::vector<int32_t> counting(kTokens);
  std::iota(counting.begin(), counting.end(), 0);
  Table result;
  for (int32_t start = 0; start < kTokens; start += chunk) {
    const int32_t length = std::min(chunk, kTokens - start), read = start ? 0 : kNoState;
    ForwardBatch batch{{&counting[start], size_t(length)}, {&start, 1}, {&length, 1}, {}, counting.data(), kBlocks, 0};
    std::vector<int32_t> writes(length, kNoState);
    writes.back() = 0;
    if (recurrent) batch.state_reads = {&read, 1}, batch.state_writes = writes;
    program.run(batch);
    for (int row = 0; row < length; ++row) result.insert(result.end(), out.rows[row], out.rows[row] + width);
  }
  return result;
}

Table outputs(const char* isa, const Case& given, int threads, int chunk) {
  const WeightFormat format = given.format;
  Runtime runtime(isa, threads);
  std::deque<Memory> memory;
  const auto buffer = [&] {
    return Buffer{{memory.emplace_back(kTokens * kStride * 4).data<float>(), kStride}, kTokens};
  };
  const std::vector<float> ones(kWidth, 1);
  const auto source = [&](const std::vector<float>& weights, int rows) {
    const int width = weights.size() / rows, group = given.fp4_group ? given.fp4_group : width % 64 ? kUnit : 64;
    if (!is_coded(format)) return Source{weights.data(), Type::float32, rows, width};
    const int zero = format == WeightFormat::grouped4 ? 8 : format == WeightFormat::grouped6 ? 32 : 128;
    auto* codes = memory.emplace_back(weights.size()).data<uint8_t>();
    auto* words = memory.emplace_back(weights.size()).data<int32_t>();
    for (size_t first = 0; first < weights.size(); first += group) {
      if (given.fp4_group) {
        words[first / group] = fp4_codes({&weights[first], size_t(group)}, codes + first);
        continue;
      }
      const float largest = std::abs(*std::ranges::max_element(&weights[first], &weights[first] + group, {}, fabsf));
      const int32_t scale = std::bit_cast<int32_t>(largest / (zero - 1)) & ~0x1fff;
      words[first / group] = scale | zero * 32;
      for (size_t i = first; i < first + group; ++i)
        codes[i] = zero + std::lround(weights[i] / std::bit_cast<float>(scale));
    }
    return Source{codes, given.fp4_group ? Type::e2m1 : Type::codes, rows, width, words, group};
  };
  const auto packed = [&](const std::vector<float>& weights, const std::vector<float>* up, int rows) {
    const Source first = source(weights, rows), second = up ? source(*up, rows) : first;
    Matrix matrix{nullptr, format, rows, first.columns, up != nullptr, nullptr, first.group};
    if (up) matrix.activation = Activation::silu;
    matrix.panels =
        memory.emplace_back(runtime.kernels.panel_count(matrix) * runtime.kernels.panel_bytes(matrix)).data();
    runtime.pack(matrix, first, up ? &second : nullptr, ones.data());
    return matrix;
  };
  const Buffer x = buffer(), cos_sin = buffer();
  std::byte* kv_blocks =
      memory.emplace_back(kBlocks * runtime.kernels.kv_block_bytes(given.cache, kHeadSize, given.latent)).data();
  Program program(runtime, kKernelBlockSize, kBlocks);
  program.embed(x, {embedding.data(), Type::float32, kTokens, kWidth});
  program.cos_sin(cos_sin, frequencies, 1);
  program.linear(x, x, {ones.data(), true, 0}, {packed(qkv_weights, nullptr, kQkv)}, {});
  AttentionLayer attention{given.cache, kv_blocks, kHeads, 1, kHeadSize, kHeadSize / 2, 0.2f, kTokens};
  attention.latent = given.latent ? kHeadSize : 0;
  program.attention(x, x, cos_sin, attention);
  program.linear(x, x, {ones.data(), false, 0}, {packed(gate_weights, &up_weights, kOutputs)}, {});
  return run(program, x, kOutputs, chunk, false);
}

// A matmul whose inputs fit one block of AMX, which then keeps its sums in a ring. 96 rows go round it, in whole tiles.
constexpr int kNarrowWidth = 128, kRingRows = 96;
const auto narrow_embedding = random_values(kTokens * kNarrowWidth, 1),
           narrow_weights = random_values(kQkv * kNarrowWidth, 0.1f);

Table narrow_outputs(const char* isa, WeightFormat format, int chunk) {
  Runtime runtime(isa, 1);
  const std::vector<float> ones(kNarrowWidth, 1);
  Matrix matrix{nullptr, format, kQkv, kNarrowWidth};
  Memory rows(kTokens * kStride * 4), panels(runtime.kernels.panel_count(matrix) * runtime.kernels.panel_bytes(matrix));
  matrix.panels = panels.data();
  runtime.pack(matrix, {narrow_weights.data(), Type::float32, kQkv, kNarrowWidth}, nullptr, ones.data());
  const Buffer x{{rows.data<float>(), kStride}, kTokens};
  Program program(runtime, kKernelBlockSize, kBlocks);
  program.embed(x, {narrow_embedding.data(), Type::float32, kTokens, kNarrowWidth});
  program.linear(x, x, {ones.data(), false, 0}, {matrix}, {});
  return run(program, x, kQkv, chunk, false);
}

// A convolution and a gated delta rule, on the embedding's first columns. Two value heads share a key head.
constexpr int kKeySize = 20, kValueSize = 44, kChannels = 2 * kKeySize + 2 * kValueSize, kTaps = 3;
const auto conv_weights = random_values(kTaps * kChannels, 0.3f);
const float a_log[] = {-3, -2}, dt_bias[] = {-1, 0.5f};

Table expected_recurrent_outputs() {
  Table out, state(2 * kValueSize * kKeySize), x(kChannels);
  for (int token = 0; token < kTokens; ++token) {
    for (int i = 0; i < kChannels; ++i) {
      x[i] = 0;
      for (int back = 0; back < std::min(kTaps, token + 1); ++back)
        x[i] += embedding[(token - back) * kWidth + i] * conv_weights[(kTaps - 1 - back) * kChannels + i];
    }
    double *q = &x[0], *k = &x[kKeySize];
    for (double* head : {q, k}) {
      const double length = std::sqrt(std::inner_product(head, head + kKeySize, head, 1e-6));
      for (int i = 0; i < kKeySize; ++i) head[i] /= length;
    }
    const float* gates = &embedding[token * kWidth];
    for (int column = 0; column < 2 * kValueSize; ++column) {
      const int head = column / kValueSize;
      double* s = &state[column * kKeySize];
      for (int i = 0; i < kKeySize; ++i)
        s[i] *= std::pow(1 + std::exp(gates[head] + dt_bias[head]), -std::exp(a_log[head]));
      const double update =
          (x[2 * kKeySize + column] - std::inner_product(s, s + kKeySize, k, 0.)) / (1 + std::exp(-gates[2 + head]));
      for (int i = 0; i < kKeySize; ++i) s[i] += k[i] * update;
      out.push_back(std::inner_product(s, s + kKeySize, q, 0.) / std::sqrt(kKeySize));
    }
  }
  return out;
}

Table recurrent_outputs(const char* isa, int threads, int chunk) {
  Runtime runtime(isa, threads);
  std::vector<float> rows(3 * kTokens * kStride);
  const auto buffer = [&](int index) { return Buffer{{&rows[index * kTokens * kStride], kStride}, kTokens}; };
  ConvLayer conv{nullptr, kChannels, kTaps, conv_weights.data(), nullptr, Activation::none};
  LinearAttentionLayer delta{nullptr, 1, 2, kKeySize, kValueSize, a_log, dt_bias, nullptr, 0, INFINITY};
  std::vector<float> conv_state(conv.state_floats()), delta_state(delta.state_floats());
  conv.states = conv_state.data(), delta.states = delta_state.data();
  Program program(runtime, kKernelBlockSize, kBlocks, 1, 1);
  program.embed(buffer(0), {embedding.data(), Type::float32, kTokens, kWidth});
  program.convolve(buffer(1), buffer(0), conv);
  program.linear_attention(buffer(2), buffer(1), buffer(0), delta);
  return run(program, buffer(2), 2 * kValueSize, chunk, true);
}

bool agrees(const char* isa, const Table& whole, const Table& chunked, const Table& expected, double tolerance) {
  double miss = 0, size = 0;
  for (size_t i = 0; i < whole.size(); ++i)
    miss += std::pow(whole[i] - expected[i], 2), size += std::pow(expected[i], 2);
  std::fprintf(stderr, "%s: error %.2g, invariant %d\n", isa, std::sqrt(miss / size), whole == chunked);
  return whole == chunked && std::sqrt(miss / size) < tolerance;
}

// Logits fall by 1 from token 900 on, so top-k 3 and top-p 0.8 leave two tokens, at odds of e to 1.
bool samples_rightly(const char* isa) {
  constexpr int kVocabulary = 1000, kDraws = 1000;
  Runtime runtime(isa, 1);
  std::vector<float> logits(1024), top_logprobs(3);
  std::vector<int32_t> top_ids(3), counts(kVocabulary);
  std::vector<uint32_t> mask(32, ~0u);
  mask[0] = ~2u;
  int32_t token, rank;
  float logprob;
  for (int position = 0; position < kDraws; ++position) {
    for (int i = 0; i < kVocabulary; ++i) logits[i] = i == 1 ? 50 : -((i + 100) % kVocabulary);
    const SamplingRow params{1, 0.8f, 0, 3, position, kNoToken, 3, 7, nullptr, nullptr, mask.data()};
    const SampledRow output{&token, &logprob, &rank, top_ids.data(), top_logprobs.data()};
    runtime.sample({logits.data(), logits.size()}, kVocabulary, {&params, 1}, {&output, 1});
    if (rank != token - 899 || std::abs(logprob + (token - 900) - std::log1p(-1 / M_E)) > 1e-5) return false;
    ++counts[token];
  }
  return top_ids == std::vector{900, 901, 902} && counts[900] + counts[901] == kDraws &&
         std::abs(counts[900] - 731) < 50;
}

}  // namespace

int main() {
  const Table expected[] = {expected_outputs(false), expected_outputs(true)};
  const Table narrow = times({narrow_embedding.begin(), narrow_embedding.end()}, narrow_weights, kQkv);
  const Case cases[] = {{WeightFormat::float32, CacheFormat::float32, 1e-5},
                        {WeightFormat::bfloat16, CacheFormat::bfloat16, 0.01},
                        {WeightFormat::int8, CacheFormat::int16, 0.03},
                        {WeightFormat::int8, CacheFormat::int8, 0.035},
                        {WeightFormat::int4, CacheFormat::int16, 0.25},
                        {WeightFormat::grouped4, CacheFormat::int16, 0.25},
                        {WeightFormat::grouped6, CacheFormat::int16, 0.06},
                        {WeightFormat::grouped8, CacheFormat::int16, 0.02},
                        {WeightFormat::e2m1, CacheFormat::int16, 0.35, kMxfp4Group},
                        {WeightFormat::e2m1, CacheFormat::int8, 0.35, kNvfp4Group, true},
                        {WeightFormat::bfloat16, CacheFormat::bfloat16, 0.01, 0, true}};
  int failures = 0;
  for (const Kernels* kernels : usable_kernels()) {
    const char* isa = kernels->name;
    bool good = samples_rightly(isa);
    for (const Case& each : cases)
      good &=
          agrees(isa, outputs(isa, each, 1, kTokens), outputs(isa, each, 3, 13), expected[each.latent], each.tolerance);
    for (const auto& [format, tolerance] : {std::pair(WeightFormat::int8, 0.03), std::pair(WeightFormat::int4, 0.15)})
      good &= agrees(isa, narrow_outputs(isa, format, kRingRows), narrow_outputs(isa, format, 1), narrow, tolerance);
    good &= agrees(isa, recurrent_outputs(isa, 1, kTokens), recurrent_outputs(isa, 3, 13), expected_recurrent_outputs(),
                   1e-5);
    std::printf("%s %s\n", kernels->name, good ? "ok" : "FAILED");
    failures += !good;
  }
  return failures;
}
