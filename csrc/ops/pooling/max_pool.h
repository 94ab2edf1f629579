// PyTorch's max pooling, with the same bits. In training it runs only where a recipe may be saved.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// It keeps each window's choice in a byte, or on a GPU in 2 or 4, and not its input.
C10_EXPORT at::Tensor lean_max_pool2d(const at::Tensor& input, at::IntArrayRef kernel,
                                      at::IntArrayRef stride, at::IntArrayRef padding,
                                      bool ceil_mode);

}  // namespace postops
