#include "ops/loss/linear_node.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "compat/internals.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/loss/logit_chain.h"
#include "ops/loss/operators.h"
#include "ops/loss/plain_gradients.h"
#include "recompute/saving.h"

namespace postops {
namespace {

// From run_in_chunks()' results to a place for each tensor.
variable_list spread(const variable_list& results, size_t count, int64_t wanted) {
  variable_list grads(count);
  auto next = results.begin() + 1;
  for (size_t i = 0; i < count; ++i) {
    if (wanted >> i & 1) grads[i] = *next++;
  }
  return grads;
}

// Its inputs are the loss's tensors, less a bias that is missing.
struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static at::Tensor forward(AutogradContext* ctx, at::TensorList, const LinearLoss* loss) {
    ctx->set_materialize_grads(false);
    const Criterion& criterion = loss->criterion;
    const variable_list& tensors = loss->tensors;
    int64_t early = 0;
    for (size_t i = 0; i < tensors.size(); ++i) early |= int64_t(tensors[i].requires_grad()) << i;
    if (!can_differentiate_early(loss->dtype, criterion.reduction)) early = 0;
    const at::Tensor one =
        early ? at::ones({}, criterion.target.options().dtype(at::kFloat)) : at::Tensor();
    const variable_list results = private_calls::run_in_chunks(*loss, one, early);
    // Backward lets go of these, so that autograd can take them over without a copy.
    const variable_list grads = spread(results, tensors.size(), early);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!grads[i].defined()) continue;
      ctx->saved_data[key_of_early(i)] = grads[i];
      SavingRecipes::show_to_watcher(grads[i]);
    }
    if (early) ctx->saved_data[kHasTargets] = (criterion.target != criterion.ignore_index).any();

    variable_list saved = tensors;
    saved.insert(saved.end(), {criterion.target, criterion.class_weight});
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["criterion"] = criterion.pack();
    ctx->saved_data["codes"] = loss->chain.codes;
    ctx->saved_data["numbers"] = loss->chain.numbers;
    ctx->saved_data["state"] =
        std::vector<int64_t>{int64_t(tensors.size()), tensors[kLinearBias].defined(),
                             int64_t(loss->dtype), loss->may_use_own_products};
    return results[0];
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const at::Tensor& grad = output_grads[0];
    const at::DimVector state = ctx->saved_data["state"].toDimVector();
    const size_t count = state[0];
    const bool has_bias = state[1];
    variable_list grads(count);
    // The early gradients need no saved tensor, so no write since forward can make this raise.
    if (grad.defined() && ctx->saved_data.count(kHasTargets) && !at::GradMode::is_enabled()) {
      scale_early(ctx, grad, grads);
    } else if (grad.defined()) {
      int64_t wanted = 0;
      for (size_t i = 0, input = 0; i < count; ++i) {
        if (i != kLinearBias || has_bias) wanted |= int64_t(ctx->needs_input_grad(input++)) << i;
      }
      grads = from_saved(ctx, at::ScalarType(state[2]), state[3], grad, wanted);
    }
    if (!graph_is_retained()) {
      for (size_t i = 0; i < count; ++i) ctx->saved_data.erase(key_of_early(i));
      ctx->saved_data.erase(kHasTargets);
    }
    if (!has_bias) grads.erase(grads.begin() + kLinearBias);
    grads.emplace_back();  // for `loss`
    return grads;
  }

 private:
  static constexpr const char* kHasTargets = "has targets";

  static std::string key_of_early(size_t tensor) { return c10::str("early ", tensor); }

  static void scale_early(AutogradContext* ctx, const at::Tensor& grad, variable_list& grads) {
    const bool is_owned = !graph_is_retained() && is_ordinary(grad) && !operators_are_watched();
    const bool is_one = is_owned && !on_gpu(grad.device()) && grad.item<double>() == 1;
    // With every target ignored, the gradients are 0 even if the loss is then divided by 0.
    const at::Tensor factor = at::where(ctx->saved_data[kHasTargets].toTensor(), grad, 0);
    for (size_t i = 0; i < grads.size(); ++i) {
      const auto found = ctx->saved_data.find(key_of_early(i));
      if (found == ctx->saved_data.end()) continue;
      const at::Tensor early = found->second.toTensor(), beside = factor.to(early.device());
      grads[i] = is_one ? early : is_owned ? early.mul_(beside) : early * beside;
    }
  }

  static variable_list from_saved(AutogradContext* ctx, at::ScalarType dtype, bool own_products,
                                  const at::Tensor& grad, int64_t wanted) {
    const variable_list saved = ctx->get_saved_variables();
    const at::DimVector codes = ctx->saved_data["codes"].toDimVector();
    const std::vector<double> numbers = ctx->saved_data["numbers"].toDoubleVector();
    const LinearLoss loss{
        {saved.begin(), saved.end() - 2},
        dtype,
        {codes, numbers},
        Criterion::unpack(ctx->saved_data["criterion"], saved.end()[-2], saved.back()),
        own_products};
    if (backward_is_ordinary(grad, saved) || (!at::GradMode::is_enabled() && is_stand_in(grad))) {
      return spread(private_calls::run_in_chunks(loss, grad, wanted), loss.tensors.size(), wanted);
    }
    const auto plain = [&](at::TensorList tensors) {
      return plain_linear_loss({tensors.vec(), dtype, loss.chain, loss.criterion},
                               /*clears_ignored=*/true);
    };
    return plain_loss_gradients(plain, loss.tensors, wanted, grad);
  }
};

}  // namespace

