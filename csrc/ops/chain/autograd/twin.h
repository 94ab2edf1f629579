// Stand-ins for tensors that the program is free to change between forward and backward.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// A parameter or a view of one, which `.data` and fused optimisers write without a trace.
bool is_trainable(const at::Tensor& tensor);

// A copy that stands where the tensor does in autograd's graph. Unlike a clone it adds no node, and
// for a small CPU tensor it calls no operator. An undefined tensor stays undefined.
at::Tensor twin_of(const at::Tensor& tensor);

// Two in one launch.
std::pair<at::Tensor, at::Tensor> twins_of(const at::Tensor& one, const at::Tensor& other);

// A twin of a large tensor: the copy is made only when one of the two is written. That moves the
// written one, so unless the tensor `is_new`, nothing else may point into its memory.
at::Tensor lazy_twin_of(const at::Tensor& tensor, bool is_new);

// The same without the copy. Like a view, it keeps the memory if the program assigns to `.data`.
C10_EXPORT at::Tensor alias_of(const at::Tensor& tensor);

}  // namespace postops
