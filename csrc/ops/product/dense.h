// Runs dense 3x3 convolutions on all threads. No result depends on how many there are.
#pragma once

#include "kernels/cpu/product/dense_pass.h"

namespace postops::cpu {

// Dense3x3::largest_ratio for these filters. It is 0 for those that only the definition computes as
// PyTorch does: whole numbers, a tap of zeros, a few large weights among small ones, extreme
// values.
float largest_ratio_for(const Filters& filters, int64_t inputs, int64_t outputs);

// A `chain` reads the output, and has run over all of it afterwards.
void convolve(const Dense3x3& convolution, const Pass* chain);

// The convolution's output holds that output's gradient, and its filters get theirs. It returns
// false if rounding or a value that is not finite has spoilt them.
bool weight_grad(const Dense3x3& convolution);

}  // namespace postops::cpu
