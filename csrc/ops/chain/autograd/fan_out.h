// Under autocast, each product casts a float32 argument for itself, and autograd casts each one's
// gradient back and adds them up. Here the products share one copy, and one pass adds.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// An alias for each reader of a 16-bit twin. Their gradients are added in float32, as in eager.
C10_EXPORT std::vector<at::Tensor> fan_out(const at::Tensor& lowered, int64_t readers);

}  // namespace postops
