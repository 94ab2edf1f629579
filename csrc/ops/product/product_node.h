// Training a product. Its chain has a node of its own, and forward runs the two together.
#pragma once

#include "ops/product/shape.h"

namespace postops {

// Whether PyTorch computes the product. A dispatch mode, such as one that counts operations, must
// see PyTorch's. The node is ours all the same, since a checkpoint must save the same tensors when
// it recomputes without the mode.
bool is_computed_at_start(const ProductShape& shape);

// The result, with its node where autograd records. Unless it is computed already, the caller does
// that from what this leaves in `input`. The bias may be undefined.
at::Tensor start_product(const ProductShape& shape, at::Tensor& input, const at::Tensor& weight,
                         const at::Tensor& bias);

}  // namespace postops
