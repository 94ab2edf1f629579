// A normalisation in plain PyTorch operators, for a backward that is differentiated again.
#pragma once

#include "ops/norm/shape.h"

namespace postops {

class PlainNorm {
 public:
  PlainNorm(const Norm& norm, const at::Tensor& input);

  // In the computed type.
  at::Tensor result() const;

  // From the result's gradient: the input's, then the weight's and the bias's where those exist.
  std::vector<at::Tensor> gradients(const at::Tensor& grad) const;

  // As the function of this name below, on whole tensors.
  std::vector<at::Tensor> second_gradients(const at::Tensor& grad, at::TensorList directions,
                                           bool for_input) const;

 private:
  // The part of a tensor that normalising lets through, either way.
  at::Tensor projected(const at::Tensor& tensor) const;
  at::Tensor weighted(const at::Tensor& tensor) const;
  at::Tensor sum_to(const at::Tensor& parameter, const at::Tensor& terms) const;
  // Over the elements that share a statistic. It broadcasts to the input.
  at::Tensor mean_of(const at::Tensor& tensor) const;
  at::Tensor broadcastable(const at::Tensor& parameter) const;

  const Norm& norm_;
  at::ScalarType dtype_;
  int64_t rank_;
  at::Tensor inverse_deviation_, normalised_;
};

// The derivatives of PlainNorm::gradients(grad) along `directions`, which may be undefined and
// stand for its three results. They are those for `grad`, the input if that is asked for, and the
// weight.
std::vector<at::Tensor> second_gradients(const Norm& norm, const at::Tensor& input,
                                         const at::Tensor& grad, at::TensorList directions,
                                         bool for_input);

}  // namespace postops
