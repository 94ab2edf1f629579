// Tells a planner which tensor each step reads and writes.
#pragma once

#include "ops/chain/passes/planner.h"
#include "ops/chain/passes/saved_forward.h"

namespace postops {

void bind_forward(Planner& planner, const Chain& chain, at::TensorList operands,
                  const at::Tensor& out);

// `written` has the masks if there are any, and then the hidden snapshots.
void bind_recording(Planner& planner, const SavePlan& plan, at::TensorList written);

// `grads` has the wanted gradients, in the order of their bits.
void bind_backward(Planner& planner, const SavedForward& forward, Wanted wanted,
                   at::TensorList grads);

}  // namespace postops
