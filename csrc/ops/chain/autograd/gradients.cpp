#include "ops/chain/autograd/gradients.h"

#include <ATen/TensorOperators.h>

#include "compat/internals.h"
#include "ops/chain/autograd/shared_gradients.h"
#include "ops/chain/autograd/smooth_backward.h"
#include "ops/chain/plain/plain_backward.h"
#include "ops/chain/plain/second_backward.h"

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

// Whether one gradient is computed from a saved tensor that needs a gradient itself.
bool reads_trained_tensor(const SavedForward& forward, Wanted one) {
  const SavePlan& plan = forward.plan;
  const auto has_trained_operand = [&](const Step& step) {
    const auto index = step.operand == kNone ? std::nullopt : plan.saved_operand(step.operand);
    return index && forward.saved[*index].requires_grad();
  };
  for (int k = 0; k < int(forward.chain.size()); ++k) {
    const unsigned reads = one.reads(forward.chain, k);
    if (reads & kOperand && has_trained_operand(forward.chain[k])) return true;
    if (!(reads & kValue)) continue;
    if (forward.saved[plan.saved_snapshot(plan.steps[k].snapshot)].requires_grad()) return true;
    for (int j = plan.snapshots[plan.steps[k].snapshot]; j < k; ++j) {
      if (has_trained_operand(forward.chain[j])) return true;
    }
  }
  return false;
}

// Any other backward as one node. Recorded operator by operator, it would keep several float32
// tensors for each step until the second backward. This keeps the incoming gradient at most.
struct RecordedBackward : torch::autograd::Function<RecordedBackward> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& grad, at::TensorList saved,
                               const NodeState& state, const SavedForward& saved_forward,
                               Wanted wanted) {
    ctx->set_materialize_grads(false);
    variable_list kept = saved.vec();
    // Backward is linear in the gradient, so only the saved tensors' derivatives read its values.
    kept.push_back(any_requires_grad(saved) ? grad : grad.new_zeros({}).expand(grad.sizes()));
    ctx->save_for_backward(std::move(kept));
    state.save(ctx);
    ctx->saved_data["wanted"] = wanted.bits;
    ctx->saved_data["order"] = at::IntArrayRef(saved_forward.geometry.order);
    variable_list grads = private_calls::backward(saved_forward, state.encoded(), grad, wanted);
    variable_list constants;
    auto next = grads.begin();
    for (int64_t rest = wanted.bits; rest != 0; rest &= rest - 1, ++next) {
      if (!grad.requires_grad() && !reads_trained_tensor(saved_forward, {rest & -rest}))
        constants.push_back(*next);
    }
    ctx->mark_non_differentiable(constants);
    return grads;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    SavedForward forward = NodeState(ctx).with_saved(ctx, /*more=*/1);
    forward.geometry.order = ctx->saved_data["order"].toDimVector();
    const at::Tensor grad = std::move(forward.saved.back());
    forward.saved.pop_back();
    const int64_t wanted = ctx->saved_data["wanted"].toInt();
    variable_list directions(1 + forward.geometry.operands.size());
    auto next = output_grads.begin();
    for (size_t i = 0; i < directions.size(); ++i) {
      if (wanted >> i & 1) directions[i] = *next++;
    }
    c10::SmallVector<bool, 16> needed;
    for (size_t i = 0; i <= forward.saved.size(); ++i) needed.push_back(ctx->needs_input_grad(i));
    variable_list grads = second_backward(forward, grad, directions, needed);
    grads.resize(grads.size() + 3);  // for the arguments that are no tensors
    return grads;
  }
};

}  // namespace

variable_list gradients(const NodeState& state, const SavedForward& forward,
                        const variable_list& arriving, Wanted wanted) {
  const size_t count = 1 + forward.geometry.operands.size();
  const at::Tensor& grad = arriving.back();
  const auto defined = std::mem_fn(&at::Tensor::defined);
  if (std::any_of(arriving.begin(), arriving.end() - 1, defined)) {
    return sliced_backward(forward, arriving, wanted);
  }
  if (!grad.defined()) return variable_list(count);

  const bool creates_graph = at::GradMode::is_enabled();
  // After a cast, backward is no longer its own transpose.
  const bool linear = forward.plan.snapshots.empty() && !any_requires_grad(forward.saved) &&
                      !forward.geometry.input_dtype;
  const auto all = [&](bool (*test)(const at::Tensor&)) {
    return test(grad) && std::all_of(forward.saved.begin(), forward.saved.end(), test);
  };
  const bool on_engine = all(is_ordinary) ? !creates_graph || linear || !in_func_transform()
                                          : !creates_graph && all(is_stand_in);
  if (!on_engine) return plain_backward(forward, arriving, wanted);
  if (creates_graph && !linear) {
    if (auto grads = smooth_backward(forward, grad, wanted)) return std::move(*grads);
  }
  const SharedGradients shared(forward, grad, wanted);
  variable_list computed;
  if (shared.computed().bits == 0) return shared.spread(computed, grad, count);
  if (!creates_graph || !(grad.requires_grad() || any_requires_grad(forward.saved))) {
    computed = private_calls::backward(forward, state.encoded(), grad, shared.computed());
  } else if (linear) {
    computed = LinearBackward::apply(grad, state, forward, shared.computed());
  } else {
    computed = RecordedBackward::apply(grad, at::TensorList(forward.saved), state, forward,
                                       shared.computed());
  }
  return shared.spread(computed, grad, count);
}

}  // namespace postops
