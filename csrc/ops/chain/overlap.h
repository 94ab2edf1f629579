// Questions about shared addresses. ATen's MemoryOverlap.h gives up on tensors that are not dense.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// Whether two elements share an address. Exact, unless sizes are symbolic.
bool overlaps_itself(const at::Tensor& tensor);

// Whether the ranges from each tensor's first byte to its last meet. Neither may be empty.
bool byte_ranges_meet(const at::Tensor& x, const at::Tensor& y);

// Whether a write to one changes the other, or its version.
bool shares_memory(const at::Tensor& x, const at::Tensor& y);

}  // namespace postops
