// Training on the engines.
#pragma once

#include "ops/chain/passes/run.h"

namespace postops {

// Whether autograd will record a call on these tensors.
C10_EXPORT bool needs_grad(const at::Tensor& input, at::TensorList operands);

// Raises where autograd forbids a recorded write to the tensor, as on a leaf.
void check_recorded_write(const at::Tensor& input);

// Runs a checked chain of one pass, and records it if a gradient is needed.
at::Tensor differentiable_chain(const Chain& chain, Encoded encoded, const at::Tensor& input,
                                at::TensorList operands);

// A checked chain of one pass, with ordinary operands, and what has been decided about it.
struct PlannedChain {
  const Chain& steps;
  Encoded encoded;
  at::TensorList operands;
  const SavePlan* saves = nullptr;  // Null where autograd does not record.
  bool overwrites = false;          // its input, which is then no view
  at::Tensor* masks = nullptr;      // It gets the mask bits that the node saves.
};

// A `host` has yet to write the input.
at::Tensor run_planned(const PlannedChain& chain, const at::Tensor& input,
                       const run::Host* host = nullptr);

// Runs a checked chain of one pass in place, and records it. Returns false, with nothing done,
// where autograd cannot express that. A view can be rebased on a node with one output only, and a
// node that saved the view itself would keep it alive for good.
bool try_record_inplace(const Chain& chain, Encoded encoded, const at::Tensor& input,
                        at::TensorList operands);

}  // namespace postops
