// Divides a step's attention into jobs. It is made once, and used by every layer with the same window and cache group.
//
// Spans are sorted by their block tables, which puts those with a common prefix side by side, and their queries are cut
// into groups. Neighbours in a group that need the same KV blocks read them together, in one "visit". So a prompt's
// chunk, a prefix that many requests share and any tree of prefixes are all read once (cascade attention).
#pragma once

#include <atomic>
#include <vector>

#include "forward_batch.h"
#include "runtime.h"

namespace octavo {

class AttentionPlan {
 public:
  void add_layer(const AttentionLayer& layer);
  void make(const ForwardBatch& batch, Runtime& runtime);
  void run(const AttentionLayer& layer, Rows qkv, Rows cos_sin, Rows out, Runtime& runtime);

 private:
  struct QueryGroup {
    int first_query, end_query;
    int first_segment, end_segment;
  };

  // A query group and a KV head over all segments. A group with a long context gets a job for each segment (split-KV).
  struct Job {
    int query_group, kv_head, first_segment, end_segment;
    size_t partial;  // where the states of the first segment's job wait for the merge, or kUnsplit
  };
  static constexpr size_t kUnsplit = ~size_t{0};

  void order_queries(const ForwardBatch& batch, const AttentionLayer& shape);
  void prefault_new_blocks(Runtime& runtime);
  void add_query_group(const ForwardBatch& batch, const AttentionLayer& shape, int first_query, int end_query);
  void make_jobs(const AttentionLayer& shape, const Runtime& runtime);
  AttentionTask task_of(int job, int segment) const;

  std::vector<AttentionLayer> layers_;  // one for each tensor of the KV cache
  int highest_block_ = -1;              // that has been written
  std::vector<Query> queries_;
  std::vector<int> spans_;  // of each query
  std::vector<Visit> visits_;
  std::vector<int> segments_;  // the first visit of each, and one more entry for the end
  std::vector<QueryGroup> query_groups_;
  std::vector<Job> jobs_;
  std::vector<std::atomic<int>> segments_done_;  // for each query group and KV head
  int group_queries_ = 0;
  size_t partial_floats_ = 0;
  Scratch prepared_, query_scales_, partials_;
};

}  // namespace octavo
