#include "attention_plan.h"

#include <algorithm>
#include <numeric>

namespace octavo {
namespace {

constexpr int kMinGroupRows = 12, kMaxGroupRows = 96;  // from one register tile to what stays in cache
constexpr int kJobsPerThread = 8;                      // enough for the threads to finish together
constexpr int kGroupsPerThread = 4;  // over all KV heads; fewer than jobs, since each reads a shared prefix again
constexpr size_t kMaxPartialFloats = 16 << 20;
constexpr int kVisitCost = 12;  // reading a visit's blocks from memory takes about as long as this many rows do

int kernel_block_of(const ForwardBatch& batch, int group, int span, int position) {
  return batch.block_table(span)[position / batch.block_size * batch.groups + group] *
             (batch.block_size / kKernelBlockSize) +
         position % batch.block_size / kKernelBlockSize;
}

}  // namespace

void AttentionPlan::add_layer(const AttentionLayer& layer) {
  if (!std::ranges::count(layers_, layer.kv_cache, &AttentionLayer::kv_cache)) layers_.push_back(layer);
}

void AttentionPlan::make(const ForwardBatch& batch, Runtime& runtime) {
  const AttentionLayer& shape = layers_[0];
  order_queries(batch, shape);
  prefault_new_blocks(runtime);
  const int count = int(queries_.size()), group = std::max(shape.heads / shape.kv_heads, 1);
  const int even_share = count * shape.kv_heads / (kGroupsPerThread * runtime.threads());
  const int most = std::clamp(even_share, ceil_div(kMinGroupRows, group), ceil_div(kMaxGroupRows, group));
  group_queries_ = ceil_div(count, ceil_div(count, most));
  visits_.clear(), segments_.clear(), query_groups_.clear();
  for (int first = 0; first < count; first += group_queries_) {
    add_query_group(batch, shape, first, std::min(first + group_queries_, count));
  }
  segments_.push_back(int(visits_.size()));
  make_jobs(shape, runtime);
}

void AttentionPlan::order_queries(const ForwardBatch& batch, const AttentionLayer& shape) {
  std::vector<int> order(batch.starts.size()), first_rows(order.size());
  std::iota(order.begin(), order.end(), 0);
  std::exclusive_scan(batch.lengths.begin(), batch.lengths.end(), first_rows.begin(), 0);
  std::sort(order.begin(), order.end(), [&](int a, int b) {
    const auto left = batch.block_table(a), right = batch.block_table(b);
    return std::lexicographical_compare(left.begin(), left.end(), right.begin(), right.end());
  });
  queries_.clear(), spans_.clear();
  for (const int span : order) {
    for (int i = 0; i < batch.lengths[span]; ++i) {
      const int row = first_rows[span] + i, position = batch.starts[span] + i;
      int last = shape.bidirectional_media && !batch.last_visible.empty() ? batch.last_visible[row] : position;
      if (!shape.causal) last += std::min(batch.lengths[span] - i, shape.window) - 1;
      last = std::min(last, shape.end_key - 1);
      const int first = std::min(std::max(position - shape.window + 1, shape.first_key), last);
      queries_.push_back({row, position, kernel_block_of(batch, shape.cache_group, span, position), first, last});
      spans_.push_back(span);
    }
  }
}

// The first write to a huge page can take milliseconds. Within a layer, all other threads would wait for it.
void AttentionPlan::prefault_new_blocks(Runtime& runtime) {
  std::vector<int> blocks;
  for (const Query& query : queries_) {
    if (query.kv_block > highest_block_ && (blocks.empty() || query.kv_block != blocks.back()))
      blocks.push_back(query.kv_block);
  }
  if (blocks.empty()) return;
  highest_block_ = std::ranges::max(blocks);
  runtime.for_each(int(layers_.size()), 0, [&](int index, float*) {
    const AttentionLayer& layer = layers_[index];
    const size_t bytes = layer.kv_heads * runtime.kernels.kv_block_bytes(layer.format, layer.head_size, layer.latent);
    for (const int block : blocks) prefault(layer.kv_cache + block * bytes, bytes);
  });
}

void AttentionPlan::add_query_group(const ForwardBatch& batch, const AttentionLayer& shape, int first_query,
                                    int end_query) {
  const int first_segment = int(segments_.size());
  const std::span own(&queries_[first_query], end_query - first_query);
  const int first_tile = std::ranges::min(own, {}, &Query::first_visible).first_visible / kTileTokens;
  const int last_tile = std::ranges::max(own, {}, &Query::last_visible).last_visible / kTileTokens;
  for (int tile = first_tile; shape.heads && tile <= last_tile; ++tile) {
    if (tile == first_tile || tile % kSegmentTiles == 0) segments_.push_back(int(visits_.size()));
    for (int query = first_query, end; query < end_query; query = end) {
      const int span = spans_[query], position = queries_[query].position, start = tile * kTileTokens;
      end = std::min(end_query, query + batch.starts[span] + batch.lengths[span] - position);
      // Queries of a span are in order of position. The tile matters to those that have reached it and whose window
      // covers it.
      const auto first_with = [&](int Query::* bound, int position) {
        return int(std::ranges::lower_bound(queries_.begin() + query, queries_.begin() + end, position, {}, bound) -
                   queries_.begin());
      };
      Visit visit{
          tile, first_with(&Query::last_visible, start), first_with(&Query::first_visible, start + kTileTokens), 0, {}};
      if (visit.first_query >= visit.end_query) continue;
      visit.block_count =
          std::min((queries_[visit.end_query - 1].last_visible - start) / kKernelBlockSize + 1, kTileBlocks);
      for (int i = 0; i < visit.block_count; ++i)
        visit.blocks[i] = kernel_block_of(batch, shape.cache_group, span, start + i * kKernelBlockSize);

      Visit* last = visits_.empty() ? nullptr : &visits_.back();
      if (last && last->tile == tile && last->end_query == visit.first_query && last->first_query >= first_query &&
          std::equal(visit.blocks, visit.blocks + std::min(visit.block_count, last->block_count), last->blocks)) {
        visit.first_query = last->first_query;
        last->end_query = visit.end_query;
        if (visit.block_count > last->block_count) *last = visit;
      } else {
        visits_.push_back(visit);
      }
    }
  }
  query_groups_.push_back({first_query, end_query, first_segment, int(segments_.size())});
}

void AttentionPlan::make_jobs(const AttentionLayer& shape, const Runtime& runtime) {
  const int group = shape.heads / shape.kv_heads;
  const auto cost = [&](int first_segment, int end_segment) {
    int64_t total = 0;
    for (int i = segments_[first_segment]; i < segments_[end_segment]; ++i) {
      total += kVisitCost + (visits_[i].end_query - visits_[i].first_query) * group;
    }
    return total;
  };
  const int64_t even_cost = cost(0, int(segments_.size()) - 1) * shape.kv_heads / (kJobsPerThread * runtime.threads());
  jobs_.clear();
  partial_floats_ = 0;
  for (int index = 0; index < int(query_groups_.size()); ++index) {
    const auto [first_query, end_query, first, end] = query_groups_[index];
    const size_t floats =
        (end - first) * (end_query - first_query) * group * runtime.kernels.state_floats(shape.head_size);
    const bool split = runtime.threads() > 1 && end - first > 1 && cost(first, end) > even_cost &&
                       partial_floats_ + floats * shape.kv_heads <= kMaxPartialFloats;
    for (int head = 0; head < shape.kv_heads; ++head) {
      if (!split) jobs_.push_back({index, head, first, end, kUnsplit});
      for (int segment = first; split && segment < end; ++segment) {
        jobs_.push_back({index, head, segment, segment + 1, partial_floats_});
      }
      if (split) partial_floats_ += floats;
    }
  }
  if (segments_done_.size() < query_groups_.size() * shape.kv_heads) {
    segments_done_ = std::vector<std::atomic<int>>(query_groups_.size() * shape.kv_heads);
  }
}

AttentionTask AttentionPlan::task_of(int index, int segment) const {
  const Job &job = jobs_[index], &next = jobs_[(index + 1) % jobs_.size()];
  const bool last = segment + 1 == job.end_segment;
  return {query_groups_[job.query_group].first_query,
          query_groups_[job.query_group].end_query,
          job.kv_head,
          visits_.data() + segments_[segment],
          visits_.data() + segments_[segment + 1],
          visits_.data() + segments_[last ? next.first_segment : segment + 1],
          last ? next.kv_head : job.kv_head};
}

void AttentionPlan::run(const AttentionLayer& layer, Rows qkv, Rows cos_sin, Rows out, Runtime& runtime) {
  const Kernels& kernels = runtime.kernels;
  const size_t head_rows = queries_.size() * layer.heads;
  const AttentionStep step{
      queries_.data(),
      int(queries_.size()),
      qkv,
      out,
      cos_sin,
      prepared_.reserve<std::byte>(head_rows * round_up(layer.head_size, kChunk) * sizeof(float) + kOverread),
      query_scales_.reserve<float>(head_rows)};
  runtime.for_each(int(query_groups_.size()) * layer.kv_heads, 0, [&](int task, float*) {
    const QueryGroup& query_group = query_groups_[task / layer.kv_heads];
    kernels.store_heads(layer, step, query_group.first_query, query_group.end_query, task % layer.kv_heads);
  });
  if (!layer.heads) return;

  // Segments are merged in order, by the same sums, whether one job walks them or the last of many collects them.
  const int group = layer.heads / layer.kv_heads;
  const size_t state_floats = kernels.state_floats(layer.head_size);
  float* partial = partials_.reserve<float>(partial_floats_);
  const size_t own_states = 2 * group_queries_ * group * state_floats;
  const size_t latent_floats = layer.latent ? kTileTokens * round_up(layer.head_size, kChunk) : 0;
  runtime.for_each(int(jobs_.size()), own_states + latent_floats, [&](int index, float* total) {
    float* scratch = total + own_states;
    const Job& job = jobs_[index];
    const QueryGroup& query_group = query_groups_[job.query_group];
    const int rows = (query_group.end_query - query_group.first_query) * group,
              segments = query_group.end_segment - query_group.first_segment;
    const size_t floats = rows * state_floats;
    const AttentionTask task = task_of(index, job.first_segment);
    if (job.partial == kUnsplit) {
      kernels.attend(layer, step, task, total, scratch);
      for (int segment = job.first_segment + 1; segment < job.end_segment; ++segment) {
        kernels.attend(layer, step, task_of(index, segment), total + floats, scratch);
        kernels.merge_states(total, total + floats, rows, layer.head_size);
      }
    } else {
      total = partial + job.partial;
      kernels.attend(layer, step, task, total + (job.first_segment - query_group.first_segment) * floats, scratch);
      std::atomic<int>& done = segments_done_[job.query_group * layer.kv_heads + job.kv_head];
      if (++done < segments) return;
      done = 0;
      for (int i = 1; i < segments; ++i) kernels.merge_states(total, total + i * floats, rows, layer.head_size);
    }
    kernels.write_states(layer, step, task, total);
  });
}

}  // namespace octavo
