// What the kernels take, and the table through which one instruction set's build of them is called.
// Each entry does one task of a parallel loop, and no result depends on how the work was cut into tasks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>

namespace octavo {

enum class Type { float32, float16, bfloat16, codes, e4m3, e2m1 };  // of a checkpoint's tensor
// See kernels/panels.h. The last five hold a quantized checkpoint's own codes.
enum class WeightFormat { float32, bfloat16, int8, int4, grouped4, grouped6, grouped8, e4m3, e2m1 };
enum class CacheFormat { float32, bfloat16, int16, int8 };                                // see kernels/kv_cache.h
enum class Activation { none, silu, gelu_tanh, gelu, tanh, sigmoid, relu2, swiglu_oai };  // as in Python's

constexpr int kChunk = 32;      // inputs that the inner loops take at a time; widths are padded to it
constexpr int kUnit = 16;       // inputs in the smallest group that shares a scale
constexpr int kMaxGroup = 128;  // and in the largest, whose sums still fit in 32 bits
constexpr int kMxfp4Group = 32, kNvfp4Group = 16;
constexpr int kMaxTaskRows = 512;  // in one task of a matmul
constexpr int kMaxStreams = 4;     // see MatmulTask
// The kernels see a KV block of any size as kernel blocks of this many tokens.
constexpr int kKernelBlockSize = 16;
constexpr int kTileBlocks = 4;    // attention takes one step of its online softmax for this many kernel blocks ...
constexpr int kSegmentTiles = 4;  // ... and starts afresh after this many tiles, so that threads can split there
constexpr int kTileTokens = kTileBlocks * kKernelBlockSize;
constexpr int kMaxHeadSize = 576;
constexpr int kMaxConvTaps = 8, kConvTaskChannels = 512;
constexpr int kMaxSlices = 3, kMaxLoraRank = 512;  // see LoraWeights
constexpr int kNoToken = -1, kNoState = -1;
constexpr size_t kOverread = 2048;  // bytes that an AMX tile may read past the last row of its inputs

constexpr bool is_rotated(WeightFormat format) { return format == WeightFormat::int8 || format == WeightFormat::int4; }
constexpr bool is_coded(WeightFormat format) { return format >= WeightFormat::grouped4; }
constexpr bool is_grouped(WeightFormat format) { return is_coded(format) && format < WeightFormat::e4m3; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// A checkpoint's matrix, row-major. Quantized values take a byte each, and each `group` of them has one of the `words`,
// which packs its scale and zero point.
struct Source {
  const void* data;
  Type type;
  int rows, columns;
  const int32_t* words = nullptr;
  int group = 0;
  float scale = 1;  // of the whole matrix, in e2m1
};

// One row for each token. The stride leaves room to read and write up to a multiple of kChunk.
struct Rows {
  float* data;
  size_t stride;
  float* operator[](size_t row) const { return data + row * stride; }
};

// Packed weights. A gated matrix holds a gate and an up projection, and gives activation(gate) * up.
struct Matrix {
  std::byte* panels;
  WeightFormat format;
  int outputs, inputs;
  bool gated;
  const float* bias;               // or null; padded like a row. If gated, the up bias follows
  int group = 0;                   // inputs that share a scale, in the coded formats
  const int32_t* order = nullptr;  // which input each column takes, if not its own
  Activation activation = Activation::none;
  float cap = 0;  // soft cap: if not 0, an output y becomes cap * tanh(y / cap)
};

// What is best differs between processors, so it is measured on each. None of it changes a result.
struct Tuning {
  int streams = kMaxStreams;  // panels that a thread reads at once, with few rows
  int ahead = 2048;           // bytes that it then prefetches, in all its streams together
  int block_streams = 4;      // places that it prefetches at once with more rows; a power of two
  int tile_rows = 12;         // the most in a register tile, if the instruction set has room for them
  int streamed_rows = 12;     // the most for which 8-bit weights are read as streams, if one tile holds them
};

// A matmul's left side, in the form that the weights' format multiplies.
struct Inputs {
  WeightFormat format;
  int rows, width, group;
  const int32_t* order;
  std::byte* values;
  float* scales;     // for each row
  int32_t* offsets;  // for each row: what storing the weights unsigned adds to its sums
  float* sums;       // for each row and group: the sum of its values
  Tuning tuning{};
};

// What is fused before a matmul: an RMSNorm, and a scale for each column.
struct Prologue {
  const float* multipliers;  // for each column, padded with zeros
  bool normalize;            // to a root mean square of 1, first
  float epsilon;
};

// RMSNorm or, with a bias, LayerNorm. The vectors are padded with zeros.
struct Norm {
  const float *weight, *bias;
  float epsilon;
};

// One LoRA adapter's A and B for a linear op. A slice is one of the op's matrices, or the gate or up half of one.
struct LoraWeights {
  bool exact;                          // in float32, and not in 8 bits
  int rank, slices;                    // the rank is padded to a multiple of kUnit
  const float* weight;                 // of the op's norm, if it has one
  const std::byte *a, *b[kMaxSlices];  // see kernels/lora.h; null where nothing is added
};

// A row after LoRA's shrink.
struct LoraRow {
  const LoraWeights* adapter;  // or null
  float* values;               // `rank` floats for each slice
  float scale;
};

// Where a matmul's outputs go, and what is added to them.
struct Results {
  Rows out, residual;
  const LoraRow* lora_row = nullptr;  // for each row
  int first_slice = 0;
};

// How a matmul's rows may be cut into tasks.
struct RowTiling {
  int height;     // a task begins at a multiple of this
  int max_rows;   // in a task
  bool streamed;  // the rows are so few that memory is the limit, and a task may take several panels
};

struct MatmulTask {
  int panel, first_row, end_row;
  int panels = 1, stride = 0;  // if streamed: several, this far apart
};

struct AttentionLayer {
  CacheFormat format;
  std::byte* kv_cache;             // [kernel block][KV head]
  int heads, kv_heads, head_size;  // with GQA, several heads share a KV head
  int rotary_pairs;
  float scale;
  int window;
  float cap = 0;                  // of the scores, as in Matrix
  Norm query_norm{}, key_norm{};  // of each head before rope, if they have a weight
  bool causal = true;             // or else a query sees its whole span, as far as the window goes
  int cache_group = 0;
  int latent = 0;                        // with MLA, no values are stored: they are the keys' last so many dimensions
  bool shares_kv = false;                // the input holds only queries
  Norm value_norm{};                     // like `key_norm`
  const float* sinks = nullptr;          // or a logit for each head
  int first_key = 0, end_key = 1 << 30;  // no other positions are seen
  bool bidirectional_media = false;      // whether it follows ForwardBatch::last_visible
  // Or [head][distance from the query to the key], with 0 in the middle and kTileTokens repeated entries at each end.
  const float* position_bias = nullptr;
  int bias_width = 0;

  // The biases of a tile's keys, the first of which is this far from the query.
  const float* tile_bias(int head, int distance) const {
    const int first = bias_width / 2 + distance, last = bias_width - kTileTokens;
    return position_bias ? position_bias + head * bias_width + (first < 0 ? 0 : first > last ? last : first) : nullptr;
  }

  int value_size() const { return latent ? latent : head_size; }
};

// A token of the step, in the order that attention takes them.
struct Query {
  int row, position, kv_block;
  int first_visible, last_visible;  // the positions that it sees
};

// A run of queries that read the same KV blocks in one tile.
struct Visit {
  int tile, first_query, end_query;
  int block_count, blocks[kTileBlocks];
};

struct AttentionStep {
  const Query* queries;
  int query_count;
  Rows qkv, out;
  Rows cos_sin;         // for each row: cosines, sines, and then a factor for its queries
  std::byte* prepared;  // the queries, rotated and scaled
  float* query_scales;
};

// Some queries, one KV head, and all or part of what they see.
struct AttentionTask {
  int first_query, end_query, kv_head;
  const Visit *visits, *visits_end;
  const Visit* next_visit;  // what the thread is likely to read afterwards
  int next_kv_head;
};

// One sequence's tokens in a recurrent layer. The rows begin at its first.
struct StateSpan {
  Rows x, gates, out;
  int length;
  int read;               // the state slot that it starts from, or kNoState for zeros
  const int32_t* writes;  // for each token: the slot that gets the state after it, or kNoState
};

struct ConvLayer {
  float* states;  // [slot]; see kernels/recurrent.h
  int channels, taps;
  const float *weights, *bias;  // [tap][padded channels]; the bias may be null
  Activation activation;

  size_t state_floats() const { return size_t(taps - 1) * round_up(channels, kChunk); }
};

// Python's GatedDeltaRule or, with `skip`, its SelectiveScan.
struct LinearAttentionLayer {
  float* states;
  int key_heads, value_heads, key_size, value_size;
  const float *a_log, *dt_bias, *skip;  // for each value head
  float dt_min, dt_max;

  size_t state_floats() const { return size_t(value_heads) * key_size * round_up(value_size, kChunk); }
};

struct TokenPenalty {
  int token;
  float bias, repetition, penalty;
};

// How to sample one row. Python's SamplingMetadata explains the fields.
struct SamplingRow {
  float temperature, top_p, min_p;
  int top_k, position, forced_token, logprobs;
  uint64_t seed;
  const TokenPenalty *penalties, *penalties_end;
  const uint32_t* mask;           // or null
  const float* biases = nullptr;  // or one for each token
  int first_timestamp = 0;
};

struct SampledRow {
  int32_t* token;
  float* logprob;
  int32_t* rank;
  int32_t* top_ids;
  float* top_logprobs;
};

struct Kernels {
  const char* name;

  int (*panel_count)(const Matrix&);
  size_t (*panel_bytes)(const Matrix&);
  // `up` is null unless the matrix is gated. Columns are multiplied by `multipliers` first.
  void (*pack_panel)(const Matrix&, int panel, const Source&, const Source* up, const float* multipliers,
                     float* scratch);
  size_t (*pack_scratch)(int inputs);  // in floats, like every scratch size

  void (*read_row)(const Source&, int row, float* out);
  void (*add_scaled)(float* out, const float* base, const float* x, float factor, int width);
  void (*add_product)(float* out, const float* base, const float* x, const float* y, int width);
  void (*clamp_row)(float* out, const float* x, int width, float low, float high, Activation);
  void (*normalize)(float* out, const float* x, int width, const Norm&);
  RowTiling (*row_tiling)(const Inputs&);
  // Its scratch is two padded rows.
  void (*prepare_row)(const Inputs&, int row, const float* x, const Prologue&, float* scratch);
  void (*multiply)(const Matrix&, const Inputs&, const MatmulTask&, const Results&, float* scratch);
  size_t multiply_scratch;

  int lanes;
  size_t (*lora_bytes)(bool exact, int outputs, int inputs);
  void (*lora_shrink)(LoraRow&, const float* x, int width, const Prologue&, float* scratch);  // as `prepare_row`

  size_t (*kv_block_bytes)(CacheFormat, int head_size, bool latent);
  size_t (*state_floats)(int head_size);  // of one query head's running softmax
  void (*store_heads)(const AttentionLayer&, const AttentionStep&, int first_query, int end_query, int kv_head);
  // Leaves in `states` what the task's queries get from its visits, which lie in one segment. With MLA, its scratch is
  // kTileTokens padded heads.
  void (*attend)(const AttentionLayer&, const AttentionStep&, const AttentionTask&, float* states, float* scratch);
  void (*merge_states)(float* total, const float* next, int count, int head_size);
  void (*write_states)(const AttentionLayer&, const AttentionStep&, const AttentionTask&, const float* states);

  // Takes kConvTaskChannels channels. Its scratch is that many for each tap.
  void (*convolve)(const ConvLayer&, const StateSpan&, int first_channel, float* scratch);
  // Takes blocks of kChunk value dimensions. Its scratch is kChunk floats for each key dimension, and four for each
  // token.
  void (*linear_attention)(const LinearAttentionLayer&, const StateSpan&, int value_head, int first_block,
                           int end_block, float* scratch);

  void (*sample)(float* logits, int vocabulary, const SamplingRow&, const SampledRow&, float* scratch);
  size_t (*sample_scratch)(int vocabulary);
};

// Moves the `keep` largest of `count` keys to the front, in descending order if `sorted`, else with the least of
// them last. It lives outside the kernels because library templates must not be compiled for one instruction set:
// the linker could hand that copy to everyone.
void keep_largest(uint64_t* keys, int count, int keep, bool sorted);

}  // namespace octavo
