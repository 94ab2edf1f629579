// The softmax of a block of logits, which has the shape [outer, classes, inner].
// On a GPU, a block has all the classes.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/common/softmax_pass.h"

namespace postops {

struct BlockTargets {
  at::Tensor labels;     // of the block's rows, contiguous, and -1 for an ignored one
  at::Tensor smoothing;  // of the block's classes, contiguous, or undefined
  int64_t first_class = 0;
};

// `moments` has a contiguous line for each Moment, or each plain one, in the logits' computed type.
// A GPU also fills `copy`, if that is defined, with the rows that are not ignored.
void measure_softmax(const at::Tensor& logits, const BlockTargets& targets,
                     const at::Tensor& moments, const at::Tensor& copy = {});

// `slopes` likewise has one for each SlopeLine. `grad` may be the logits.
void differentiate_softmax(const at::Tensor& logits, const BlockTargets& targets,
                           const at::Tensor& slopes, const at::Tensor& grad);

// The moments of whole rows, from `parts` with those of each block of classes. `smoothing_sums` has
// each block's total, or is undefined.
at::Tensor merged_moments(const at::Tensor& parts, const at::Tensor& smoothing_sums);

}  // namespace postops
