// All that depends on the operating system or the processor's kind, outside simd/.
#pragma once

#include <cstddef>
#include <thread>
#include <vector>

#include "kernels.h"

namespace octavo {

// The builds of the kernels that this processor can run, the fastest first.
std::vector<const Kernels*> usable_kernels();

// Zeroed address space that takes memory as it is touched, in huge pages where the system has them.
class Memory {
 public:
  explicit Memory(size_t bytes);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  template <class T = std::byte>
  T* data() const {
    return static_cast<T*>(aligned_);
  }
  size_t size() const { return size_; }

 private:
  void *mapping_, *aligned_;
  size_t size_;
};

// These three are only hints, which are ignored outside Linux and where the system refuses them.
void pin(std::thread& thread, const std::vector<int>& cpus);
// Pages that are first touched later come from this NUMA node. Both ends are rounded to huge pages of a `Memory`.
void prefer_node(const void* begin, size_t bytes, int node);
// Takes the page faults of a first write now, and changes no byte.
void prefault(const void* begin, size_t bytes);

// One iteration of a spin wait.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace octavo
