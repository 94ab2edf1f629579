// Each function runs one pass on checked arguments. Where a dispatch mode, a tracer or the profiler
// is watching, it goes through a private operator, which decodes and checks the chain again.
#pragma once

#include "kernels/common/engine.h"
#include "ops/chain/passes/saved_forward.h"

namespace postops {

// Whether the engines can read this tensor, and our autograd nodes differentiate it. This looks at
// the tensor alone: a dispatch mode must not move a checkpoint's recomputation to the other path.
C10_EXPORT bool is_ordinary(const at::Tensor& tensor);

// Whether the kernels of normalisations and products can, as far as the tensor alone tells.
bool heads_can_read(const at::Tensor& tensor);
inline bool products_can_read(const at::Tensor& tensor) {
  return heads_can_read(tensor) && !on_gpu(tensor.device());
}

namespace private_calls {

// `_chain` through the dispatcher. It alone is differentiable.
at::Tensor dispatch_chain(Encoded encoded, const at::Tensor& input, at::TensorList operands);

// The rest are as in run.h.

at::Tensor chain(const Chain& chain, Encoded encoded, const at::Tensor& input,
                 at::TensorList operands);

void chain_into(const Chain& chain, Encoded encoded, const at::Tensor& input,
                at::TensorList operands, const at::Tensor& out);

std::vector<at::Tensor> record(const Chain& chain, Encoded encoded, const SavePlan& plan,
                               const at::Tensor& input, at::TensorList operands);

std::vector<at::Tensor> backward(const SavedForward& forward, Encoded encoded,
                                 const at::Tensor& grad, Wanted wanted);

}  // namespace private_calls
}  // namespace postops
