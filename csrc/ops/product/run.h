// Runs a product on the CPU kernels. The tensors have the sizes that the shape was made from.
#pragma once

#include "ops/product/shape.h"

namespace postops::run {

// Laid out as PyTorch's would be, and not yet computed.
at::Tensor fresh_product(const ProductShape& shape, const at::Tensor& input);

// For a dense convolution. It is 0 where the kernels cannot take this weight.
double largest_tile_ratio(const at::Tensor& weight);

// The bias may be undefined. A `chain` has `result` as its source.
void product(const ProductShape& shape, const at::Tensor& input, const at::Tensor& weight,
             const at::Tensor& bias, const at::Tensor& result, const Pass* chain);

// An input or a gradient as the kernels read it, which may be a copy. A linear layer's is a matrix,
// or is contiguous.
at::Tensor readable(const ProductShape& shape, const at::Tensor& images);

// For these three, `grad` is readable. With `by_columns`, a linear layer's result is column-major.
// The first two give an undefined tensor where a dense convolution's kernel would be inaccurate.
at::Tensor input_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& weight,
                      bool by_columns);
// It gets the weight's `strides`, which are those of a dense tensor.
at::Tensor weight_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& input,
                       at::IntArrayRef strides);
at::Tensor bias_grad(const ProductShape& shape, const at::Tensor& grad);

// Those of the input, the weight and the bias, each if it `needs` one.
std::vector<at::Tensor> pytorchs_convolution_grads(const ProductShape& shape,
                                                   const at::Tensor& grad, const at::Tensor& input,
                                                   const at::Tensor& weight,
                                                   std::array<bool, 3> needs);

// Of two matrices of one dtype. The result is contiguous, and has that dtype or float32. The bias
// may be undefined. A product that `adds` to the result has no bias, and sums no more
// than kLongestPlainSum terms.
void matrix_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias,
                    const at::Tensor& result, bool adds);

at::DimVector weight_sizes(const ProductShape& shape);

}  // namespace postops::run
