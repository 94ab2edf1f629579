// Attention as one operator on the CPU. It keeps its inputs, its result, two numbers for each query
// and a bit for each weight that dropout may drop.
#pragma once

#include "ops/chain/builder.h"

namespace postops {

// Those of `torch.nn.functional.scaled_dot_product_attention`, and then ours.
struct AttentionArguments {
  at::Tensor query, key, value, mask;  // The mask may be undefined.
  double dropout_p;
  bool is_causal;
  std::optional<double> scale;
  bool enable_gqa;
  // It runs on the scaled scores before the mask. An operand has one value, or one for each head.
  ChainBuilder chain;

  // Attention that a program spells in other operators has a contiguous result, and gives NaN where
  // PyTorch's function gives zeros. So it is declined unless its inputs are finite, and each query
  // has a score above this.
  std::optional<double> least_largest_score;
  // The program may write these before backward, if eager does not keep them. The bits stand for
  // the query, the key, the value, the mask and the result.
  int64_t exposed;
};

// An undefined result leaves the call to the caller, with nothing done and no number drawn. That is
// so for bad arguments too.
C10_EXPORT at::Tensor attention(AttentionArguments arguments);

}  // namespace postops
