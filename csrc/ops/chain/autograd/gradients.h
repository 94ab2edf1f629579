// A chain's backward: on an engine where that is possible, and otherwise in plain operators.
#pragma once

#include "ops/chain/autograd/node_state.h"

namespace postops {

// Takes and returns what plain_backward() does.
variable_list gradients(const NodeState& state, const SavedForward& forward,
                        const variable_list& arriving, Wanted wanted);

}  // namespace postops
