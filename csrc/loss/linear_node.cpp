#include "loss/linear_node.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/where.h>

#include "autograd/chain_node.h"
#include "autograd/twin.h"
#include "loss/logit_chain.h"
#include "loss/operators.h"
#include "loss/plain_gradients.h"
#include "plan/private_calls.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

// Autograd's functions take no undefined tensor in a list, so a missing bias is left out.
template <class Visit>
void for_each_input(const variable_list& tensors, Visit visit) {
  for (size_t i = 0, input = 0; i < tensors.size(); ++i) {
    if (tensors[i].defined()) visit(i, input++);
  }
}

// From run_in_chunks()' results to a place for each tensor.
variable_list spread(const variable_list& results, size_t count, int64_t wanted) {
  variable_list grads(count);
  auto next = results.begin() + 1;
  for (size_t i = 0; i < count; ++i) {
    if (wanted >> i & 1) grads[i] = *next++;
  }
  return grads;
}

struct LinearCrossEntropy : torch::autograd::Function<LinearCrossEntropy> {
  static at::Tensor forward(AutogradContext* ctx, at::TensorList, const LinearLoss* loss) {
    const Criterion& criterion = loss->criterion;
    int64_t early = 0;
    if (can_differentiate_early(loss->dtype, criterion.reduction)) {
      for_each_input(loss->tensors, [&](size_t i, size_t) {
        early |= int64_t(loss->tensors[i].requires_grad()) << i;
      });
    }
    const at::Tensor one =
        early ? at::ones({}, criterion.target.options().dtype(at::kFloat)) : at::Tensor();
    const variable_list results = private_calls::run_in_chunks(*loss, one, early);
    // Backward lets go of these, so that autograd can take them over without a copy.
    const variable_list grads = spread(results, loss->tensors.size(), early);
    for (size_t i = 0; i < grads.size(); ++i) {
      if (grads[i].defined()) ctx->saved_data[key_of_early(i)] = grads[i];
    }

    variable_list saved = loss->tensors;
    saved.insert(saved.end(), {criterion.target, criterion.class_weight});
    ctx->save_for_backward(std::move(saved));
    ctx->saved_data["criterion"] = criterion.pack();
    ctx->saved_data["codes"] = loss->chain.codes;
    ctx->saved_data["numbers"] = loss->chain.numbers;
    ctx->saved_data["state"] =
        std::vector<int64_t>{int64_t(loss->dtype), loss->may_use_own_products, early};
    return results[0];
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const at::Tensor& grad = output_grads[0];
    const variable_list saved = ctx->get_saved_variables();
    const at::DimVector codes = ctx->saved_data["codes"].toDimVector();
    const std::vector<double> numbers = ctx->saved_data["numbers"].toDoubleVector();
    const at::DimVector state = ctx->saved_data["state"].toDimVector();
    const LinearLoss loss{
        {saved.begin(), saved.end() - 2},
        at::ScalarType(state[0]),
        {codes, numbers},
        Criterion::unpack(ctx->saved_data["criterion"], saved.end()[-2], saved.back()),
        bool(state[1])};
    const int64_t early = state[2];
    int64_t wanted = 0;
    for_each_input(loss.tensors, [&](size_t i, size_t input) {
      wanted |= int64_t(ctx->needs_input_grad(input)) << i;
    });
    variable_list grads(loss.tensors.size());
    for (size_t i = 0; i < grads.size(); ++i) {
      if (!(early >> i & 1)) continue;
      grads[i] = ctx->saved_data[key_of_early(i)].toTensor();
      if (!graph_is_retained()) ctx->saved_data.erase(key_of_early(i));
    }

    if (early && !at::GradMode::is_enabled()) {
      scale(grads, grad, loss.criterion);
    } else if (backward_is_ordinary(grad, saved) ||
               (!at::GradMode::is_enabled() && is_stand_in(grad))) {
      grads = spread(private_calls::run_in_chunks(loss, grad, wanted), loss.tensors.size(), wanted);
    } else {
      const auto plain = [&](at::TensorList tensors) {
        return plain_linear_loss({tensors.vec(), loss.dtype, loss.chain, loss.criterion});
      };
      grads = plain_loss_gradients(plain, loss.tensors, wanted, grad);
    }
    variable_list of_inputs;
    for_each_input(loss.tensors, [&](size_t i, size_t) { of_inputs.push_back(grads[i]); });
    of_inputs.emplace_back();  // for `loss`
    return of_inputs;
  }

 private:
  static std::string key_of_early(size_t tensor) { return c10::str("early ", tensor); }

  static void scale(variable_list& grads, const at::Tensor& grad, const Criterion& criterion) {
    const bool is_owned = !graph_is_retained() && is_ordinary(grad) && !operators_are_watched();
    if (is_owned && grad.is_cpu() && grad.item<double>() == 1) return;
    // With every target ignored, the gradients are 0 even if the loss is then divided by 0.
    const at::Tensor factor =
        at::where((criterion.target != criterion.ignore_index).any(), grad, 0);
    for (at::Tensor& each : grads) {
      if (!each.defined()) continue;
      const at::Tensor beside = factor.to(each.device());
      each = is_owned ? each.mul_(beside) : each * beside;
    }
  }
};

}  // namespace

bool can_differentiate_early(at::ScalarType product, int64_t reduction) {
  // In float16 they would underflow without the loss's scale. A checkpoint would make them twice.
  return reduction != at::Reduction::None && product != at::kHalf && !has_saved_tensor_hooks();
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
  keep(tensors[kLinearWeight], true);
  for (size_t i = kLinearBias; i < tensors.size(); ++i) keep(tensors[i], false);
  keep(loss.criterion.target, false);
  keep(loss.criterion.class_weight, true);
  variable_list inputs;
  for_each_input(tensors, [&](size_t i, size_t) { inputs.push_back(tensors[i]); });
  return LinearCrossEntropy::apply(at::TensorList(inputs), &loss);
}

at::Tensor plain_linear_loss(const LinearLoss& loss) {
  const NoAutocast no_autocast;
  const auto cast = [&](LinearLossTensor i) {
    return loss.tensors[i].defined() ? loss.tensors[i].to(loss.dtype) : at::Tensor();
  };
  const at::Tensor logits = at::linear(cast(kInput), cast(kLinearWeight), cast(kLinearBias));
  return loss.criterion.plain(plain_logit_chain(logits, loss.chain, loss.operands()));
}

}  // namespace postops
