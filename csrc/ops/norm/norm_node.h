// Training a normalisation with its chain. Backward keeps the input and the statistics.
#pragma once

#include "ops/chain/autograd/chain_node.h"
#include "ops/norm/run.h"

namespace postops {

struct Normalised {
  at::Tensor result, statistics;
  Norm norm;  // with the copies of its parameters, if those were asked for
};

// Only an empty chain may come without a plan for saving.
Normalised differentiable_norm(Norm norm, const NormOutput& output, const PlannedChain& chain,
                               const at::Tensor& input, const run::RunningStatistics& running);

// Makes twins of the copies that a GPU's forward has `written`, and puts them in the norm.
void adopt_copies(Norm& norm, at::TensorList written);

}  // namespace postops
