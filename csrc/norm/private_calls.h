// The functions of run.h through the private operators, which check everything.
#pragma once

#include "norm/run.h"

namespace postops::private_calls {

std::vector<at::Tensor> norm(const Norm& norm, Encoded encoded, const SaveCriteria& criteria,
                             const at::Tensor& input, at::TensorList operands,
                             const at::Tensor& statistics, const run::RunningStatistics& running);

std::vector<at::Tensor> norm_backward(const Norm& norm, const SavedForward& forward,
                                      Encoded encoded, const at::Tensor& input,
                                      const at::Tensor& statistics, const at::Tensor& grad,
                                      Wanted wanted);

}  // namespace postops::private_calls
