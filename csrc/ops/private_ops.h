// The private operators, each one pass of an engine. These functions call them through the
// dispatcher, so that dispatch modes and the profiler see them.
#pragma once

#include "plan/recording.h"

namespace postops::private_ops {

at::Tensor chain(const at::Tensor& input, Encoded encoded, at::TensorList operands);
void chain_out(const at::Tensor& input, Encoded encoded, at::TensorList operands,
               const at::Tensor& out);

// Returns the result, the masks if there are any, and the hidden
// checkpoints.
std::vector<at::Tensor> record(const at::Tensor& input, Encoded encoded, at::TensorList operands,
                               const Request& request);

// Returns the wanted gradients, which must be among those that were requested.
std::vector<at::Tensor> backward(const at::Tensor& grad, Encoded encoded, at::TensorList saved,
                                 int64_t request, at::IntArrayRef geometry, Wanted wanted);

}  // namespace postops::private_ops
