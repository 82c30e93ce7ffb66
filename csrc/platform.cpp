#include "platform.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <new>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace octavo {

// CMakeLists.txt compiles kernels/kernels.cpp once into each of these namespaces.
#define OCTAVO_BUILD(isa)       \
  namespace isa {               \
  extern const Kernels kernels; \
  }
OCTAVO_BUILD(amx)
OCTAVO_BUILD(avx512_bf16)
OCTAVO_BUILD(avx512)
OCTAVO_BUILD(avx_vnni)
OCTAVO_BUILD(avx2)
OCTAVO_BUILD(neon)
OCTAVO_BUILD(portable)
OCTAVO_BUILD(amx_model)

#ifdef OCTAVO_WITH_amx
// Linux lets a process use the tile registers only once it has asked, since they enlarge every signal frame.
static bool may_use_amx() {
  constexpr unsigned kBf16TileInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned features = 0, unused;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return (features & kBf16TileInt8) == kBf16TileInt8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable;
#if defined(__x86_64__)
  unsigned newer = 0, unused;
  __get_cpuid_count(7, 1, &newer, &unused, &unused, &unused);
  [[maybe_unused]] const bool has_avx_vnni = newer >> 4 & 1, has_bf16 = newer >> 5 & 1;
  [[maybe_unused]] const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  [[maybe_unused]] const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                                           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
#endif
#ifdef OCTAVO_WITH_amx
  if (has_avx512 && has_bf16 && may_use_amx()) usable.push_back(&amx::kernels);
#endif
#ifdef OCTAVO_WITH_avx512_bf16
  if (has_avx512 && has_bf16) usable.push_back(&avx512_bf16::kernels);
#endif
#ifdef OCTAVO_WITH_avx512
  if (has_avx512) usable.push_back(&avx512::kernels);
#endif
#ifdef OCTAVO_WITH_avx_vnni
  if (has_avx2 && has_avx_vnni) usable.push_back(&avx_vnni::kernels);
#endif
#ifdef OCTAVO_WITH_avx2
  if (has_avx2) usable.push_back(&avx2::kernels);
#endif
#if defined(OCTAVO_WITH_neon) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon::kernels);
#elif defined(OCTAVO_WITH_neon) && defined(__APPLE__)
  usable.push_back(&neon::kernels);
#endif
#ifdef OCTAVO_WITH_portable
  usable.push_back(&portable::kernels);
#endif
#ifdef OCTAVO_WITH_amx_model
  usable.push_back(&amx_model::kernels);
#endif
  if (usable.empty())
    throw std::runtime_error("this build has no kernels for this processor: add portable to OCTAVO_ISAS");
  return usable;
}

namespace {
constexpr size_t kHugePage = 2 << 20;
}

void pin([[maybe_unused]] std::thread& thread, [[maybe_unused]] const std::vector<int>& cpus) {
#ifdef __linux__
  cpu_set_t set{};
  for (const int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);
#endif
}

void prefer_node([[maybe_unused]] const void* begin, [[maybe_unused]] size_t bytes, [[maybe_unused]] int node) {
#ifdef __linux__
  constexpr int kPreferred = 1;  // MPOL_PREFERRED
  const auto page = [&](size_t offset) { return (reinterpret_cast<uintptr_t>(begin) + offset) & ~(kHugePage - 1); };
  const unsigned long nodes = node >= 0 && node < 64 ? 1ul << node : 0;
  syscall(SYS_mbind, page(0), page(bytes) - page(0), kPreferred, &nodes, 8 * sizeof nodes + 1, 0);
#endif
}

void prefault([[maybe_unused]] const void* begin, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE of Linux 5.14, which older C libraries do not name
  const uintptr_t offset = reinterpret_cast<uintptr_t>(begin) % getpagesize();
  madvise(const_cast<char*>(static_cast<const char*>(begin)) - offset, offset + bytes, kPopulateWrite);
#endif
}

Memory::Memory(size_t bytes) : size_(bytes) {
  mapping_ = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  aligned_ = reinterpret_cast<void*>((reinterpret_cast<uintptr_t>(mapping_) + kHugePage - 1) & ~(kHugePage - 1));
#ifdef MADV_HUGEPAGE
  madvise(aligned_, size_, MADV_HUGEPAGE);
#endif
#ifdef __SANITIZE_ADDRESS__  // which by itself guards only what comes from malloc
  const size_t before = data() - static_cast<std::byte*>(mapping_);
  ASAN_POISON_MEMORY_REGION(mapping_, before);
  ASAN_POISON_MEMORY_REGION(data() + size_, kHugePage - before);
#endif
}

Memory::~Memory() {
#ifdef __SANITIZE_ADDRESS__
  const size_t before = data() - static_cast<std::byte*>(mapping_);
  ASAN_UNPOISON_MEMORY_REGION(mapping_, before);
  ASAN_UNPOISON_MEMORY_REGION(data() + size_, kHugePage - before);
#endif
  munmap(mapping_, size_ + kHugePage);
}

}  // namespace octavo
