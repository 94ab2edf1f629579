// What only Python knows about the tensors and sizes that torch.compile traces with. Ordinary
// tensors and sizes are answered without it.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// Whether this is the compiler's stand-in for a tensor of no subclass, transform or tangent.
bool is_stand_in(const at::Tensor& tensor);

// The size in the call that is being compiled, or nothing where it depends on data. It adds no
// guard, so it may decide speed but never values.
std::optional<int64_t> size_hint(const c10::SymInt& size);

}  // namespace postops
