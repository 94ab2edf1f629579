// Runs a normalisation and its chain on the CPU kernels. The arguments have been checked.
#pragma once

#include "ops/chain/passes/saved_forward.h"
#include "ops/norm/shape.h"

namespace postops::run {

// Either both are undefined, or a batch norm moves them towards the batch's.
struct RunningStatistics {
  at::Tensor mean, variance;
  double momentum;
};

bool takes(const RunningStatistics& running, const Norm& norm, const at::Tensor& input);

// Those by which a batch norm in evaluation mode normalises, in the form that norm() takes.
at::Tensor statistics_of(const RunningStatistics& running, double eps);

// Returns what run::record() does, and then the statistics: float64, with the means in one row and
// the inverse standard deviations in another. Given `statistics`, it neither measures nor returns
// any.
std::vector<at::Tensor> norm(const Norm& norm, const NormShape& shape, const Chain& chain,
                             const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                             at::Tensor statistics, const RunningStatistics& running);

// Returns what run::backward() does, and then the gradients of the weight and the bias, where those
// exist. The input's must be wanted. If the chain saved its own input, `input` stands in for that.
std::vector<at::Tensor> norm_backward(const Norm& norm, const NormShape& shape,
                                      const SavedForward& forward, const at::Tensor& input,
                                      const at::Tensor& statistics, const at::Tensor& grad,
                                      Wanted wanted);

}  // namespace postops::run
