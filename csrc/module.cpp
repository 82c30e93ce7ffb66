// The kernels' Python bindings. It checks every size that the kernels rely on, and releases the GIL while they run.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <thread>

#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace octavo;

namespace {

// A daemon thread may be in a kernel when Python exits. Before 3.14, Python then ends it by unwinding its stack, which
// aborts the process from within nanobind's guard. This one lets the thread sleep instead, as 3.14 does.
class ReleasedGil {
 public:
  ReleasedGil() = default;
  ReleasedGil(const ReleasedGil&) = delete;
  ~ReleasedGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) std::this_thread::sleep_for(std::chrono::hours(1));
    }
  }

 private:
  PyThreadState* state_ = PyEval_SaveThread();
};

template <class T, size_t Dimensions = 1>
using Array = nb::ndarray<T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<const int32_t>;
using Floats = Array<const float>;
using Bytes = Array<uint8_t>;
using BufferArray = Array<float, 2>;

void require_padded(size_t size, int width) {
  require(size >= size_t(round_up(width, kChunk)), "a vector is too short");
}

void require_groups(int inputs, int group) {
  require(group > 0 && group <= kMaxGroup && group % kUnit == 0 && inputs % group == 0 && inputs % kChunk == 0,
          "groups must be a multiple of 16 up to 128, and divide the inputs");
}

// These keep alive the arrays that their pointers lead into.
struct HeldSource {
  nb::ndarray<nb::ro, nb::ndim<2>, nb::c_contig> array;
  std::optional<Array<const int32_t, 2>> words;
  Source source;
};

struct HeldMatrix {
  Bytes panels;
  std::optional<Floats> bias;
  std::optional<Ints> order;
  Matrix matrix;
};

// The rank, the norm's weight, LoRA's A, and each slice's B.
using HeldLora = std::tuple<int, std::optional<Floats>, Bytes, std::vector<std::optional<Bytes>>>;
using HeldAdapter = std::vector<std::optional<HeldLora>>;

struct HeldProgram : Program {
  using Program::Program;
  std::vector<nb::ndarray<nb::ro>> held;
  std::map<int, HeldAdapter> held_adapters;

  template <class A>
  auto* hold(const A& array) {
    held.emplace_back(array);
    return array.data();
  }
  Buffer buffer(const BufferArray& array) { return {{hold(array), array.shape(1)}, array.shape(0)}; }
  std::optional<Buffer> buffer(const std::optional<BufferArray>& array) {
    return array ? std::optional(buffer(*array)) : std::nullopt;
  }
  // A recurrent layer's states, each of so many floats.
  float* states(const Array<float>& array, size_t floats) {
    require(array.size() >= state_count() * floats, "the states do not fit");
    return hold(array);
  }
  const float* vector(const std::optional<Floats>& array, int width) {
    if (array) require_padded(array->size(), width);
    return array ? hold(*array) : nullptr;
  }
  std::optional<Source> source(const HeldSource* table) {
    if (!table) return {};
    hold(table->array);
    if (table->words) hold(*table->words);
    return table->source;
  }
  std::vector<Matrix> matrices(const std::vector<HeldMatrix>& parts, Activation activation, float cap) {
    require(!parts.empty(), "an op needs a matrix");
    std::vector<Matrix> matrices;
    for (const HeldMatrix& part : parts) {
      hold(part.panels);
      if (part.bias) hold(*part.bias);
      if (part.order) hold(*part.order);
      matrices.push_back(part.matrix);
      matrices.back().activation = activation;
      matrices.back().cap = cap;
    }
    return matrices;
  }
  Prologue prologue(const Floats& multipliers, std::optional<float> epsilon, const HeldMatrix& into) {
    return {vector(multipliers, into.matrix.inputs), epsilon.has_value(), epsilon.value_or(0)};
  }
};

std::span<const int32_t> span_of(const Ints& array) { return {array.data(), array.size()}; }
bool is_aligned(const Bytes& array) { return reinterpret_cast<uintptr_t>(array.data()) % 64 == 0; }

