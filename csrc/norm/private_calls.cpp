#include "norm/private_calls.h"

#include "plan/find_operator.h"
#include "pytorch/internals.h"

namespace postops::private_calls {
namespace {

using Optional = const std::optional<at::Tensor>&;

std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}

}  // namespace

Tensors norm(const Norm& norm, Encoded encoded, const SaveCriteria& criteria,
             const at::Tensor& input, at::TensorList operands, const at::Tensor& statistics,
             const run::RunningStatistics& running) {
  static const auto op = find<Tensors, int64_t, int64_t, int64_t, double, Optional, Optional,
                              Optional, Optional, Optional, double>("torch_postops::_norm");
  const BelowAutograd below;
  return op.call(input, encoded.codes, encoded.numbers, operands, criteria.pack(),
                 int64_t(norm.kind), norm.size, norm.eps, if_defined(norm.weight),
                 if_defined(norm.bias), if_defined(statistics), if_defined(running.mean),
                 if_defined(running.variance), running.momentum);
}

Tensors norm_backward(const Norm& norm, const SavedForward& forward, Encoded encoded,
                      const at::Tensor& input, const at::Tensor& statistics, const at::Tensor& grad,
                      Wanted wanted) {
  static const auto op =
      find<Tensors, int64_t, at::IntArrayRef, int64_t, int64_t, int64_t, const at::Tensor&,
           Optional, Optional, const at::Tensor&>("torch_postops::_norm_backward");
  const BelowAutograd below;
  return op.call(grad, encoded.codes, encoded.numbers, forward.saved, forward.plan.criteria.pack(),
                 forward.geometry.pack(), wanted.bits, int64_t(norm.kind), norm.size, input,
                 if_defined(norm.weight), if_defined(norm.bias), statistics);
}

}  // namespace postops::private_calls
