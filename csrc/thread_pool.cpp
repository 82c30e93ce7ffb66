#include "thread_pool.h"

#include <chrono>

#include "platform.h"

namespace octavo {
namespace {

// Most waits between two ops end within the first. Past it, yielding lets a thread that holds a task have the core.
constexpr auto kSpin = std::chrono::microseconds(20);
// Long enough to stay awake through the Python between two steps; short enough that an idle server sleeps.
constexpr auto kYield = std::chrono::microseconds(300);
constexpr size_t kPrefetchBytes = 256 << 10;  // by a waiting thread: half of a small L2 cache

}  // namespace

// Takes a third of what is left. An atomic operation waits for the last task's stores, and a matmul's task prefetches
// for the one after it, so it pays to take several. The last ones go singly, and the threads still finish together.
ThreadPool::Tasks ThreadPool::Run::take(bool from_front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (uint32_t(seen) < seen >> 32) {
    const int first = int(uint32_t(seen)), end = int(seen >> 32), count = std::max((end - first) / 3, 1);
    const uint64_t rest = from_front ? seen + count : seen - (uint64_t(count) << 32);
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return from_front ? Tasks{first, first + count} : Tasks{end - count, end};
    }
  }
  return {};
}

template <class Ready>
void ThreadPool::Signal::wait_until(const Ready& ready) {
  if (ready()) return;
  const auto began = std::chrono::steady_clock::now();
  for (auto waited = began - began; waited < kYield; waited = std::chrono::steady_clock::now() - began) {
    for (int i = 0; i < 16; ++i) {
      if (ready()) return;
      relax();
    }
    if (waited > kSpin) std::this_thread::yield();
  }
  std::unique_lock lock(mutex);
  ++sleepers;
  condition.wait(lock, ready);
  --sleepers;
}

template <class Ready>
void ThreadPool::wait(Signal& signal, int thread, const Ready& ready) {
  auto& [first, bytes] = prefetched_[thread];
  if (const std::byte* upcoming = upcoming_.load(std::memory_order_relaxed); upcoming != first)
    first = upcoming, bytes = 0;
  const size_t share = upcoming_bytes_.load(std::memory_order_relaxed) / threads();
  while (bytes < std::min(share, kPrefetchBytes) && !ready()) {
    for (int line = 0; line < 8; ++line, bytes += 64) __builtin_prefetch(first + thread * share + bytes, 0, 2);
  }
  signal.wait_until(ready);
}

void ThreadPool::Signal::notify() {
  if (sleepers == 0) return;
  std::unique_lock(mutex).unlock();  // a sleeper is now either waiting or yet to look
  condition.notify_all();
}

ThreadPool::ThreadPool(int threads, const std::vector<std::vector<int>>& cpus) : runs_(threads), prefetched_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back(&ThreadPool::serve, this, thread);
      if (size_t(thread) < cpus.size()) pin(workers_.back(), cpus[thread]);
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++loops_;
  started_.notify();
  for (auto& worker : workers_) worker.join();
}

void ThreadPool::run(int count, const void* work, Call call) {
  work_ = work;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  const auto border = [&](int thread) { return (uint64_t(count) * thread + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    runs_[thread].bounds.store(border(thread + 1) << 32 | border(thread), std::memory_order_release);
  }
  ++loops_;
  started_.notify();
  take_tasks(0);
  wait(finished_, 0, [&] { return unfinished_ == 0; });
}

// A late thread may take a task of a newer loop than it woke for. That is sound: it reads the loop's work only
// after taking a task, and the loop cannot end until that task is counted.
void ThreadPool::take_tasks(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); ++offset) {
    Run& run = runs_[(thread + offset) % threads()];
    for (Tasks tasks; (tasks = run.take(offset == 0)).end;) {
      for (int task = tasks.first; task < tasks.end; ++task, ++done) call_(work_, task, thread);
    }
  }
  if (done && (unfinished_ -= done) == 0) finished_.notify();
}

void ThreadPool::serve(int thread) {
  for (uint64_t seen = 0; !stopping_; take_tasks(thread)) {
    wait(started_, thread, [&] { return loops_ != seen || stopping_; });
    seen = loops_;
  }
}

}  // namespace octavo