size_t matrix_bytes(const Runtime& runtime, WeightFormat format, int outputs, int inputs, bool gated, int group) {
  require(outputs > 0 && inputs > 0 && inputs <= 65536, "a matrix takes 1 to 65,536 inputs");  // or the sums overflow
  if (is_coded(format)) require_groups(inputs, group);
  require(format != WeightFormat::e4m3 || group == kMaxGroup, "e4m3 takes groups of 128");
  require(format != WeightFormat::e2m1 || group == kMxfp4Group || group == kNvfp4Group,
          "e2m1 takes groups of 16 or 32");
  const Matrix matrix{nullptr, format, outputs, inputs, gated, nullptr, group};
  return runtime.kernels.panel_count(matrix) * runtime.kernels.panel_bytes(matrix);
}

void sample(Runtime& runtime, BufferArray logits, int vocabulary, Floats temperature, Floats top_p, Ints top_k,
            Floats min_p, Array<const uint64_t> seeds, Ints positions, Ints forced_token, Ints logprobs, Ints edit_rows,
            Ints edit_tokens, Floats bias, Floats repetition, Floats penalty, Ints table_rows, Ints table_indices,
            Array<const float, 2> tables, Ints mask_rows, Array<const uint32_t, 2> masks, Array<int32_t> tokens,
            Array<float> token_logprobs, Array<int32_t> ranks, Array<int32_t, 2> top_ids, Array<float, 2> top_logprobs,
            std::optional<Ints> first_timestamps) {
  const size_t rows = tokens.size(), most = top_ids.shape(1);
  const auto all_have = [](size_t count, const auto&... arrays) { return ((arrays.shape(0) == count) && ...); };
  require(all_have(rows, temperature, top_p, top_k, min_p, seeds, positions, forced_token, logprobs, token_logprobs,
                   ranks, top_ids, top_logprobs) &&
              all_have(edit_rows.size(), edit_tokens, bias, repetition, penalty) && all_have(mask_rows.size(), masks) &&
              top_logprobs.shape(1) == most && logits.shape(0) >= rows && vocabulary > 0,
          "the sampling arrays differ in length");
  require_padded(logits.shape(1), vocabulary);

  std::vector<TokenPenalty> penalties(edit_rows.size());
  std::vector<SamplingRow> rows_params;
  std::vector<SampledRow> output;
  size_t next = 0;
  for (size_t row = 0; row < rows; ++row) {
    const size_t first = next;
    for (; next < penalties.size() && size_t(edit_rows(next)) == row; ++next) {
      penalties[next] = {edit_tokens(next), bias(next), repetition(next), penalty(next)};
    }
    require(logprobs(row) <= int64_t(most), "there is no room for the top logprobs");
    rows_params.push_back({temperature(row), top_p(row), min_p(row), top_k(row), positions(row), forced_token(row),
                           logprobs(row), seeds(row), penalties.data() + first, penalties.data() + next, nullptr});
    output.push_back({&tokens(row), &token_logprobs(row), &ranks(row), top_ids.data() + row * most,
                      top_logprobs.data() + row * most});
  }
  require(!first_timestamps || all_have(rows, *first_timestamps), "every row needs its first timestamp");
  for (size_t row = 0; first_timestamps && row < rows; ++row)
    rows_params[row].first_timestamp = (*first_timestamps)(row);
  require(next == penalties.size(), "penalties must be ordered by row");
  require(all_have(table_rows.size(), table_indices), "each row with a table needs its index");
  for (size_t i = 0; i < table_rows.size(); ++i) {
    require(size_t(table_rows(i)) < rows && size_t(table_indices(i)) < tables.shape(0) &&
                tables.shape(1) == size_t(vocabulary),
            "a table of biases does not fit its row");
    rows_params[table_rows(i)].biases = &tables(table_indices(i), 0);
  }
  for (size_t i = 0; i < mask_rows.size(); ++i) {
    require(size_t(mask_rows(i)) < rows && masks.shape(1) * 32 >= size_t(vocabulary), "a mask does not fit its row");
    rows_params[mask_rows(i)].mask = &masks(i, 0);
  }
  ReleasedGil released;
  runtime.sample({logits.data(), logits.shape(1)}, vocabulary, rows_params, output);
}

