// The thread pool. A loop's tasks are dealt out in consecutive runs, so that each thread streams through its own part
// of memory; a thread that runs out takes tasks from the back of another's run. Nothing waits for a thread as such,
// only for tasks already taken, so the others do the work of a thread that is asleep or descheduled.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

namespace octavo {

class ThreadPool {
 public:
  // The first thread is the caller's, which is never pinned. Each other is pinned to its entry of `cpus`, if any.
  explicit ThreadPool(int threads, const std::vector<std::vector<int>>& cpus = {});
  ~ThreadPool();

  int threads() const { return int(runs_.size()); }

  // Calls work(task, thread) for every task below `count`, and returns when all are done. One caller at a time.
  template <class Work>
  void for_each(int count, const Work& work) {
    if (count == 1) return work(0, 0);
    run(count, &work, [](const void* w, int task, int thread) { (*static_cast<const Work*>(w))(task, thread); });
  }

  // Names memory that a later loop will read. A thread that has to wait prefetches the start of its equal share. If
  // the loop divides the memory otherwise, as a matmul with several streams may, another thread reads those lines.
  void set_upcoming(std::span<const std::byte> memory) {
    upcoming_.store(memory.data(), std::memory_order_relaxed);
    upcoming_bytes_.store(memory.size(), std::memory_order_relaxed);
  }

 private:
  using Call = void (*)(const void* work, int task, int thread);

  struct Tasks {
    int first = 0, end = 0;
  };

  // Tasks not yet taken: the first in the low half, the end in the high half.
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};
    Tasks take(bool from_front);  // none, with an end of 0, if the run is empty
  };

  struct alignas(128) Prefetched {
    const std::byte* first = nullptr;
    size_t bytes = 0;
  };

  // A place to sleep that costs the waker one load while nobody does.
  struct alignas(128) Signal {
    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable condition;
    template <class Ready>
    void wait_until(const Ready& ready);
    void notify();
  };

  void run(int count, const void* work, Call call);
  template <class Ready>
  void wait(Signal& signal, int thread, const Ready& ready);
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<Prefetched> prefetched_;  // by each thread
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> loops_{0};
  std::atomic<bool> stopping_{false};
  const void* work_ = nullptr;
  Call call_ = nullptr;
  std::atomic<const std::byte*> upcoming_{nullptr};  // a thread may see one's new value with the other's old, which
  std::atomic<size_t> upcoming_bytes_{0};            // only wastes its prefetches
  alignas(128) std::atomic<int> unfinished_{0};
  Signal started_, finished_;
};

}  // namespace octavo
