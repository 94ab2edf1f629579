// Training on the engines.
#pragma once

#include "plan/run.h"

namespace postops {

// Whether autograd will record a call on these tensors.
bool needs_grad(const at::Tensor& input, at::TensorList operands);

// Raises where autograd forbids a recorded write to the tensor, as on a leaf.
void check_recorded_write(const at::Tensor& input);

// Runs a checked chain of one pass, and records it if a gradient is needed.
at::Tensor differentiable_chain(const Chain& chain, Encoded encoded, const at::Tensor& input,
                                at::TensorList operands);

// The same on a fresh tensor that is no view, which the chain overwrites unless backward needs it.
// A `host` has yet to write that tensor.
at::Tensor chain_on_fresh(const Chain& chain, Encoded encoded, const at::Tensor& input,
                          at::TensorList operands, const run::Host* host);

// Runs a checked chain of one pass in place, and records it. Returns false, with nothing done,
// where autograd cannot express that. A view can be rebased on a node with one output only, and a
// node that saved the view itself would keep it alive for good.
bool try_record_inplace(const Chain& chain, Encoded encoded, const at::Tensor& input,
                        at::TensorList operands);

}  // namespace postops
