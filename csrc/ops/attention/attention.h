// PyTorch's attention, with less kept for backward wherever a recipe may be saved.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// With dropout on the CPU, it keeps the softmax and a bit for each element, of three float
// matrices.
C10_EXPORT at::Tensor lean_attention(const at::Tensor& query, const at::Tensor& key,
                                     const at::Tensor& value, const std::optional<at::Tensor>& mask,
                                     double dropout_p, bool is_causal, std::optional<double> scale,
                                     bool enable_gqa);

}  // namespace postops
