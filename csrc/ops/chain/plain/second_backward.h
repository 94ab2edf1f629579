// The passes over a chain that a second backward needs, in plain operators and a slice at a time.
#pragma once

#include "ops/chain/passes/saved_forward.h"

namespace postops {

// Returns what plain_backward() does.
std::vector<at::Tensor> sliced_backward(const SavedForward& forward, at::TensorList arriving,
                                        Wanted wanted);

// Differentiates the backward that took `grad`. `directions` has a gradient, or an undefined
// tensor, for the input's gradient and for each operand's. Returns the gradients of `grad` and of
// the saved tensors, for those that are `needed` in that order.
std::vector<at::Tensor> second_backward(const SavedForward& forward, const at::Tensor& grad,
                                        at::TensorList directions, c10::ArrayRef<bool> needed);

}  // namespace postops
