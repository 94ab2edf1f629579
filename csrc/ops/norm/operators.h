// The functions of run.h, or of gpu.h on a GPU, on a checked chain. They check the rest, and
// go through the private operators where a dispatch mode, a tracer or the profiler is watching.
#pragma once

#include "ops/chain/passes/find_operator.h"
#include "ops/norm/run.h"

namespace postops {

// Whether the chain can run in the normalisation's own pass.
bool can_host(const Norm& norm, const Chain& chain, const at::Tensor& input);

// Whether that pass can store its result in 16 bits.
bool can_lower(const Norm& norm, const Chain& chain, const SavePlan& plan, const at::Tensor& input);

at::ScalarType statistics_dtype(const at::Tensor& input);

namespace private_calls {

std::vector<at::Tensor> norm(const Norm& norm, const NormOutput& output, const Chain& chain,
                             Encoded encoded, const SavePlan& plan, const at::Tensor& input,
                             at::TensorList operands, const at::Tensor& statistics,
                             const run::RunningStatistics& running);

std::vector<at::Tensor> norm_backward(const Norm& norm, const SavedForward& forward,
                                      Encoded encoded, const at::Tensor& input,
                                      const at::Tensor& statistics, const at::Tensor& grad,
                                      Wanted wanted);

}  // namespace private_calls
}  // namespace postops
