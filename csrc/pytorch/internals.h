// Tells apart the tensors that the engines read, a compiler's stand-ins and all others. Only the
// questions about stand-ins and their sizes go to Python.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// Whether the tensor is batched, dual, or otherwise not just the values in its memory.
bool is_transformed(const at::Tensor& tensor);

// Whether its storage should hold the tensor's elements. A wrapper's or a fake one's does not.
bool has_own_memory(const at::Tensor& tensor);

// Whether the engines can read this tensor, and our autograd nodes differentiate it. This looks at
// the tensor alone: a dispatch mode must not move a snapshot's recomputation to the other path.
bool is_ordinary(const at::Tensor& tensor);

// Whether this is the compiler's stand-in for a tensor of no subclass, transform or tangent.
bool is_stand_in(const at::Tensor& tensor);

// The size in the call that is being compiled, or nothing where it depends on data. It adds no
// guard, so it may decide speed but never values.
std::optional<int64_t> size_hint(const c10::SymInt& size);

}  // namespace postops
