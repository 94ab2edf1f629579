// Backward in plain PyTorch operators, from the same saved tensors and the same formulas as the
// engines. It is differentiable, and takes batched and dual gradients.
#pragma once

#include "ops/chain/passes/saved_forward.h"

namespace postops {

// `arriving[k]` is the gradient of the value that enters step k, and the last is the result's. Any
// but one may be undefined. Returns the input's gradient and each operand's, where wanted.
std::vector<at::Tensor> plain_backward(const SavedForward& forward, at::TensorList arriving,
                                       Wanted wanted);

// The gradient of an operand, from a term for each of the input's elements.
at::Tensor sum_to_operand(const at::Tensor& grad, const Geometry& geometry, int operand);

// How the result moves when one operand moves by `direction`, for a chain that saved no values.
// This is the transpose of that operand's gradient. The result has the computed type.
at::Tensor plain_operand_tangent(const SavedForward& forward, int operand,
                                 const at::Tensor& direction, c10::SymIntArrayRef sizes,
                                 const at::TensorOptions& options);

}  // namespace postops
