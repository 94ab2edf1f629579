// Which chains a compiled graph runs faster on the engines than in Inductor's own code.
#pragma once

#include "ops/chain/chain.h"

namespace postops {

// It adds no guard: with dynamic shapes, the sizes of the call that is being compiled decide.
bool beats_inductor(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                    bool training);

}  // namespace postops
