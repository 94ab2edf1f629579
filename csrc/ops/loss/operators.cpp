#include "ops/loss/operators.h"

#include <ATen/core/grad_mode.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include "compat/internals.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/save_plan.h"

namespace postops {
namespace {

using Tensors = std::vector<at::Tensor>;
using Optional = const std::optional<at::Tensor>&;

void check_tensor(const char* op, const char* name, const at::Tensor& tensor,
                  const at::Tensor& input, bool is_target = false) {
  TORCH_CHECK_TYPE(is_strided(tensor), op, ": ", name, " must be a dense tensor, got ",
                   layout_of(tensor));
  const at::ScalarType dtype = tensor.scalar_type();
  TORCH_CHECK_TYPE(
      is_target ? dtype == at::kLong : is_floating(dtype), op, ": ", name, " must be ",
      is_target ? "int64, with class indices" : "float64, float32, float16 or bfloat16", ", got ",
      name_of(dtype));
  TORCH_CHECK_VALUE(tensor.device() == input.device(), op, ": ", name,
                    " must be on the input's device, ", input.device(), ", got ", tensor.device());
  check_backed(op, tensor);
}

void check_shape(const char* op, const char* name, const at::Tensor& tensor,
                 c10::SymIntArrayRef sizes, const char* meaning) {
  const c10::SymIntArrayRef given = tensor.sym_sizes();
  TORCH_CHECK_VALUE(std::equal(given.begin(), given.end(), sizes.begin(), sizes.end(), must_equal),
                    op, ": ", name, " must have shape ", Shape{sizes}, ", ", meaning, ", got ",
                    Shape{given});
}

void check_logit_chain(const LinearLoss& loss, const c10::SymInt& classes) {
  const char* op = loss.criterion.op();
  const at::TensorList operands = loss.operands();
  const Chain chain = decode(op, loss.chain, operands.size());
  if (chain.empty()) return;
  TORCH_CHECK_VALUE(loss.tensors.size() <= Wanted::kMaxOperands, op,
                    ": the chain has too many operands");
  c10::SymDimVector sizes(loss.tensors[kInput].sym_sizes());
  sizes.back() = classes;
  const at::Tensor logits =
      loss.tensors[kInput].new_empty({}, computed_type(loss.dtype)).expand_symint(sizes);
  check_chain(op, chain, logits, operands);
  for (size_t k = 0; k < chain.size(); ++k) {
    const Step& step = chain[k];
    const Traits& traits = step.traits();
    const bool is_cast =
        traits.role == Role::gives_dtype && is_floating(scalar_type_of(traits.result));
    TORCH_CHECK_VALUE((traits.role == Role::none || is_cast) && step.code != Code::dropout, op,
                      ": step ", k, " (", traits.function,
                      "): a step on the logits cannot be random or quantise");
    if (step.operand == kNone) continue;
    const at::Tensor& operand = operands[step.operand];
    const uint64_t along_classes = uint64_t(1) << (logits.dim() - 1);
    TORCH_CHECK_VALUE(!(place(operand, logits.dim(), step.dim).varies & ~along_classes), op,
                      ": step ", k, " (", traits.function,
                      "): the operand must have one value, or one for each of the ", classes,
                      " classes, got shape ", Shape{operand.sym_sizes()});
  }
}

// What run_in_chunks() needs besides check_linear_loss().
void check_for_chunks(const LinearLoss& loss, const at::Tensor& grad, int64_t wanted) {
  const char* op = loss.criterion.op();
  const at::Tensor& input = loss.tensors[kInput];
  check_linear_loss(loss);
  TORCH_CHECK_VALUE(input.dim() == 2, op, ": the input must be a matrix");
  const at::ScalarType computed =
      Dtypes(decode(op, loss.chain, loss.operands().size()), loss.dtype).computed;
  for (const at::Tensor& operand : loss.operands()) {
    TORCH_CHECK_VALUE(
        operand.dim() == 0 || (operand.dim() == 1 && !known_equal(operand.sym_size(0), 1)), op,
        ": an operand must be a scalar or a vector");
    TORCH_CHECK_TYPE(!operand.is_floating_point() || operand.scalar_type() == computed, op,
                     ": an operand must be ", name_of(computed));
  }
  for (const Step& step : decode(op, loss.chain, loss.operands().size())) {
    const bool is_vector = step.operand != kNone && loss.operands()[step.operand].dim() == 1;
    TORCH_CHECK_VALUE(!is_vector || step.dim == 1, op, ": a vector must lie along dimension 1");
  }
  TORCH_CHECK_VALUE(
      wanted >> loss.tensors.size() == 0 && grad.defined() == (wanted != 0), op,
      ": gradients can be asked of its own tensors only, and with the loss's gradient");
  for (size_t i = 0; i < loss.tensors.size(); ++i) {
    TORCH_CHECK_VALUE(
        !(wanted >> i & 1) || (loss.tensors[i].defined() && loss.tensors[i].is_floating_point()),
        op, ": only a floating tensor has a gradient");
  }
  if (!grad.defined()) return;
  check_tensor(op, "the loss's gradient", grad, input);
  check_shape(op, "the loss's gradient", grad, loss.criterion.loss_sizes(), "as the loss has");
}

Tensors checked_run(const LinearLoss& loss, const at::Tensor& grad, int64_t wanted) {
  check_for_chunks(loss, grad, wanted);
  return loss.tensors[kInput].is_meta() ? results_of_chunks(loss, wanted)
                                        : run_in_chunks(loss, grad, wanted);
}

Tensors chunks_operator(const at::Tensor& input, at::IntArrayRef codes,
                        at::ArrayRef<double> numbers, at::TensorList operands,
                        const at::Tensor& weight, Optional bias, at::ScalarType dtype,
                        bool own_products, const at::Tensor& target, Optional class_weight,
                        int64_t reduction, int64_t ignore_index, double label_smoothing,
                        Optional grad, int64_t wanted, int64_t statistics) {
  LinearLoss loss{
      {input, weight, or_undefined(bias)},
      dtype,
      {codes, numbers},
      {target, or_undefined(class_weight), reduction, ignore_index, label_smoothing, statistics},
      own_products};
  loss.tensors.insert(loss.tensors.end(), operands.begin(), operands.end());
  return checked_run(loss, or_undefined(grad), wanted);
}

}  // namespace

at::ScalarType product_dtype(const char* op, const at::Tensor& input, const at::Tensor& weight,
                             const at::Tensor& bias) {
  const auto lowered = autocast_dtype(input.device());
  const auto cast = [&](const at::Tensor& tensor) {
    const at::ScalarType dtype = tensor.scalar_type();
    return lowered && is_floating(dtype) && dtype != at::kDouble ? *lowered : dtype;
  };
  const at::ScalarType dtype = cast(input);
  for (const auto& [name, tensor] : {std::pair{"linear_weight", &weight}, {"linear_bias", &bias}}) {
    TORCH_CHECK_TYPE(!tensor->defined() || cast(*tensor) == dtype || !is_floating(dtype), op, ": ",
                     name, " must have the input's dtype, ", name_of(input.scalar_type()), ", got ",
                     name_of(tensor->scalar_type()));
  }
  return dtype;
}

void check_linear_loss(const LinearLoss& loss) {
  const char* op = loss.criterion.op();
  const at::Tensor &input = loss.tensors[kInput], &weight = loss.tensors[kLinearWeight];
  const Criterion& criterion = loss.criterion;
  check_tensor(op, "input", input, input);
  check_tensor(op, "linear_weight", weight, input);
  TORCH_CHECK_TYPE(is_floating(loss.dtype), op, ": the product must be floating");
  TORCH_CHECK_VALUE(input.dim() >= 1 && input.dim() <= kMaxRank, op,
                    ": input must have shape (..., features), got ", Shape{input.sym_sizes()});
  TORCH_CHECK_VALUE(
      weight.dim() == 2 && !known_equal(weight.sym_size(0), 0), op,
      ": linear_weight must have shape (classes, features), with one class or more, got ",
      Shape{weight.sym_sizes()});
  const c10::SymInt classes = weight.sym_size(0);
  check_shape(op, "linear_weight", weight, {classes, input.sym_size(-1)},
              "with the input's features");
  check_tensor(op, "target", criterion.target, input, /*is_target=*/true);
  check_shape(op, "target", criterion.target, input.sym_sizes().slice(0, input.dim() - 1),
              "the input's without its features");
  for (const auto& [name, tensor] : {std::pair{"linear_bias", &loss.tensors[kLinearBias]},
                                     {"weight", &criterion.class_weight}}) {
    if (!tensor->defined()) continue;
    check_tensor(op, name, *tensor, input);
    check_shape(op, name, *tensor, {classes}, "one element for each class");
  }
  TORCH_CHECK_VALUE(!criterion.class_weight.defined() || !criterion.class_weight.requires_grad() ||
                        !at::GradMode::is_enabled(),
                    op, ": weight has no gradient, got a tensor that needs one");
  TORCH_CHECK_VALUE(criterion.reduction >= 0 && criterion.reduction < at::Reduction::END, op,
                    ": there is no reduction ", criterion.reduction);
  TORCH_CHECK_VALUE(criterion.label_smoothing >= 0 && criterion.label_smoothing <= 1, op,
                    ": label_smoothing must be from 0 to 1, got ", criterion.label_smoothing);
  const int64_t argmax = criterion.statistics & kArgmaxBits;
  TORCH_CHECK_VALUE(
      !criterion.statistics ||
          (criterion.statistics >> kStatistics == 0 && (argmax == 0 || argmax == kArgmaxBits) &&
           criterion.reduction == at::Reduction::None && criterion.label_smoothing == 0 &&
           !criterion.class_weight.defined()),
      op, ": there are no statistics ", criterion.statistics, " of this criterion");
  check_logit_chain(loss, classes);
}

Tensors private_calls::run_in_chunks(const LinearLoss& loss, const at::Tensor& grad,
                                     int64_t wanted) {
  const BelowAutograd below;
  const at::Tensor& input = loss.tensors[kInput];
  if (!dispatcher_is_needed(input, {})) return checked_run(loss, grad, wanted);
  static const auto op =
      find<Tensors, const at::Tensor&, Optional, at::ScalarType, bool, const at::Tensor&, Optional,
           int64_t, int64_t, double, Optional, int64_t, int64_t>("torch_postops::_loss_in_chunks");
  const Criterion& criterion = loss.criterion;
  return op.call(input, loss.chain.codes, loss.chain.numbers, loss.operands(),
                 loss.tensors[kLinearWeight], if_defined(loss.tensors[kLinearBias]), loss.dtype,
                 loss.may_use_own_products, criterion.target, if_defined(criterion.class_weight),
                 criterion.reduction, criterion.ignore_index, criterion.label_smoothing,
                 if_defined(grad), wanted, criterion.statistics);
}

TORCH_LIBRARY_FRAGMENT(torch_postops, m) {
  m.def(
      "_loss_in_chunks(Tensor input, int[] codes, float[] numbers, Tensor[] operands, Tensor "
      "weight, "
      "Tensor? bias, ScalarType dtype, bool own_products, Tensor target, Tensor? class_weight, int "
      "reduction, int ignore_index, float label_smoothing, Tensor? grad, int wanted, "
      "int statistics=0) -> Tensor[]",
      {at::Tag::pt2_compliant_tag, at::Tag::needs_exact_strides});
}

TORCH_LIBRARY_IMPL(torch_postops, CPU, m) { m.impl("_loss_in_chunks", TORCH_FN(chunks_operator)); }
TORCH_LIBRARY_IMPL(torch_postops, Meta, m) { m.impl("_loss_in_chunks", TORCH_FN(chunks_operator)); }
#ifdef POSTOPS_WITH_CUDA
TORCH_LIBRARY_IMPL(torch_postops, CUDA, m) { m.impl("_loss_in_chunks", TORCH_FN(chunks_operator)); }
#endif
TORCH_LIBRARY_IMPL(torch_postops, Autograd, m) {
  m.impl("_loss_in_chunks", torch::autograd::autogradNotImplementedFallback());
}

}  // namespace postops
