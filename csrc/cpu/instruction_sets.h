// The CPU kernels, which are compiled once for each instruction set.
#pragma once

#include "engine/pass.h"

namespace postops::cpu {

// Ranges begin at a multiple of this, so that no two threads share a byte of a mask.
constexpr int64_t kRangeAlignment = 1024;

// Of each of the buffers that a thread keeps in the L1 cache.
constexpr int64_t kBufferBytes = 8192;

// From this length on, floating runs that repeat one value are spread out in registers.
constexpr int64_t kShortestRun = 16;

// Each function runs the elements from `begin` to `end` on the calling thread.
struct Kernel {
  const char* instruction_set;
  void (*forward)(const Pass& pass, int64_t begin, int64_t end);
  // A summed view i is added to the accumulators at sums[i].
  void (*backward)(const Pass& pass, int64_t begin, int64_t end, double* const* sums);
};

extern const Kernel kBaselineKernel, kAvx2Kernel, kAvx512Kernel;

// Follows ATen's choice, so that ATEN_CPU_CAPABILITY applies.
const Kernel& best_kernel();

}  // namespace postops::cpu
