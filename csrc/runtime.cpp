#include "runtime.h"

#include <algorithm>
#include <bit>
#include <functional>

namespace octavo {
namespace {

const Kernels& kernels_named(const std::string& isa) {
  for (const Kernels* kernels : usable_kernels()) {
    if (kernels->name == isa) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the kernels for " + isa);
}

}  // namespace

void keep_largest(uint64_t* keys, int count, int keep, bool sorted) {
  std::nth_element(keys, keys + keep - 1, keys + count, std::greater{});
  if (sorted) std::sort(keys, keys + keep, std::greater{});
}

Runtime::Runtime(const std::string& isa, int threads, const std::vector<std::vector<int>>& cpus)
    : kernels(kernels_named(isa)), pool_(std::max(threads, 1), cpus), pinned_(!cpus.empty()) {}

void Runtime::set_tuning(Tuning tuning) {
  require(tuning.streams >= 1 && tuning.streams <= kMaxStreams && tuning.ahead >= 0 && tuning.tile_rows >= 1 &&
              std::has_single_bit(unsigned(tuning.block_streams)) && tuning.block_streams <= kMaxStreams,
          "the tuning is out of range");
  tuning_ = tuning;
}

void Runtime::pack(const Matrix& matrix, const Source& source, const Source* up, const float* multipliers) {
  const auto fits = [&](const Source& s) {
    return s.rows == matrix.outputs && s.columns == matrix.inputs &&
           (!is_coded(matrix.format) || s.group == matrix.group);
  };
  require(fits(source) && (up ? matrix.gated && fits(*up) : !matrix.gated), "the weights do not fit the matrix");
  for_each(kernels.panel_count(matrix), kernels.pack_scratch(matrix.inputs),
           [&](int panel, float* scratch) { kernels.pack_panel(matrix, panel, source, up, multipliers, scratch); });
}

void Runtime::sample(Rows logits, int vocabulary, std::span<const SamplingRow> rows_params,
                     std::span<const SampledRow> output) {
  for (const SamplingRow& params : rows_params) {
    require(params.forced_token >= kNoToken && params.forced_token < vocabulary,
            "a forced token is outside the vocabulary");
    require(params.first_timestamp >= 0 && params.first_timestamp < vocabulary,
            "a timestamp is outside the vocabulary");
    require(params.logprobs <= vocabulary, "more top logprobs were asked for than there are tokens");
    require(params.temperature >= 0 && params.temperature < 1e30f, "a temperature is out of range");
    for (const TokenPenalty& entry : std::span(params.penalties, params.penalties_end)) {
      require(entry.token >= 0 && entry.token < vocabulary, "a penalized token is outside the vocabulary");
    }
  }
  for_each(int(rows_params.size()), kernels.sample_scratch(vocabulary), [&](int row, float* scratch) {
    kernels.sample(logits[row], vocabulary, rows_params[row], output[row], scratch);
  });
}

}  // namespace octavo
