// Training through run_in_chunks().
//
// A reduced loss gets one number in backward, which only scales its gradients. So forward makes
// those while it has each chunk's logits, and no product runs twice.
#pragma once

#include "ops/loss/chunks.h"

namespace postops {

// Whether a checkpoint or other saved-tensor hooks, besides our own for recipes, are in force.
bool has_users_hooks();

// If not, backward computes the logits again.
bool can_differentiate_early(at::ScalarType product, int64_t reduction);

// Its tensors are checked, and are ordinary or the compiler's stand-ins.
at::Tensor differentiable_linear_loss(LinearLoss loss);

// The same by PyTorch's operators, for any tensors.
at::Tensor plain_linear_loss(const LinearLoss& loss, bool clears_ignored = false);

}  // namespace postops
