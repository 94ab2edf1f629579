// Training a product with its chain. Each has a node of its own, and forward runs them together.
#pragma once

#include "chain/chain.h"
#include "product/shape.h"

namespace postops {

// The bias may be undefined. The chain fits one pass, has ordinary operands, and is checked here.
at::Tensor differentiable_product(const ProductShape& shape, const at::Tensor& input,
                                  const at::Tensor& weight, const at::Tensor& bias,
                                  const Chain& chain, Encoded encoded, at::TensorList operands);

// The same chain, on a product that PyTorch has just made.
at::Tensor chain_after_pytorchs(const at::Tensor& product, const Chain& chain, Encoded encoded,
                                at::TensorList operands);

}  // namespace postops
