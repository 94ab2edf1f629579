// Each kind of product has a file, with the three functions that run.h chooses among. Their inputs
// and gradients are readable already.
#pragma once

#include "ops/product/shape.h"

namespace postops::run {

struct ProductKind {
  void (*product)(const ProductShape& shape, const at::Tensor& input, const at::Tensor& weight,
                  const at::Tensor& bias, const at::Tensor& result, const Pass* chain);
  at::Tensor (*input_grad)(const ProductShape& shape, const at::Tensor& grad,
                           const at::Tensor& weight);
  // It returns false where the kernel would be inaccurate.
  bool (*weight_grad)(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& input,
                      const at::Tensor& result);
};

// The first serves linear layers, and pointwise and unfolded convolutions.
extern const ProductKind kMatrixKind, kDepthwiseKind, kDense3x3Kind;

// With the given channels and pixels, and the leading sizes of `like`.
at::Tensor fresh_images(const ProductShape& shape, const at::Tensor& like, int64_t channels,
                        int64_t cpu::Axis::* side);

// The pixels that a strided 1x1 convolution reads.
at::Tensor sampled(const ProductShape& shape, at::Tensor images);

at::Tensor readable_matrix(const at::Tensor& matrix);

// A linear layer's, laid out column by column.
at::Tensor input_grad_by_columns(const ProductShape& shape, const at::Tensor& grad,
                                 const at::Tensor& weight);

inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.itemsize() == 2 ? tensor.to(at::kFloat) : tensor;
}

// A bias as the kernels read it. An undefined one has no data.
class WideBias {
 public:
  explicit WideBias(const at::Tensor& bias)
      : values_(bias.defined() ? widened(bias).contiguous() : bias) {}
  const float* data() const {
    return values_.defined() ? values_.const_data_ptr<float>() : nullptr;
  }

 private:
  at::Tensor values_;
};

}  // namespace postops::run