void set_adapter(HeldProgram& self, int slot, const HeldAdapter& adapter, bool exact) {
  require(adapter.size() == self.linear_shapes().size(), "an adapter needs an entry for each linear op");
  const auto checked = [&](const Bytes& array, int outputs, int inputs) {
    require(array.size() == self.runtime().kernels.lora_bytes(exact, outputs, inputs),
            "an adapter's matrix does not fit");
    return reinterpret_cast<const std::byte*>(array.data());
  };
  std::vector<LoraWeights> ops(adapter.size());
  for (size_t op = 0; op < ops.size(); ++op) {
    if (!adapter[op]) continue;
    const auto& [rank, weight, a, b] = *adapter[op];
    const std::vector<int>& shape = self.linear_shapes()[op];
    const int slices = int(b.size());
    require(
        rank > 0 && rank <= kMaxLoraRank && rank % kUnit == 0 && slices <= kMaxSlices && b.size() + 1 == shape.size(),
        "an adapter's rank or slices do not fit");
    if (weight) require_padded(weight->size(), shape[0]);
    ops[op] = {
        exact, rank, slices, weight ? weight->data() : nullptr, checked(a, rank * slices, round_up(shape[0], kChunk)),
        {}};
    for (int slice = 0; slice < slices; ++slice)
      ops[op].b[slice] = b[slice] ? checked(*b[slice], shape[1 + slice], rank) : nullptr;
  }
  self.set_adapter(slot, ops);
  self.held_adapters[slot] = adapter;
}

void bind_data(nb::module_& m) {
  m.attr("CHUNK") = kChunk;
  m.attr("KERNEL_BLOCK_SIZE") = kKernelBlockSize;
  m.attr("TILE_TOKENS") = kTileTokens;
  nb::enum_<Type>(m, "Type")
      .value("float32", Type::float32)
      .value("float16", Type::float16)
      .value("bfloat16", Type::bfloat16)
      .value("codes", Type::codes)
      .value("e4m3", Type::e4m3)
      .value("e2m1", Type::e2m1);
  nb::enum_<WeightFormat>(m, "WeightFormat")
      .value("float32", WeightFormat::float32)
      .value("bfloat16", WeightFormat::bfloat16)
      .value("int8", WeightFormat::int8)
      .value("int4", WeightFormat::int4)
      .value("grouped4", WeightFormat::grouped4)
      .value("grouped6", WeightFormat::grouped6)
      .value("grouped8", WeightFormat::grouped8)
      .value("e4m3", WeightFormat::e4m3)
      .value("e2m1", WeightFormat::e2m1);
  nb::enum_<Activation>(m, "Activation")
      .value("none", Activation::none)
      .value("silu", Activation::silu)
      .value("gelu_tanh", Activation::gelu_tanh)
      .value("gelu", Activation::gelu)
      .value("tanh", Activation::tanh)
      .value("sigmoid", Activation::sigmoid)
      .value("relu2", Activation::relu2)
      .value("swiglu_oai", Activation::swiglu_oai);
  nb::enum_<CacheFormat>(m, "CacheFormat")
      .value("float32", CacheFormat::float32)
      .value("bfloat16", CacheFormat::bfloat16)
      .value("int16", CacheFormat::int16)
      .value("int8", CacheFormat::int8);

  m.def("allocate", [](size_t bytes) {
    auto memory = std::make_unique<Memory>(bytes);
    const nb::capsule owner(memory.get(), [](void* p) noexcept { delete static_cast<Memory*>(p); });
    return nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>>(memory.release()->data(), {bytes}, owner);
  });
  m.def("prefer_node", [](Bytes memory, int node) { prefer_node(memory.data(), memory.size(), node); });
  nb::class_<HeldSource>(m, "Source")
      .def(
          "__init__",
          [](HeldSource* self, decltype(HeldSource::array) array, Type type, decltype(HeldSource::words) words,
             float scale) {
            const bool coded = type >= Type::codes;
            require(array.itemsize() == (coded ? 1 : type == Type::float32 ? 4 : 2), "the array is not of that type");
            Source source{array.data(), type, int(array.shape(0)), int(array.shape(1))};
            if (coded) {
              require(words && words->shape(0) == array.shape(0) && words->shape(1), "codes need words");
              source.words = words->data();
              source.scale = scale;
              source.group = source.columns / int(words->shape(1));
              require_groups(source.columns, source.group);
              require(source.group * words->shape(1) == array.shape(1), "the words do not fit the codes");
            }
            new (self) HeldSource{array, words, source};
          },
          "array"_a, "type"_a, "words"_a.none() = nb::none(), "scale"_a = 1);
  nb::class_<HeldMatrix>(m, "Matrix").def_prop_ro("nbytes", [](const HeldMatrix& self) { return self.panels.size(); });
}

