// A normalisation on a GPU, which has no reductions of our own. ATen measures the statistics, and
// normalising is then the start of the chain's pass.
//
// Its statistics are the table of engine/norm_cells.h, in the computed type.
#pragma once

#include "norm/run.h"

namespace postops::composed {

// If not, PyTorch either takes these tensors or words the refusal.
bool takes(const Norm& norm, const at::Tensor& input);

// Whether backward would need no more memory than PyTorch's.
bool suits_training(const Norm& norm, const at::Tensor& input);

// Whether a pass has room for the normalisation beside this chain.
bool has_room(const Norm& norm, const Chain& chain);

std::array<int64_t, 2> statistics_shape(const Norm& norm, const at::Tensor& input);

// These two are as in run.h. Copies of the parameters come just before the statistics.

std::vector<at::Tensor> norm(const Norm& norm, const NormOutput& output, const Chain& chain,
                             const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                             at::Tensor statistics, const run::RunningStatistics& running);

std::vector<at::Tensor> norm_backward(const Norm& norm, SavedForward forward,
                                      const at::Tensor& input, const at::Tensor& statistics,
                                      const at::Tensor& grad, Wanted wanted);

}  // namespace postops::composed
