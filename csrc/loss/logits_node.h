// Cross-entropy of logits that exist. It keeps them as they are, with two numbers for each row, and
// backward writes their gradient over them unless somebody else still holds them.
#pragma once

#include "chain/builder.h"
#include "loss/criterion.h"

namespace postops {

// The criterion has a target for each row, in the order of the logits' other dimensions. The chain
// is from chain_for_blocks(). `is_new` tells that no raw pointer to the logits can exist yet.
at::Tensor loss_of_logits(const at::Tensor& logits, int64_t class_dim, bool is_new,
                          const ChainBuilder& chain, const Criterion& criterion);

}  // namespace postops
