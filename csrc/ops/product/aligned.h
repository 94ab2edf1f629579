// A GPU multiplies 16-bit matrices several times slower unless every size and every row's address
// is a multiple of 8 elements. Many vocabularies are not, as GPT-2's 50,257 classes. So their
// products are cut into a large one that is aligned, and a narrow rest.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// The elements from one row of logits to the next, where we choose the layout.
int64_t aligned_row(const at::Tensor& like, int64_t classes);

// Those that the large product takes.
int64_t aligned_classes(const at::Tensor& like, int64_t classes);

// `at::linear`, which is cut in that way where that pays.
C10_EXPORT at::Tensor aligned_linear(const at::Tensor& input, const at::Tensor& weight,
                                     const at::Tensor& bias);

// Whether the tensor is the result of such a cut product. Its backward takes a gradient of any
// strides, and is fast with aligned rows.
bool wants_aligned_gradient(const at::Tensor& result);

}  // namespace postops
