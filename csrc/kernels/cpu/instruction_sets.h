// The CPU kernels, which are compiled once for each instruction set.
#pragma once

#include <c10/macros/Export.h>

#include "kernels/common/pass.h"
#include "kernels/common/softmax_pass.h"
#include "kernels/cpu/attention/attention_pass.h"
#include "kernels/cpu/norm/norm_pass.h"
#include "kernels/cpu/pooling/pool_pass.h"
#include "kernels/cpu/product/dense_pass.h"
#include "kernels/cpu/thresholds.h"

namespace postops::cpu {

// Each runs some rows on the calling thread.
struct SoftmaxKernels {
  void (*measure)(const SoftmaxPass& pass, int64_t begin, int64_t end);
  void (*differentiate)(const SoftmaxPass& pass, int64_t begin, int64_t end);
};

// The state of a Mersenne Twister, and the first of its words that has not been drawn.
struct Twister {
  static constexpr int kWords = 624;

  uint32_t* words;
  int64_t next;
};

// Each function runs the elements from `begin`, a multiple of kRangeAlignment, to `end` on the
// calling thread.
struct Kernel {
  const char* instruction_set;
  void (*forward)(const Pass& pass, int64_t begin, int64_t end);
  // A summed view i is added to the accumulators at sums[i].
  void (*backward)(const Pass& pass, int64_t begin, int64_t end, double* const* sums);
  NormKernels norm;
  ProductKernels product;
  DenseKernels dense;
  SoftmaxKernels softmax;
  AttentionKernels attention;
  // `choices` gets the tap that each window chose, unless it is null.
  void (*max_pool)(const MaxPool& pool, const void* input, void* output, uint8_t* choices,
                   Range units);
  // An element is kept if its 32 random bits are at least `threshold`.
  void (*draw)(uint64_t seed, uint64_t threshold, bool* kept, int64_t begin, int64_t end);
  // As `bernoulli_` does. A bit is set if its 53 random bits are below `threshold`.
  void (*draw_like_pytorch)(Twister& twister, int64_t threshold, uint8_t* bits, int64_t count);
};

// A build for one machine leaves out what that cannot run.
extern const Kernel kBaselineKernel, kAvx2Kernel, kAvx512Kernel;

// Follows ATen's choice, so that ATEN_CPU_CAPABILITY applies.
C10_EXPORT const Kernel& best_kernel();

}  // namespace postops::cpu
