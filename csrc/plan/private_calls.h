// The private operators, each one pass of an engine. These functions call them through the
// dispatcher, so that dispatch modes and the profiler see them.
#pragma once

#include "plan/save_plan.h"

namespace postops::private_ops {

at::Tensor chain(const at::Tensor& input, Encoded encoded, at::TensorList operands);
void chain_out(const at::Tensor& input, Encoded encoded, at::TensorList operands,
               const at::Tensor& out);

// Returns the result, the masks if there are any, and the hidden
// snapshots.
std::vector<at::Tensor> record(const at::Tensor& input, Encoded encoded, at::TensorList operands,
                               const SaveCriteria& criteria);

// Returns the wanted gradients, which must be among those that were requested.
std::vector<at::Tensor> backward(const at::Tensor& grad, Encoded encoded, at::TensorList saved,
                                 int64_t criteria, at::IntArrayRef geometry, Wanted wanted);

}  // namespace postops::private_ops
