// Training a normalisation with its chain. Backward keeps the input and the statistics.
#pragma once

#include "norm/run.h"

namespace postops {

// Returns the result and the statistics. The chain is checked, and fits one pass.
std::pair<at::Tensor, at::Tensor> differentiable_norm(const Norm& norm, const Chain& chain,
                                                      Encoded encoded, const at::Tensor& input,
                                                      at::TensorList operands,
                                                      const run::RunningStatistics& running);

}  // namespace postops
