#include "ops/chain/autograd/zero_curvature.h"

#include <ATen/ops/zeros.h>

#include "compat/internals.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {
namespace {

bool has_zero_curvature(const Step& step) { return step.traits().curvature == Curvature::zero; }

// The identity on `grads`, with a derivative of zero for `anchors`.
struct ZeroCurvature : torch::autograd::Function<ZeroCurvature> {
  static variable_list forward(AutogradContext* ctx, at::TensorList grads, at::TensorList anchors) {
    ctx->set_materialize_grads(false);
    c10::impl::GenericList notes(c10::AnyType::get());
    for (const at::Tensor& anchor : anchors) {
      notes.push_back(anchor.sizes());
      notes.push_back(anchor.scalar_type());
      notes.push_back(anchor.device());
    }
    ctx->saved_data["anchors"] = std::move(notes);
    // An argument that is returned as it is becomes a view, which may not be written.
    variable_list results;
    for (const at::Tensor& grad : grads) results.push_back(grad.detach());
    return results;
  }

  static variable_list backward(AutogradContext* ctx, variable_list grads) {
    const bool reached = std::any_of(grads.begin(), grads.end(), std::mem_fn(&at::Tensor::defined));
    const c10::ArrayRef<c10::IValue> notes = ctx->saved_data["anchors"].toListRef();
    for (size_t i = 0; i < notes.size(); i += 3) {
      at::Tensor zeros;
      if (reached && ctx->needs_input_grad(grads.size())) {
        zeros = at::zeros(notes[i].toDimVector(),
                          at::dtype(notes[i + 1].toScalarType()).device(notes[i + 2].toDevice()));
      }
      grads.push_back(std::move(zeros));
    }
    return grads;
  }
};

// Transforms refuse a C++ function, so this subtracts the sum of none of each anchor's elements.
variable_list tied_by_operators(variable_list grads, const variable_list& anchors) {
  for (const at::Tensor& anchor : anchors) {
    const at::Tensor zero = anchor.unsqueeze(0).slice(0, 0, 0).sum();
    for (at::Tensor& grad : grads) grad = grad.sub(zero.to(grad.device(), grad.scalar_type()));
  }
  return grads;
}

}  // namespace

void add_zero_curvature(c10::ArrayRef<Step> steps, const NodeInputs& inputs, variable_list& grads) {
  const auto last = std::find_if(steps.rbegin(), steps.rend(), has_zero_curvature);
  if (last == steps.rend()) return;
  const size_t upstream =
      1 + std::count_if(last, steps.rend(), [](const Step& step) { return step.operand != kNone; });
  variable_list tied, anchors;
  for (size_t i = 0; i < upstream; ++i) {
    if (grads[i].defined()) tied.push_back(grads[i]);
    if (inputs.needs_grad(i)) anchors.push_back(inputs.anchor(i));
  }
  for (size_t i = grads.size(); i < inputs.size(); ++i) {
    if (inputs.needs_grad(i)) anchors.push_back(inputs.anchor(i));
  }
  if (tied.empty()) return;

  const bool ordinary = std::all_of(tied.begin(), tied.end(), is_ordinary) && !in_func_transform();
  tied = ordinary ? ZeroCurvature::apply(at::TensorList(tied), at::TensorList(anchors))
                  : tied_by_operators(std::move(tied), anchors);
  auto next = tied.begin();
  for (size_t i = 0; i < upstream; ++i) {
    if (grads[i].defined()) grads[i] = std::move(*next++);
  }
}

}  // namespace postops