bool has_users_hooks() { return has_saved_tensor_hooks() && !SavingRecipes::is_active(); }

bool can_differentiate_early(at::ScalarType product, int64_t reduction) {
  // In float16 they would underflow without the loss's scale. A checkpoint would make them twice.
  return reduction != at::Reduction::None && product != at::kHalf && !has_users_hooks();
}

at::Tensor differentiable_linear_loss(LinearLoss loss) {
  variable_list& tensors = loss.tensors;
  if (!needs_grad(tensors[kInput], tensors)) return private_calls::run_in_chunks(loss, {}, 0)[0];
  // The program is free to change what PyTorch would not keep. Only the weight is too large to
  // copy.
  const bool is_real = is_ordinary(tensors[kInput]);
  const auto keep = [&](at::Tensor& tensor, bool eager_keeps_it) {
    if (!tensor.defined() || !is_real) return;
    tensor = eager_keeps_it && !tensor.is_inference() ? alias_of(tensor) : twin_of(tensor);
  };
  keep(tensors[kInput],
       tensors[kLinearWeight].requires_grad() && tensors[kInput].scalar_type() == loss.dtype);
  at::Tensor& weight = tensors[kLinearWeight];
  if (is_real && weight.scalar_type() != loss.dtype && !operators_are_watched() &&
      !can_differentiate_early(loss.dtype, loss.criterion.reduction)) {
    // Backward multiplies by autocast's copy, as eager's does, so a later write has no effect.
    const at::Tensor copy = weight.detach().to(loss.dtype);
    share_place_in_graph(copy, weight);
    weight = copy;
  } else {
    keep(weight, true);
  }
  for (size_t i = kLinearBias; i < tensors.size(); ++i) keep(tensors[i], false);
  keep(loss.criterion.target, false);
  keep(loss.criterion.class_weight, true);
  variable_list inputs = tensors;
  if (!tensors[kLinearBias].defined()) inputs.erase(inputs.begin() + kLinearBias);
  return LinearCrossEntropy::apply(at::TensorList(inputs), &loss);
}

at::Tensor plain_linear_loss(const LinearLoss& loss, bool clears_ignored) {
  const NoAutocast no_autocast;
  const auto cast = [&](LinearLossTensor i) {
    return loss.tensors[i].defined() ? loss.tensors[i].to(loss.dtype) : at::Tensor();
  };
  const at::Tensor logits = at::linear(cast(kInput), cast(kLinearWeight), cast(kLinearBias));
  return loss.criterion.plain(plain_logit_chain(logits, loss.chain, loss.operands()),
                              clears_ignored);
}

}  // namespace postops
