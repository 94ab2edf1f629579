// The second derivative of relu and its like is zero. PyTorch has it in the graph all the same, so
// a gradient penalty gives zeros, and not None, to whatever lies upstream. Masks have no graph.
#pragma once

#include "compat/autograd_internals.h"
#include "ops/chain/chain.h"

namespace postops {

// Ties those of `grads` that came back through such a step to what lies upstream of it. `inputs`
// and `grads` each list the input and then the operands. Any further inputs are a
// normalisation's, and so lie upstream of every step.
void add_zero_curvature(c10::ArrayRef<Step> steps, const NodeInputs& inputs, variable_list& grads);

}  // namespace postops
