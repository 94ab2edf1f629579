// The private operators of a normalisation with a chain, and of dropout's generator. They run on
// the CPU only, and `torch.ops` lets anyone call them with anything.

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "chain/checks.h"
#include "cpu/engine.h"
#include "norm/run.h"
#include "plan/allocation.h"

namespace postops {
namespace {

using Tensors = std::vector<at::Tensor>;
using Optional = const std::optional<at::Tensor>&;

at::Tensor or_undefined(Optional tensor) { return tensor.value_or(at::Tensor()); }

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

Tensors norm(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
             at::TensorList operands, int64_t packed_criteria, int64_t kind, int64_t size,
             double eps, Optional weight, Optional bias, Optional statistics, Optional running_mean,
             Optional running_var, double momentum) {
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
  // An operator may not return its argument.
  const at::Tensor given =
      statistics ? checked_statistics(kOp, *statistics, shape).clone() : at::Tensor();
  return run::norm(norm, shape, chain, SavePlan(chain, criteria), input, operands, given, running);
}

Tensors norm_backward(const at::Tensor& grad, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                      at::TensorList saved, int64_t criteria, at::IntArrayRef geometry,
                      int64_t wanted, int64_t kind, int64_t size, const at::Tensor& input,
                      Optional weight, Optional bias, const at::Tensor& statistics) {
  constexpr const char* kOp = "_norm_backward";
  const SavedForward forward =
      SavedForward::checked(grad, {codes, numbers}, saved, criteria, geometry, {wanted});
  const Norm norm{NormKind(kind), size, 0, or_undefined(weight), or_undefined(bias)};
  const NormShape shape = checked_shape(kOp, norm, input);
  TORCH_CHECK_VALUE(wanted & 1 && grad.is_cpu() && grad.sizes() == input.sizes() &&
                        grad.scalar_type() == input.scalar_type() && !converts(forward.chain) &&
                        is_dense_in_order(input, forward.geometry.order),
                    kOp, ": the input must need a gradient, and be as forward's result was");
  return run::norm_backward(norm, shape, forward, input, checked_statistics(kOp, statistics, shape),
                            grad, {wanted});
}

at::Tensor keep_mask(const at::Tensor& like, const at::Tensor& seed, double p) {
  check_input("_keep_mask", like);
  TORCH_CHECK_VALUE(0 <= p && p <= 1, "_keep_mask: p must be from 0 to 1, got ", p);
  TORCH_CHECK_TYPE(seed.scalar_type() == at::kLong, "_keep_mask: the seed must be int64, got ",
                   seed.scalar_type());
  check_input("_keep_mask", seed);
  const at::Tensor mask =
      fresh_in_order(like.sym_sizes(), 0, fresh_order(like), like.options().dtype(at::kBool));
  if (mask.is_meta()) return mask;
  TORCH_CHECK_VALUE(like.is_cpu() && seed.is_cpu(), "_keep_mask: both tensors must be on the CPU");
  cpu::draw_keep_mask(mask, seed.item<int64_t>(), p);
  return mask;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  m.def(
      "_norm(Tensor input, int[] codes, float[] numbers, Tensor[] operands, int request, int kind, "
      "int size, float eps, Tensor? weight, Tensor? bias, Tensor? statistics, Tensor(a!)? "
      "running_mean, Tensor(b!)? running_var, float momentum) -> Tensor[]");
  m.def(
      "_norm_backward(Tensor grad, int[] codes, float[] numbers, Tensor[] saved, int request, "
      "int[] geometry, int wanted, int kind, int size, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor statistics) -> Tensor[]");
  m.def("_keep_mask(Tensor like, Tensor seed, float p) -> Tensor");
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) {
  m.impl("_norm", TORCH_FN(norm));
  m.impl("_norm_backward", TORCH_FN(norm_backward));
  m.impl("_keep_mask", TORCH_FN(keep_mask));
}

TORCH_LIBRARY_IMPL(torch_postops, Meta, m) { m.impl("_keep_mask", TORCH_FN(keep_mask)); }

TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  m.impl("_keep_mask", torch::CppFunction::makeFallthrough());
  for (const char* name : {"_norm", "_norm_backward"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace postops
