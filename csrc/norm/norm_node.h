// Training a normalisation with its chain. Backward keeps the input and the statistics.
#pragma once

#include "autograd/chain_node.h"
#include "norm/run.h"

namespace postops {

// Returns the result and the statistics. Only an empty chain may come without a plan for saving.
std::pair<at::Tensor, at::Tensor> differentiable_norm(const Norm& norm, const PlannedChain& chain,
                                                      const at::Tensor& input,
                                                      const run::RunningStatistics& running);

}  // namespace postops
