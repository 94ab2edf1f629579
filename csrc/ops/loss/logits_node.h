// The loss of logits that exist. It keeps them or a copy, with a few numbers for each row, and
// backward writes their gradient over them unless somebody else still holds them.
#pragma once

#include "ops/chain/builder.h"
#include "ops/loss/criterion.h"

namespace postops {

// What the graph knows about the logits.
struct LogitsOrigin {
  bool is_new;            // It made their memory, so no raw pointer to that can exist yet.
  bool is_private;        // Besides, only the loss reads them.
  bool eager_keeps_them;  // So the program is not free to write them before backward.
};

// The criterion has a target for each row, in the order of the logits' other dimensions. The chain
// is from chain_for_blocks().
at::Tensor loss_of_logits(const at::Tensor& logits, int64_t class_dim, LogitsOrigin origin,
                          const ChainBuilder& chain, const Criterion& criterion);

}  // namespace postops
