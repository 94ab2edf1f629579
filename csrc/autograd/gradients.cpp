#include "autograd/gradients.h"

#include <ATen/TensorOperators.h>

#include "autograd/shared_gradients.h"
#include "autograd/smooth_backward.h"
#include "composite/plain_backward.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

variable_list gradients_of_result(const NodeState& state, const SavedForward& forward,
                                  const at::Tensor& grad, Wanted wanted) {
  variable_list arriving(forward.chain.size() + 1);
  arriving.back() = grad;
  return gradients(state, forward, arriving, wanted);
}

// Backward from masks and constant operands is linear in the incoming gradient, and the part that
// gives the input's gradient is its own transpose. So gradient penalties stay on the engines.
struct LinearBackward : torch::autograd::Function<LinearBackward> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& grad, const NodeState& state,
                               const SavedForward& saved_forward, Wanted wanted) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward(saved_forward.saved);
    state.save(ctx);
    ctx->saved_data["wanted"] = wanted.bits;
    ctx->saved_data["sizes"] = grad.sizes();
    ctx->saved_data["dtype"] = grad.scalar_type();
    return private_calls::backward(saved_forward, state.encoded(), grad, wanted);
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& directions) {
    NodeState state(ctx);
    const SavedForward saved_forward = state.with_saved(ctx);
    const Wanted wanted{ctx->saved_data["wanted"].toInt()};
    const at::DimVector sizes = ctx->saved_data["sizes"].toDimVector();
    const at::ScalarType dtype = ctx->saved_data["dtype"].toScalarType();

    at::Tensor total;
    auto direction = directions.begin();
    for (int i = kNone; i < int(saved_forward.geometry.operands.size()); ++i) {
      if (!(i == kNone ? wanted.input() : wanted.operand(i))) continue;
      const at::Tensor& moved = *direction++;
      if (!moved.defined()) continue;
      const at::Tensor term = i == kNone ? gradients_of_result(state, saved_forward, moved, {1})[0]
                                         : plain_operand_tangent(saved_forward, i, moved,
                                                                 c10::fromIntArrayRefSlow(sizes),
                                                                 moved.options().dtype(dtype));
      total = total.defined() ? total + term : term;
    }
    return {total.defined() ? total.to(dtype) : total, {}, {}, {}};
  }
};

}  // namespace

variable_list gradients(const NodeState& state, const SavedForward& forward,
                        const variable_list& arriving, Wanted wanted) {
  const size_t count = 1 + forward.geometry.operands.size();
  const at::Tensor& grad = arriving.back();
  const auto defined = std::mem_fn(&at::Tensor::defined);
  if (std::any_of(arriving.begin(), arriving.end() - 1, defined)) {
    return plain_backward(forward, arriving, wanted);
  }
  if (!grad.defined()) return variable_list(count);

  const bool creates_graph = at::GradMode::is_enabled();
  // After a cast, backward is no longer its own transpose.
  const bool linear = forward.plan.snapshots.empty() && !any_requires_grad(forward.saved) &&
                      !forward.geometry.input_dtype;
  const auto all = [&](bool (*test)(const at::Tensor&)) {
    return test(grad) && std::all_of(forward.saved.begin(), forward.saved.end(), test);
  };
  const bool on_engine =
      all(is_ordinary) ? !creates_graph || linear : !creates_graph && all(is_stand_in);
  if (!on_engine) {
    auto grads =
        creates_graph && all(is_ordinary) ? smooth_backward(forward, grad, wanted) : std::nullopt;
    return grads ? std::move(*grads) : plain_backward(forward, arriving, wanted);
  }
  const SharedGradients shared(forward, grad, wanted);
  variable_list computed;
  if (shared.computed().bits != 0) {
    computed = creates_graph && grad.requires_grad()
                   ? LinearBackward::apply(grad, state, forward, shared.computed())
                   : private_calls::backward(forward, state.encoded(), grad, shared.computed());
  }
  return shared.spread(computed, grad, count);
}

}  // namespace postops
