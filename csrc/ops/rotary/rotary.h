// A rotary position embedding on a GPU, in one launch each way and with eager PyTorch's bits.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// `x * cos + cat(-x[..., half:], x[..., :half]) * sin`, in the dtype `lowered` if that is given.
// The result is undefined, with nothing computed, where the kernel does not take the tensors.
C10_EXPORT at::Tensor rotate(const at::Tensor& x, const at::Tensor& cos, const at::Tensor& sin,
                             std::optional<at::ScalarType> lowered);

}  // namespace postops
