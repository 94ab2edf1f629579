// A normalisation and its chain on a GPU.
//
// The norm kernels do the most common chains themselves. For any other they only measure, and
// normalising is then the start of the chain's pass. Both ways give the same bits.
//
// The statistics are the table of kernels/common/norm_work.h, in the computed type.
#pragma once

#include "ops/norm/run.h"

namespace postops::gpu {

// The most steps that normalising adds to a pass. Each has a tensor.
constexpr size_t kOwnSteps = 4;

// If not, PyTorch either takes these tensors or words the refusal.
bool takes(const Norm& norm, const at::Tensor& input);

// Whether backward would be no slower than PyTorch's, and need no more memory.
bool suits_training(const Norm& norm, const at::Tensor& input);

// Whether a pass has room for the normalisation beside this chain.
bool has_room(const Chain& chain);

std::array<int64_t, 2> statistics_shape(const Norm& norm, const at::Tensor& input);

// These two are as in run.h. Copies of the parameters come just before the statistics, and
// frozen parameters get no gradients.

std::vector<at::Tensor> norm(const Norm& norm, const NormOutput& output, const Chain& chain,
                             const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                             at::Tensor statistics, const run::RunningStatistics& running);

std::vector<at::Tensor> norm_backward(const Norm& norm, SavedForward forward,
                                      const at::Tensor& input, const at::Tensor& statistics,
                                      const at::Tensor& grad, Wanted wanted);

}  // namespace postops::gpu