const std::map<std::string, int Tuning::*> kTuningFields{{"streams", &Tuning::streams},
                                                         {"ahead", &Tuning::ahead},
                                                         {"block_streams", &Tuning::block_streams},
                                                         {"tile_rows", &Tuning::tile_rows},
                                                         {"streamed_rows", &Tuning::streamed_rows}};

std::map<std::string, int> tuning_of(const Runtime& runtime) {
  std::map<std::string, int> values;
  for (const auto& [name, field] : kTuningFields) values[name] = runtime.tuning().*field;
  return values;
}

// A field that is left out gets its default.
void set_tuning(Runtime& runtime, const std::map<std::string, int>& values) {
  Tuning tuning;
  for (const auto& [name, value] : values) {
    require(kTuningFields.contains(name), "the tuning has an unknown field");
    tuning.*kTuningFields.at(name) = value;
  }
  runtime.set_tuning(tuning);
}

void bind_runtime(nb::module_& m) {
  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.emplace_back(kernels->name);
    return names;
  });
  nb::class_<Runtime>(m, "Runtime")
      .def(nb::init<const std::string&, int, const std::vector<std::vector<int>>&>(), "isa"_a, "threads"_a,
           "cpus"_a = std::vector<std::vector<int>>{})
      .def_prop_rw("tuning", tuning_of, set_tuning)
      .def_rw("task_counts", &Runtime::task_counts)
      .def_prop_ro("lanes", [](const Runtime& self) { return self.kernels.lanes; })
      .def("matrix_bytes", matrix_bytes, "format"_a, "outputs"_a, "inputs"_a, "gated"_a, "group"_a = 0)
      .def(
          "kv_block_bytes",
          [](const Runtime& self, CacheFormat format, int size, bool latent) {
            return self.kernels.kv_block_bytes(format, size, latent);
          },
          "format"_a, "head_size"_a, "latent"_a = false)
      .def(
          "matrix",
          [](const Runtime& self, Bytes panels, WeightFormat format, int outputs, int inputs, bool gated,
             std::optional<Floats> bias, int group, std::optional<Ints> order) {
            require(is_aligned(panels) && panels.size() >= matrix_bytes(self, format, outputs, inputs, gated, group),
                    "the panels do not fit");
            if (bias) require_padded(bias->size(), round_up(outputs, kChunk) * (1 + gated));
            auto* data = reinterpret_cast<std::byte*>(panels.data());
            if (order) {
              const auto inside = [&](int32_t input) { return input >= 0 && input < inputs; };
              require(
                  is_coded(format) && order->size() == size_t(inputs) && std::ranges::all_of(span_of(*order), inside),
                  "the order does not fit");
            }
            return HeldMatrix{panels,
                              bias,
                              order,
                              {data, format, outputs, inputs, gated, bias ? bias->data() : nullptr, group,
                               order ? order->data() : nullptr}};
          },
          "panels"_a.noconvert(), "format"_a, "outputs"_a, "inputs"_a, "gated"_a, "bias"_a.noconvert().none(),
          "group"_a = 0, "order"_a.noconvert().none() = nb::none())
      .def(
          "pack",
          [](Runtime& self, const HeldMatrix& to, const HeldSource& weights, const HeldSource* up, Floats multipliers) {
            require_padded(multipliers.size(), to.matrix.inputs);
            ReleasedGil released;
            self.pack(to.matrix, weights.source, up ? &up->source : nullptr, multipliers.data());
          },
          "to"_a, "weights"_a, "up"_a.none(), "multipliers"_a)
      .def("sample", sample, "logits"_a, "vocabulary"_a, "temperature"_a, "top_p"_a, "top_k"_a, "min_p"_a, "seeds"_a,
           "positions"_a, "given"_a, "logprobs"_a, "edit_rows"_a, "edit_tokens"_a, "bias"_a, "repetition"_a,
           "penalty"_a, "table_rows"_a, "table_indices"_a, "tables"_a, "mask_rows"_a, "masks"_a, "tokens"_a,
           "token_logprobs"_a, "ranks"_a, "top_ids"_a, "top_logprobs"_a, "first_timestamps"_a.none() = nb::none());
}

