// The tokens of one step, as in Python's ForwardBatch. A span is a run of consecutive tokens of one sequence.
#pragma once

#include <cstdint>
#include <span>

#include "kernels.h"

namespace octavo {

struct ForwardBatch {
  std::span<const int32_t> tokens, starts, lengths, logit_rows;
  const int32_t* block_tables;
  int table_width, block_size;
  std::span<const int32_t> token_type_starts{}, adapters{};  // for each span, or empty. An adapter is a slot, or -1
  std::span<const int32_t> state_reads{}, state_writes{};    // for each span and row, or empty to keep no state
  std::span<const int32_t> feature_rows{};
  Rows features{};
  std::span<const int32_t> position_ids{}, last_visible{};  // three and one for each row, or empty
  int groups = 1;                                           // of the cache

  // A span's KV blocks up to its last token. The cache groups' entries are interleaved.
  std::span<const int32_t> block_table(int span) const {
    return {block_tables + size_t(span) * table_width,
            size_t(ceil_div(starts[span] + lengths[span], block_size)) * groups};
  }
};

}  // namespace octavo
