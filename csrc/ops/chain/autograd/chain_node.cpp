#include "ops/chain/autograd/chain_node.h"

#include "compat/internals.h"
#include "ops/chain/autograd/gradients.h"
#include "ops/chain/autograd/operand_strides.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/autograd/zero_curvature.h"
#include "ops/chain/overlap.h"
#include "ops/chain/passes/allocation.h"

namespace postops {
namespace {

struct Call {
  const Chain& chain;
  Encoded encoded;
  const SavePlan& plan;
  const run::Host* host = nullptr;
  at::Tensor* masks = nullptr;
  AutogradContext* ctx = nullptr;  // set by forward
};

// As in PyTorch, an elementwise derivative keeps the entries of a sparse gradient, and no others.
void make_sparse_like(const at::Tensor& sparse, variable_list& grads) {
  const at::Tensor entries = sparse.detach().coalesce();
  for (at::Tensor& grad : grads) {
    if (grad.defined() && grad.sizes() == sparse.sizes()) grad = grad.sparse_mask(entries);
  }
}

// From this size on, backward writes the input's gradient over the input, if nobody else holds
// that.
constexpr size_t kLeastReusedBytes = 256 << 10;

bool is_worth_reusing(const at::Tensor& input) {
  return is_ordinary(input) && input.layout() == at::kStrided &&
         input.nbytes() >= kLeastReusedBytes && !operators_are_watched();
}

void offer_saved_input(SavedForward& forward, const at::Tensor& grad) {
  if (!(forward.plan.kept_tensors() & 1) || at::GradMode::is_enabled() || !grad.defined()) return;
  const at::Tensor& input = forward.saved[forward.plan.saved_snapshot(0)];
  if (is_worth_reusing(input) && is_left_to_this_node(input) && is_ordinary(grad) &&
      input.sizes() == grad.sizes() && is_dense_in_order(input, forward.geometry.order) &&
      input.scalar_type() == forward.geometry.input_dtype.value_or(grad.scalar_type())) {
    // Should this backward fail, another must not take the gradient for the input.
    bump_version(input);
    forward.spare = without_graph(input);
  }
}

struct FusedPostops : torch::autograd::Function<FusedPostops> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& input,
                               at::TensorList operands, Call* call) {
    call->ctx = ctx;
    ctx->set_materialize_grads(false);
    const SavePlan& plan = call->plan;
    const variable_list written =
        call->host ? run::record(call->chain, plan, input, operands,
                                 plan.criteria.inplace ? input : fresh_like(input), call->host)
                   : private_calls::record(call->chain, call->encoded, plan, input, operands);
    variable_list outputs{plan.criteria.inplace ? input : written[0]};
    if (plan.criteria.inplace) ctx->mark_dirty({input});
    if (call->masks && plan.mask_planes > 0) *call->masks = written[1];

    variable_list saved = tensors_to_save(plan, input, operands, written, outputs);
    const Geometry geometry = Geometry::of(call->chain, input, outputs[0], operands);
    NodeState::save_order(plan, outputs[0], geometry, saved);
    ctx->save_for_backward(std::move(saved));

    int64_t cpu_scalars = 0;
    for (size_t i = 0; i < operands.size(); ++i) {
      cpu_scalars |= int64_t(operands[i].device() != input.device()) << i;
    }
    NodeState(call->encoded, plan.criteria, geometry, cpu_scalars).save(ctx);
    OperandStrides::save(ctx, operands);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    NodeState state(ctx);
    SavedForward saved = state.with_saved(ctx);
    offer_saved_input(saved, output_grads[0]);
    const size_t operand_count = saved.geometry.operands.size();
    const variable_list arriving = arriving_gradients(saved, output_grads);
    variable_list grads = gradients(state, saved, arriving, wanted_now(ctx, saved));
    OperandStrides::restore(ctx, grads);
    for (size_t i = 0; i < operand_count; ++i) {
      if (state.is_cpu_scalar(i) && grads[1 + i].defined()) grads[1 + i] = grads[1 + i].cpu();
    }
    if (at::GradMode::is_enabled()) {
      if (const auto inputs = inputs_of_running_node<FusedPostops>(ctx)) {
        add_zero_curvature(steps_crossed(saved.chain, arriving), *inputs, grads);
      }
    }
    if (output_grads[0].defined() && output_grads[0].is_sparse()) {
      make_sparse_like(output_grads[0], grads);
    }
    grads.emplace_back();  // for `call`
    return grads;
  }
};

// Copies what is to be saved and cannot be: an inference tensor, or what the call overwrites.
at::Tensor apply(Call& call, at::Tensor input, at::TensorList operands) {
  const SavePlan& plan = call.plan;
  if (plan.kept_tensors() & 1) {
    if (input.is_inference()) input = input.clone();
    // Python's object for a tensor counts as a reference for good, and an alias has none.
    if (!input.is_leaf() && !call.host && is_worth_reusing(input)) input = alias_of(input);
  }
  c10::SmallVector<at::Tensor, kMaxPassOperands> kept(operands);
  for (const int i : plan.operands) {
    if (kept[i].is_inference() || (plan.criteria.inplace && shares_memory(kept[i], input))) {
      kept[i] = kept[i].clone();
    }
  }
  at::Tensor result = std::move(FusedPostops::apply(input, at::TensorList(kept), &call)[0]);
  // Compiled autograd asserts that the set is empty. It has done its job, and the result keeps it
  // alive.
  if (plan.criteria.inplace) call.ctx->mark_dirty({});
  return result;
}

}  // namespace

bool needs_grad(const at::Tensor& input, at::TensorList operands) {
  return (input.requires_grad() || any_requires_grad(operands)) && at::GradMode::is_enabled() &&
         !autograd_is_bypassed();
}

void check_recorded_write(const at::Tensor& input) { check_differentiable_write(input); }

at::Tensor differentiable_chain(const Chain& chain, Encoded encoded, const at::Tensor& input,
                                at::TensorList operands) {
  if (!needs_grad(input, operands) || quantizes(chain)) {
    return private_calls::chain(chain, encoded, input, operands);
  }
  TORCH_CHECK_TYPE(!dequantizes(chain), "_chain: only a floating input has gradients, got ",
                   input.scalar_type());
  const SavePlan plan(chain, SaveCriteria::of(input, operands, /*inplace=*/false));
  Call call{chain, encoded, plan};
  return apply(call, input, operands);
}

at::Tensor run_planned(const PlannedChain& chain, const at::Tensor& input, const run::Host* host) {
  if (chain.saves) {
    Call call{chain.steps, chain.encoded, *chain.saves, host, chain.masks};
    return apply(call, input, chain.operands);
  }
  if (!host && !chain.overwrites)
    return private_calls::chain(chain.steps, chain.encoded, input, chain.operands);
  const at::Tensor result = chain.overwrites ? input : fresh_result(chain.steps, input);
  if (host) {
    run::chain_into(chain.steps, input, chain.operands, result, host);
  } else {
    private_calls::chain_into(chain.steps, chain.encoded, input, chain.operands, result);
  }
  return result;
}

bool try_record_inplace(const Chain& chain, Encoded encoded, const at::Tensor& input,
                        at::TensorList operands) {
  const SavePlan plan(chain, SaveCriteria::of(input, operands, /*inplace=*/true));
  if (input.is_view() && !plan.snapshots.empty()) return false;
  Call call{chain, encoded, plan};
  apply(call, input, operands);
  return true;
}

}  // namespace postops
