// A normalisation in plain PyTorch operators, for a backward that is differentiated again.
#pragma once

#include "norm/shape.h"

namespace postops {

class PlainNorm {
 public:
  PlainNorm(const Norm& norm, const at::Tensor& input);

  // In the computed type.
  at::Tensor result() const;

  // From the result's gradient: the input's, then the weight's and the bias's where those exist.
  std::vector<at::Tensor> gradients(const at::Tensor& grad) const;

 private:
  // Over the elements that share a statistic. It broadcasts to the input.
  at::Tensor mean_of(const at::Tensor& tensor) const;
  at::Tensor broadcastable(const at::Tensor& parameter) const;

  const Norm& norm_;
  at::ScalarType dtype_;
  int64_t rank_;
  at::Tensor inverse_deviation_, normalised_;
};

}  // namespace postops
