// The threads, their scratch memory and the chosen build of the kernels, with the loops that pack weights and sample.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>

#include "kernels.h"
#include "platform.h"
#include "thread_pool.h"

namespace octavo {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Work space that grows to the largest size asked of it. Growing drops the contents.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (!memory_ || memory_->size() < count * sizeof(T)) memory_ = std::make_unique<Memory>(2 * count * sizeof(T));
    return memory_->data<T>();
  }

 private:
  std::unique_ptr<Memory> memory_;
};

class Runtime {
 public:
  // `cpus` is empty, or lists where each thread may run.
  Runtime(const std::string& isa, int threads, const std::vector<std::vector<int>>& cpus = {});

  const Kernels& kernels;
  int threads() const { return pool_.threads(); }
  bool pinned() const { return pinned_; }
  const Tuning& tuning() const { return tuning_; }
  void set_tuning(Tuning tuning);

  // If set, gets the number of tasks in each parallel loop. A loop with several ends in a barrier.
  std::optional<std::vector<int>> task_counts;

  // Calls work(task, scratch) for each task, where `scratch` is the calling thread's own `floats` floats.
  template <class Work>
  void for_each(int count, size_t floats, const Work& work) {
    const size_t stride = (floats + 1023) / 1024 * 1024;
    float* scratch = scratch_.reserve<float>(stride * threads());
    if (count && task_counts) task_counts->push_back(count);
    if (count) pool_.for_each(count, [&](int task, int thread) { work(task, scratch + thread * stride); });
  }

  void set_upcoming(std::span<const std::byte> memory) { pool_.set_upcoming(memory); }

  void pack(const Matrix& matrix, const Source& source, const Source* up, const float* multipliers);
  void sample(Rows logits, int vocabulary, std::span<const SamplingRow> rows_params,
              std::span<const SampledRow> output);

 private:
  ThreadPool pool_;
  bool pinned_;
  Tuning tuning_;
  Scratch scratch_;
};

}  // namespace octavo
