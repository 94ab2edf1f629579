// Deals products out to threads. No result depends on how many there are.
#pragma once

#include "kernels/cpu/product/product_pass.h"

namespace postops::cpu {

// A `chain` reads the result, and has run over all of it afterwards.
void multiply(const MatrixProduct& product, const Pass* chain = nullptr);

// Writes one float32 matrix: the sum of the batch's products.
void multiply_and_sum(const MatrixProduct& product);

void convolve(const Depthwise& convolution, const void* input, void* output, const Pass* chain);
void convolve_backward(const Depthwise& convolution, const void* grad, void* input_grad);

// `sums` are laid out like the convolution's weight.
void weight_grad(const Depthwise& convolution, const void* input, const void* grad, float* sums);

}  // namespace postops::cpu
