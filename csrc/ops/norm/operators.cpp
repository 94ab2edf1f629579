// The private operators of a normalisation with a chain. Calls go through
// them where the dispatcher has more to do, and `torch.ops` lets anyone call them with
// anything.
#include "ops/norm/operators.h"

#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "compat/internals.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/norm/gpu.h"

namespace postops {
namespace {

using Tensors = std::vector<at::Tensor>;
using Optional = const std::optional<at::Tensor>&;

// Nothing on a GPU, whose passes need no shape.
std::optional<NormShape> checked_shape(const char* op, const Norm& norm, const Chain& chain,
                                       const at::Tensor& input) {
  const std::optional<NormShape> shape = NormShape::of(norm, input);
  TORCH_CHECK_VALUE(shape || gpu::takes(norm, input), op,
                    ": the kernels do not take this input, weight and bias. In backward, "
                    "an unpack hook must restore the dtype, shape and device that were packed");
  TORCH_CHECK_VALUE(can_host(norm, chain, input), op, ": the kernels do not take this chain");
  return shape;
}

at::Tensor checked_statistics(const char* op, const at::Tensor& statistics, const Norm& norm,
                              const std::optional<NormShape>& shape, const at::Tensor& input) {
  const std::array<int64_t, 2> sizes =
      shape ? std::array<int64_t, 2>{2, shape->statistics} : gpu::statistics_shape(norm, input);
  const at::ScalarType dtype = statistics_dtype(input);
  TORCH_CHECK_VALUE(statistics.device() == input.device() && statistics.layout() == at::kStrided &&
                        statistics.scalar_type() == dtype && statistics.sizes().equals(sizes),
                    op, ": the statistics must be ", name_of(dtype), " of shape ",
                    at::IntArrayRef(sizes));
  check_backed(op, statistics);
  return statistics.contiguous();
}

Tensors checked_forward(const Norm& norm, const NormOutput& output, const Chain& chain,
                        const SavePlan& plan, const at::Tensor& input, at::TensorList operands,
                        at::Tensor statistics, const run::RunningStatistics& running) {
  constexpr const char* kOp = "_norm";
  const std::optional<NormShape> shape = checked_shape(kOp, norm, chain, input);
  TORCH_CHECK_VALUE(
      !output.lowered || (c10::isReducedFloatingType(*output.lowered) &&
                          is_floating(*output.lowered) && can_lower(norm, chain, plan, input)),
      kOp, ": this result cannot be stored in 16 bits");
  if (statistics.defined()) statistics = checked_statistics(kOp, statistics, norm, shape, input);
  return shape ? run::norm(norm, *shape, chain, plan, input, operands, statistics, running)
               : gpu::norm(norm, output, chain, plan, input, operands, statistics, running);
}

Tensors norm_operator(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                      at::TensorList operands, int64_t packed_criteria, int64_t kind, int64_t size,
                      double eps, Optional weight, Optional bias, Optional statistics,
                      Optional running_mean, Optional running_var, double momentum, bool widens,
                      std::optional<at::ScalarType> lowered, bool copies_parameters) {
  constexpr const char* kOp = "_norm";
  const Norm norm{NormKind(kind), size, eps, or_undefined(weight), or_undefined(bias), widens};
  const Chain chain = decode_one_pass({codes, numbers}, operands.size());
  checked_shape(kOp, norm, chain, input);
  check_chain(kOp, chain, input, operands);
  const run::RunningStatistics running{or_undefined(running_mean), or_undefined(running_var),
                                       momentum};
  TORCH_CHECK_VALUE(run::takes(running, norm, input), kOp,
                    ": running statistics must be two vectors that suit a batch norm's input");
  SaveCriteria criteria = SaveCriteria::unpack(packed_criteria);
  criteria.inplace = false;
  return checked_forward(norm, {lowered, copies_parameters}, chain, SavePlan(chain, criteria),
                         input, operands, or_undefined(statistics), running);
}

Tensors checked_backward(const Norm& norm, const SavedForward& forward, const at::Tensor& input,
                         const at::Tensor& given, const at::Tensor& grad, Wanted wanted) {
  constexpr const char* kOp = "_norm_backward";
  const std::optional<NormShape> shape = checked_shape(kOp, norm, forward.chain, input);
  const at::ScalarType dtype = norm.dtype_for(input);
  TORCH_CHECK_VALUE(wanted.input() && grad.device() == input.device() &&
                        grad.sizes() == input.sizes() &&
                        grad.scalar_type() == Dtypes(forward.chain, dtype).result &&
                        forward.geometry.input_dtype.value_or(dtype) == dtype &&
                        is_dense_in_order(input, forward.geometry.order),
                    kOp, ": the input must need a gradient, and be as forward's result was");
  const at::Tensor statistics = checked_statistics(kOp, given, norm, shape, input);
  if (!shape) return gpu::norm_backward(norm, forward, input, statistics, grad, wanted);
  Tensors grads = run::norm_backward(norm, *shape, forward, input, statistics, grad, wanted);
  if (norm.is_frozen) grads.resize(grads.size() - norm.weight.defined() - norm.bias.defined());
  return grads;
}

Tensors backward_operator(const at::Tensor& grad, at::IntArrayRef codes,
                          at::ArrayRef<double> numbers, at::TensorList saved, int64_t criteria,
                          at::IntArrayRef geometry, int64_t wanted, int64_t kind, int64_t size,
                          const at::Tensor& input, Optional weight, Optional bias,
                          const at::Tensor& statistics, bool widens, bool is_frozen) {
  const SavedForward forward =
      SavedForward::checked(grad, {codes, numbers}, saved, criteria, geometry, {wanted});
  const Norm norm{NormKind(kind),     size,   0,        or_undefined(weight),
                  or_undefined(bias), widens, is_frozen};
  return checked_backward(norm, forward, input, statistics, grad, {wanted});
}

}  // namespace

bool can_host(const Norm& norm, const Chain& chain, const at::Tensor& input) {
  if (!on_gpu(input.device())) return !converts(chain);
  // The pass computes in float32 or, without a cast, in float64.
  const bool has_dtype = input.scalar_type() == at::kDouble
                             ? !converts(chain)
                             : chain.empty() || !norm.widens || gives_dtype(chain);
  return has_dtype && gpu::has_room(chain);
}

bool can_lower(const Norm& norm, const Chain& chain, const SavePlan& plan,
               const at::Tensor& input) {
  return on_gpu(input.device()) && !plan.keeps_result() &&
         Dtypes(chain, norm.dtype_for(input)).result == at::kFloat;
}

at::ScalarType statistics_dtype(const at::Tensor& input) {
  return on_gpu(input.device()) ? computed_type(input.scalar_type()) : at::kDouble;
}

Tensors private_calls::norm(const Norm& norm, const NormOutput& output, const Chain& chain,
                            Encoded encoded, const SavePlan& plan, const at::Tensor& input,
                            at::TensorList operands, const at::Tensor& statistics,
                            const run::RunningStatistics& running) {
  const BelowAutograd below;
  if (!dispatcher_is_needed(input, operands)) {
    return checked_forward(norm, output, chain, plan, input, operands, statistics, running);
  }
  static const auto op =
      find<Tensors, int64_t, int64_t, int64_t, double, Optional, Optional, Optional, Optional,
           Optional, double, bool, std::optional<at::ScalarType>, bool>("torch_postops::_norm");
  return op.call(input, encoded.codes, encoded.numbers, operands, plan.criteria.pack(),
                 int64_t(norm.kind), norm.size, norm.eps, if_defined(norm.weight),
                 if_defined(norm.bias), if_defined(statistics), if_defined(running.mean),
                 if_defined(running.variance), running.momentum, norm.widens, output.lowered,
                 output.copies_parameters);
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
           Optional, Optional, const at::Tensor&, bool, bool>("torch_postops::_norm_backward");
  return op.call(grad, encoded.codes, encoded.numbers, forward.saved, forward.plan.criteria.pack(),
                 forward.geometry.pack(), wanted.bits, int64_t(norm.kind), norm.size, input,
                 if_defined(norm.weight), if_defined(norm.bias), statistics, norm.widens,
                 norm.is_frozen);
}

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  m.def(
      "_norm(Tensor input, int[] codes, float[] numbers, Tensor[] operands, int request, int kind, "
      "int size, float eps, Tensor? weight, Tensor? bias, Tensor? statistics, Tensor(a!)? "
      "running_mean, Tensor(b!)? running_var, float momentum, bool widens, ScalarType? lowered, "
      "bool copies_parameters) -> Tensor[]");
  m.def(
      "_norm_backward(Tensor grad, int[] codes, float[] numbers, Tensor[] saved, int request, "
      "int[] geometry, int wanted, int kind, int size, Tensor input, Tensor? weight, Tensor? bias, "
      "Tensor statistics, bool widens, bool is_frozen=False) -> Tensor[]");
}

static void register_norms(torch::Library& library) {
  library.impl("_norm", TORCH_FN(norm_operator));
  library.impl("_norm_backward", TORCH_FN(backward_operator));
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) { register_norms(m); }
#ifdef POSTOPS_WITH_CUDA
TORCH_LIBRARY_IMPL(torch_postops, CUDA, m) { register_norms(m); }
#endif

TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  for (const char* name : {"_norm", "_norm_backward"}) {
    m.impl(name, torch::autograd::autogradNotImplementedFallback());
  }
}

}  // namespace postops
