#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <string_view>

namespace postops::cpu {

// Faulting in a large fresh tensor 4 KiB at a time costs more than computing it.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kWorthwhileBytes = 4 << 20;
  constexpr uintptr_t kHugePageBytes = 2 << 20;
  if (bytes < kWorthwhileBytes) return;
  static const char* const setting = std::getenv("TORCH_POSTOPS_HUGEPAGES");
  if (setting && std::string_view(setting) == "0") return;
  const uintptr_t begin = (uintptr_t(data) + kHugePageBytes - 1) & ~(kHugePageBytes - 1);
  // Only advice: a refusal changes nothing.
  madvise(reinterpret_cast<void*>(begin), (uintptr_t(data) + bytes - begin) & ~(kHugePageBytes - 1),
          MADV_HUGEPAGE);
#endif
}

}  // namespace postops::cpu
