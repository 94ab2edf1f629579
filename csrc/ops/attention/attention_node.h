// Runs attention on checked arguments, and records it for backward.
#pragma once

#include "ops/attention/attention.h"

namespace postops {

struct AttentionResult {
  bool is_contiguous;  // If not, it is laid out like the query.
  bool is_copied;      // Backward keeps a copy, so that the program may write the result.
};

// It gives an undefined tensor, and puts the generator back, where `least_largest_score` says so.
at::Tensor run_attention(const AttentionArguments& arguments, const Chain& chain,
                         AttentionResult result);

// The tensor with a size of 1 where it has been expanded.
at::Tensor without_repeats(at::Tensor tensor);

}  // namespace postops
