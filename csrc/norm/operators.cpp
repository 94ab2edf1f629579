// The private operators of a normalisation with a chain, which run on the CPU only. Calls go
// through them where the dispatcher has more to do, and `torch.ops` lets anyone call them with
// anything.
#include "norm/operators.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "chain/checks.h"
#include "norm/run.h"
#include "plan/allocation.h"
#include "plan/find_operator.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

using Tensors = std::vector<at::Tensor>;
using Optional = const std::optional<at::Tensor>&;

NormShape checked_shape(const char* op, const Norm& norm, const at::Tensor& input) {
  const std::optional<NormShape> shape = NormShape::of(norm, input);
  TORCH_CHECK_VALUE(shape, op,
                    ": the kernels do not take this input, weight and bias. In backward, "
                    "an unpack hook must restore the dtype, shape and device that were packed");
  return *shape;
}

at::Tensor checked_statistics(const char* op, const at::Tensor& statistics,
                              const NormShape& shape) {
  TORCH_CHECK_VALUE(statistics.is_cpu() && statistics.layout() == at::kStrided &&
                        statistics.scalar_type() == at::kDouble &&
                        statistics.sizes().equals({2, shape.statistics}),
                    op, ": the statistics must be float64 of shape [2, ", shape.statistics, "]");
  check_backed(op, statistics);
  return statistics.contiguous();
}

Tensors norm_operator(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                      at::TensorList operands, int64_t packed_criteria, int64_t kind, int64_t size,
                      double eps, Optional weight, Optional bias, Optional statistics,
                      Optional running_mean, Optional running_var, double momentum) {
  constexpr const char* kOp = "_norm";
  const Norm norm{NormKind(kind), size, eps, or_undefined(weight), or_undefined(bias)};
  const NormShape shape = checked_shape(kOp, norm, input);
  const Chain chain = decode_one_pass({codes, numbers}, operands.size());
  check_chain(kOp, chain, input, operands);
  TORCH_CHECK_VALUE(!converts(chain), kOp, ": the chain must keep the dtype");
  const run::RunningStatistics running{or_undefined(running_mean), or_undefined(running_var),
                                       momentum};
  TORCH_CHECK_VALUE(run::takes(running, norm, input), kOp,
                    ": running statistics must be two vectors that suit a batch norm's input");
  SaveCriteria criteria = SaveCriteria::unpack(packed_criteria);
  criteria.inplace = false;
  const at::Tensor given = statistics ? checked_statistics(kOp, *statistics, shape) : at::Tensor();
  return run::norm(norm, shape, chain, SavePlan(chain, criteria), input, operands, given, running);
}

Tensors checked_backward(const Norm& norm, const SavedForward& forward, const at::Tensor& input,
                         const at::Tensor& statistics, const at::Tensor& grad, Wanted wanted) {
  constexpr const char* kOp = "_norm_backward";
  const NormShape shape = checked_shape(kOp, norm, input);
  TORCH_CHECK_VALUE(wanted.input() && grad.is_cpu() && grad.sizes() == input.sizes() &&
                        grad.scalar_type() == input.scalar_type() && !converts(forward.chain) &&
                        is_dense_in_order(input, forward.geometry.order),
                    kOp, ": the input must need a gradient, and be as forward's result was");
  return run::norm_backward(norm, shape, forward, input, checked_statistics(kOp, statistics, shape),
                            grad, wanted);
}

Tensors backward_operator(const at::Tensor& grad, at::IntArrayRef codes,
                          at::ArrayRef<double> numbers, at::TensorList saved, int64_t criteria,
                          at::IntArrayRef geometry, int64_t wanted, int64_t kind, int64_t size,
                          const at::Tensor& input, Optional weight, Optional bias,
                          const at::Tensor& statistics) {
  const SavedForward forward =
      SavedForward::checked(grad, {codes, numbers}, saved, criteria, geometry, {wanted});
  const Norm norm{NormKind(kind), size, 0, or_undefined(weight), or_undefined(bias)};
  return checked_backward(norm, forward, input, statistics, grad, {wanted});
}

}  // namespace

Tensors private_calls::norm(const Norm& norm, const Chain& chain, Encoded encoded,
                            const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                            const at::Tensor& statistics, const run::RunningStatistics& running) {
  const BelowAutograd below;
  if (!dispatcher_is_needed(input, operands)) {
    const NormShape shape = checked_shape("_norm", norm, input);
    const at::Tensor given =
        statistics.defined() ? checked_statistics("_norm", statistics, shape) : statistics;
    return run::norm(norm, shape, chain, plan, input, operands, given, running);
  }
  static const auto op = find<Tensors, int64_t, int64_t, int64_t, double, Optional, Optional,
                              Optional, Optional, Optional, double>("torch_postops::_norm");
  return op.call(input, encoded.codes, encoded.numbers, operands, plan.criteria.pack(),
                 int64_t(norm.kind), norm.size, norm.eps, if_defined(norm.weight),
                 if_defined(norm.bias), if_defined(statistics), if_defined(running.mean),
                 if_defined(running.variance), running.momentum);
}

Tensors private_calls::norm_backward(const Norm& norm, const SavedForward& forward, Encoded encoded,
                                     const at::Tensor& input, const at::Tensor& statistics,
                                     const at::Tensor& grad, Wanted wanted) {
  const BelowAutograd below;
  if (!dispatcher_is_needed(grad, forward.saved)) {
    check_backed("_norm_backward", grad);
    forward.check(grad);
    return checked_backward(norm, forward, input, statistics, grad, wanted);
  }
  static const auto op =
      find<Tensors, int64_t, at::IntArrayRef, int64_t, int64_t, int64_t, const at::Tensor&,
           Optional, Optional, const at::Tensor&>("torch_postops::_norm_backward");
  return op.call(grad, encoded.codes, encoded.numbers, forward.saved, forward.plan.criteria.pack(),
                 forward.geometry.pack(), wanted.bits, int64_t(norm.kind), norm.size, input,
                 if_defined(norm.weight), if_defined(norm.bias), statistics);
}

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  m.def(
      "_norm(Tensor input, int[] codes, float[] numbers, Tensor[] operands, int request, int kind, "
      "int size, float eps, Tensor? weight, Tensor? bias, Tensor? statistics, Tensor(a!)? "
      "running_mean, Tensor(b!)? running_var, float momentum) -> Tensor[]");
  m.def(
      "_norm_backward(Tensor grad, int[] codes, float[] numbers, Tensor[] saved, int request, "
      "int[] geometry, int wanted, int kind, int size, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor statistics) -> Tensor[]");
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) {
  m.impl("_norm", TORCH_FN(norm_operator));
  m.impl("_norm_backward", TORCH_FN(backward_operator));
}

TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  for (const char* name : {"_norm", "_norm_backward"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace postops