void bind_program(nb::module_& m) {
  nb::class_<HeldProgram>(m, "Program")
      .def(nb::init<Runtime&, int, int, int, int>(), "runtime"_a, "block_size"_a, "num_blocks"_a, "groups"_a = 1,
           "num_states"_a = 0, nb::keep_alive<1, 2>())
      .def(
          "embed",
          [](HeldProgram& self, BufferArray out, const HeldSource& table, float scale, const HeldSource* positions,
             const HeldSource* token_types, int position_offset) {
            self.embed(self.buffer(out), *self.source(&table), scale, self.source(positions), self.source(token_types),
                       position_offset);
          },
          "out"_a.noconvert(), "table"_a, "scale"_a = 1, "positions"_a.none() = nb::none(),
          "token_types"_a.none() = nb::none(), "position_offset"_a = 0)
      .def(
          "features",
          [](HeldProgram& self, BufferArray out, std::optional<BufferArray> x, int width, int first_column, bool adds) {
            self.features(self.buffer(out), self.buffer(x), width, first_column, adds);
          },
          "out"_a.noconvert(), "x"_a.noconvert().none(), "width"_a, "first_column"_a, "adds"_a)
      .def(
          "norm",
          [](HeldProgram& self, BufferArray out, BufferArray x, int width, Floats weight, std::optional<Floats> bias,
             float epsilon, std::optional<BufferArray> residual, int groups) {
            const int weights = groups * round_up(width / std::max(groups, 1), kChunk);
            self.norm(self.buffer(out), self.buffer(x), width, groups,
                      {self.vector(weight, weights), self.vector(bias, width), epsilon}, self.buffer(residual));
          },
          "out"_a.noconvert(), "x"_a.noconvert(), "width"_a, "weight"_a, "bias"_a.none(), "epsilon"_a,
          "residual"_a.noconvert().none(), "groups"_a)
      .def(
          "multiply",
          [](HeldProgram& self, BufferArray out, BufferArray x, int width, std::optional<BufferArray> y, int y_width,
             float factor, std::optional<BufferArray> residual) {
            const auto columns = y ? std::optional(Columns{self.buffer(*y), 0, y_width}) : std::nullopt;
            self.multiply(self.buffer(out), self.buffer(x), width, columns, factor, self.buffer(residual));
          },
          "out"_a.noconvert(), "x"_a.noconvert(), "width"_a, "y"_a.noconvert().none() = nb::none(), "y_width"_a = 0,
          "factor"_a = 1, "residual"_a.noconvert().none() = nb::none())
      .def("clamp",
           [](HeldProgram& self, BufferArray out, BufferArray x, int width, float low, float high,
              Activation activation) { self.clamp(self.buffer(out), self.buffer(x), width, low, high, activation); })
      .def("concat",
           [](HeldProgram& self, BufferArray out, const std::vector<std::tuple<BufferArray, int, int>>& arrays) {
             std::vector<Columns> parts;
             for (const auto& [array, first, count] : arrays) parts.push_back({self.buffer(array), first, count});
             self.concat(self.buffer(out), parts);
           })
      .def(
          "cos_sin",
          [](HeldProgram& self, BufferArray out, std::vector<float> frequencies, float magnitude, float beta,
             int period,
             std::vector<int> axes) { self.cos_sin(self.buffer(out), frequencies, magnitude, beta, period, axes); },
          "out"_a.noconvert(), "frequencies"_a, "magnitude"_a, "beta"_a = 0, "period"_a = 1,
          "axes"_a = std::vector<int>{})
      .def(
          "linear",
          [](HeldProgram& self, BufferArray out, BufferArray x, Floats multipliers, std::optional<float> epsilon,
             const std::vector<HeldMatrix>& parts, std::optional<BufferArray> residual, Activation activation,
             float cap, bool batched) {
            const auto matrices = self.matrices(parts, activation, cap);
            self.linear(self.buffer(out), self.buffer(x), self.prologue(multipliers, epsilon, parts[0]), matrices,
                        self.buffer(residual), batched);
          },
          "out"_a.noconvert(), "x"_a.noconvert(), "multipliers"_a.noconvert(), "epsilon"_a.none(), "matrices"_a,
          "residual"_a.noconvert().none(), "activation"_a = Activation::none, "cap"_a = 0, "batched"_a = false)
      .def(
          "experts",
          [](HeldProgram& self, BufferArray out, BufferArray x, BufferArray logits, std::optional<BufferArray> residual,
             Floats up_multipliers, std::optional<float> epsilon, const std::vector<HeldMatrix>& up,
             Activation activation, Floats down_multipliers, const std::vector<HeldMatrix>& down, int top_k,
             bool renormalize, bool sigmoid, float scale, int groups, int top_groups, std::optional<Floats> score_bias,
             std::optional<Floats> expert_scales) {
            const int count = int(up.size());
            self.experts(self.buffer(out), self.buffer(x), self.buffer(logits), self.buffer(residual),
                         {self.matrices(up, activation, 0),
                          self.matrices(down, Activation::none, 0),
                          self.prologue(up_multipliers, epsilon, up[0]),
                          self.prologue(down_multipliers, {}, down[0]),
                          {top_k, renormalize, sigmoid, scale, groups, top_groups, self.vector(score_bias, count),
                           self.vector(expert_scales, count)}});
          },
          "out"_a.noconvert(), "x"_a.noconvert(), "logits"_a.noconvert(), "residual"_a.noconvert().none(),
          "up_multipliers"_a.noconvert(), "epsilon"_a.none(), "up"_a, "activation"_a, "down_multipliers"_a.noconvert(),
          "down"_a, "top_k"_a, "renormalize"_a, "sigmoid"_a, "scale"_a, "groups"_a, "top_groups"_a,
          "score_bias"_a.none(), "expert_scales"_a.none())
      .def(
          "attention",
          [](HeldProgram& self, BufferArray out, BufferArray qkv, BufferArray cos_sin, Bytes kv_cache,
             CacheFormat format, int heads, int kv_heads, int head_size, int rotary_pairs, float scale, int window,
             float cap, std::optional<Floats> query_weight, std::optional<Floats> key_weight,
             std::optional<Floats> value_weight, float epsilon, bool causal, int group, int latent, bool shares_kv,
             std::optional<Floats> sinks, int first_key, int end_key, bool bidirectional_media,
             std::optional<Array<const float, 2>> bias) {
            require(!bias || (bias->shape(0) == size_t(heads) && bias->shape(1) > 2 * kTileTokens),
                    "the position bias does not fit");
            const size_t needed =
                self.kernel_block_count() * kv_heads * self.runtime().kernels.kv_block_bytes(format, head_size, latent);
            require(is_aligned(kv_cache) && kv_cache.size() >= needed, "the KV cache is too small or not aligned");
            auto* data = reinterpret_cast<std::byte*>(self.hold(kv_cache));
            const auto norm = [&](const auto& weight) {
              return Norm{self.vector(weight, head_size), nullptr, epsilon};
            };
            self.attention(self.buffer(out), self.buffer(qkv), self.buffer(cos_sin),
                           {format,
                            data,
                            heads,
                            kv_heads,
                            head_size,
                            rotary_pairs,
                            scale,
                            window,
                            cap,
                            norm(query_weight),
                            norm(key_weight),
                            causal,
                            group,
                            latent,
                            shares_kv,
                            norm(value_weight),
                            self.vector(sinks, heads),
                            first_key,
                            end_key,
                            bidirectional_media,
                            bias ? self.hold(*bias) : nullptr,
                            bias ? int(bias->shape(1)) : 0});
          },
          "out"_a.noconvert(), "qkv"_a.noconvert(), "cos_sin"_a.noconvert(), "kv_cache"_a.noconvert(), "format"_a,
          "heads"_a, "kv_heads"_a, "head_size"_a, "rotary_pairs"_a, "scale"_a, "window"_a, "cap"_a = 0,
          "query_weight"_a.none() = nb::none(), "key_weight"_a.none() = nb::none(),
          "value_weight"_a.none() = nb::none(), "epsilon"_a = 0, "causal"_a = true, "group"_a = 0, "latent"_a = 0,
          "shares_kv"_a = false, "sinks"_a.none() = nb::none(), "first_key"_a = 0, "end_key"_a = 1 << 30,
          "bidirectional_media"_a = false, "position_bias"_a.none() = nb::none())
      .def(
          "convolve",
          [](HeldProgram& self, BufferArray out, BufferArray x, Array<float> states, int channels, int taps,
             Floats weights, std::optional<Floats> bias, Activation activation) {
            ConvLayer layer{nullptr,
                            channels,
                            taps,
                            self.vector(weights, taps * round_up(channels, kChunk)),
                            self.vector(bias, channels),
                            activation};
            layer.states = self.states(states, layer.state_floats());
            self.convolve(self.buffer(out), self.buffer(x), layer);
          },
          "out"_a.noconvert(), "x"_a.noconvert(), "states"_a.noconvert(), "channels"_a, "taps"_a, "weights"_a,
          "bias"_a.none(), "activation"_a)
      .def(
          "linear_attention",
          [](HeldProgram& self, BufferArray out, BufferArray x, BufferArray gates, Array<float> states, int key_heads,
             int value_heads, int key_size, int value_size, Floats a_log, Floats dt_bias, std::optional<Floats> skip,
             float dt_min, float dt_max) {
            const auto by_head = [&](const std::optional<Floats>& array) { return self.vector(array, value_heads); };
            LinearAttentionLayer layer{nullptr,        key_heads,        value_heads,   key_size, value_size,
                                       by_head(a_log), by_head(dt_bias), by_head(skip), dt_min,   dt_max};
            layer.states = self.states(states, layer.state_floats());
            self.linear_attention(self.buffer(out), self.buffer(x), self.buffer(gates), layer);
          },
          "out"_a.noconvert(), "x"_a.noconvert(), "gates"_a.noconvert(), "states"_a.noconvert(), "key_heads"_a,
          "value_heads"_a, "key_size"_a, "value_size"_a, "a_log"_a, "dt_bias"_a, "skip"_a.none() = nb::none(),
          "dt_min"_a = 0, "dt_max"_a = INFINITY)
      .def("keep_logit_rows",
           [](HeldProgram& self, const std::vector<BufferArray>& arrays) {
             std::vector<Buffer> buffers;
             for (const BufferArray& array : arrays) buffers.push_back(self.buffer(array));
             self.keep_logit_rows(buffers);
           })
      .def("call", [](HeldProgram& self, std::function<void(int)> function) { self.call(function); })
      .def_prop_ro("num_ops", [](const HeldProgram& self) { return self.num_ops(); })
      .def("set_adapter", set_adapter)
      .def(
          "run",
          [](HeldProgram& self, Ints tokens, Ints starts, Ints lengths, Array<const int32_t, 2> tables, Ints logit_rows,
             std::optional<Ints> token_type_starts, std::optional<Ints> adapters, std::optional<Ints> state_reads,
             std::optional<Ints> state_writes, std::optional<Ints> feature_rows,
             std::optional<Array<const float, 2>> features, std::optional<Array<const int32_t, 2>> position_ids,
             std::optional<Ints> last_visible, int only_op) {
            require(tables.shape(0) == starts.size(), "every span needs a block table");
            ForwardBatch step{span_of(tokens),
                              span_of(starts),
                              span_of(lengths),
                              span_of(logit_rows),
                              tables.data(),
                              int(tables.shape(1)),
                              0};
            if (token_type_starts) step.token_type_starts = span_of(*token_type_starts);
            if (adapters) step.adapters = span_of(*adapters);
            if (state_reads) step.state_reads = span_of(*state_reads);
            if (state_writes) step.state_writes = span_of(*state_writes);
            if (feature_rows) {
              require(features && features->shape(0) == feature_rows->size(), "every feature row needs its features");
              step.feature_rows = span_of(*feature_rows);
              step.features = {const_cast<float*>(features->data()), features->shape(1)};
            }
            if (position_ids) step.position_ids = {position_ids->data(), position_ids->size()};
            if (last_visible) step.last_visible = span_of(*last_visible);
            ReleasedGil released;
            self.run(step, only_op);
          },
          "tokens"_a, "starts"_a, "lengths"_a, "block_tables"_a, "logit_rows"_a,
          "token_type_starts"_a.none() = nb::none(), "adapters"_a.none() = nb::none(),
          "state_reads"_a.none() = nb::none(), "state_writes"_a.none() = nb::none(),
          "feature_rows"_a.none() = nb::none(), "features"_a.none() = nb::none(), "position_ids"_a.none() = nb::none(),
          "last_visible"_a.none() = nb::none(), "only_op"_a = -1);
}

}  // namespace

NB_MODULE(_native, m) {
  nb::set_leak_warnings(false);  // an engine on a daemon thread outlives the interpreter
  bind_data(m);
  bind_runtime(m);
  bind_program(m);
}
