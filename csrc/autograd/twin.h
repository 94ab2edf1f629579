// Stand-ins for tensors that the program is free to change between forward and backward.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// A parameter or a view of one, which `.data` and fused optimisers write without a trace.
bool is_trainable(const at::Tensor& tensor);

// A copy that stands where the tensor does in autograd's graph. Unlike a clone it adds no node, and
// for a small CPU tensor it calls no operator. An undefined tensor stays undefined.
at::Tensor twin_of(const at::Tensor& tensor);

// The same without the copy. Like a view, it keeps the memory if the program assigns to `.data`.
at::Tensor alias_of(const at::Tensor& tensor);

}  // namespace postops
