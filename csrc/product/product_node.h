// Training a product. Its chain has a node of its own, and forward runs the two together.
#pragma once

#include "product/shape.h"

namespace postops {

// The result, with its node where autograd records. Unless operators are watched, it has yet to be
// computed, from what this leaves in `input`. The bias may be undefined.
at::Tensor start_product(const ProductShape& shape, at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& bias);

}  // namespace postops
