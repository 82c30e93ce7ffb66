// Prefetches the KV blocks of a task's later visits, and of the visit after the task. Each call of `advance` is a turn,
// and prefetches a few cache lines.
//
// A visit with one row is limited by memory, and one with many rows, as of a shared prefix, by arithmetic. The pace is
// even over the task, so the blocks for single rows are loaded while a shared prefix is multiplied.
#pragma once

#include <algorithm>

#include "kernels.h"

namespace octavo::OCTAVO_ISA {

class KvPrefetcher {
 public:
  KvPrefetcher(const AttentionLayer& layer, const AttentionTask& task, size_t block_bytes)
      : layer_(layer), task_(task), block_lines_(block_bytes / 64), behind_(task.visits) {
    for (const Visit* visit = task.visits; visit < task.visits_end; ++visit) lines_left_ += lines_after(visit);
  }

  // `advance` will be called `turns` times in this visit, and `turns_left` times from now to the task's end.
  void begin(const Visit* visit, int turns, int turns_left) {
    lines_due_ += lines_after(visit);
    pace_ = std::max(ceil_div(lines_due_, turns), ceil_div(lines_left_, turns_left));
  }

  OCTAVO_INLINE void advance() {
    int lines = std::min(pace_, lines_left_);
    lines_left_ -= lines, lines_due_ -= lines;
    while (lines) {
      if (next_ == block_end_) open_block();
      const std::byte *line = next_, *end = std::min(line + lines * 64, block_end_);
      lines -= (end - line) / 64, next_ = end;
#pragma GCC unroll 4
      for (; line != end; line += 64) prefetch(line);
    }
  }

 private:
  bool is_last(const Visit* visit) const { return visit + 1 == task_.visits_end; }
  const Visit& after(const Visit* visit) const { return is_last(visit) ? *task_.next_visit : visit[1]; }
  int lines_after(const Visit* visit) const { return after(visit).block_count * block_lines_; }

  OCTAVO_INLINE void open_block() {
    const Visit& visit = after(behind_);
    const int kv_head = is_last(behind_) ? task_.next_kv_head : task_.kv_head;
    next_ = layer_.kv_cache + (size_t(visit.blocks[block_]) * layer_.kv_heads + kv_head) * block_lines_ * 64;
    block_end_ = next_ + block_lines_ * 64;
    if (++block_ == visit.block_count) block_ = 0, ++behind_;
  }

  const AttentionLayer& layer_;
  const AttentionTask& task_;
  const int block_lines_;
  const Visit* behind_;  // the next block to open is in the visit after this one ...
  int block_ = 0;        // ... at this place
  const std::byte *next_ = nullptr, *block_end_ = nullptr;
  int pace_ = 0, lines_left_ = 0;
  int lines_due_ = 0;  // before the next visit begins
};

}  // namespace octavo::OCTAVO_ISA
