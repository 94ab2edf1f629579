// The very masks that `F.dropout` would draw. They leave the generator where it would be too.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// On a GPU only PyTorch's own kernel can draw it, and it follows the tensor's dtype, layout and
// alignment.
at::Tensor eagers_keep_mask(const at::Tensor& like, double p);

// For a contiguous CPU tensor of so many elements. Element i is bit i % 8 of byte i / 8. Eight more
// bytes follow, so that a kernel may read whole words.
at::Tensor eagers_keep_bits(int64_t count, double p);

}  // namespace postops
