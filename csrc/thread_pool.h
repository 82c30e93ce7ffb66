// The thread pool. A loop's tasks are dealt out in consecutive runs, so that each thread streams through its own part
// of memory; a thread that runs out takes tasks from the back of another's run. Nothing waits for a thread as such,
// only for tasks already begun, so a thread that is asleep or descheduled costs its share of the speed and no more.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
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

 private:
  using Call = void (*)(const void* work, int task, int thread);

  // Tasks not yet begun: the first in the low half, the end in the high half.
  struct alignas(128) Run {
    std::atomic<uint64_t> bounds{0};
    int take(bool from_front);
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
  void take_tasks(int thread);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  alignas(128) std::atomic<uint64_t> loops_{0};
  std::atomic<bool> stopping_{false};
  const void* work_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  Signal started_, finished_;
};

}  // namespace octavo
