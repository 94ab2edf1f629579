#include "norm/norm_node.h"

#include "autograd/chain_node.h"
#include "autograd/node_state.h"
#include "autograd/operand_strides.h"
#include "autograd/shared_gradients.h"
#include "autograd/zero_curvature.h"
#include "composite/plain_backward.h"
#include "norm/operators.h"
#include "norm/plain_norm.h"
#include "plan/allocation.h"

namespace postops {
namespace {

struct NormCall {
  const Norm& norm;
  const Chain& chain;
  Encoded encoded;
  size_t operand_count;
  const SavePlan& plan;
  const run::RunningStatistics& running;
  at::Tensor statistics = {};  // set by forward
};

const SavePlan& plan_of_no_chain() {
  static const SavePlan plan({}, {{1}, 0, false});
  return plan;
}

// What is saved after the chain's own tensors.
struct SavedHead {
  static constexpr size_t kCount = 4;

  Norm norm;
  at::Tensor input, statistics;
};

// The chain's input is never stored. Its place among the saved tensors is filled in backward.
void fill_in_input(SavedForward& forward, const at::Tensor& stand_in) {
  if (forward.plan.kept_tensors() & 1) forward.saved[forward.plan.saved_snapshot(0)] = stand_in;
}

// Returns the gradients of the input and the operands, then those of the weight and the bias.
variable_list backward_on_kernels(SavedHead head, SavedForward& forward, Encoded encoded,
                                  const at::Tensor& grad, Wanted wanted) {
  const at::DimVector& order = forward.geometry.order;
  if (head.input.dim() == grad.dim() && !is_dense_in_order(head.input, order)) {  // after a hook
    head.input =
        fresh_in_order(head.input.sym_sizes(), 0, order, head.input.options()).copy_(head.input);
  }
  fill_in_input(forward, head.input);
  const SharedGradients shared(forward, grad, wanted, /*keeps_input_grad=*/false);
  const Wanted computed = shared.computed();
  const auto run = [&](const SavedForward& chain, Encoded steps) {
    return private_calls::norm_backward(head.norm, chain, steps, head.input, head.statistics, grad,
                                        {computed.bits | 1});
  };
  // A chain of plain additions hands the gradient on as it is.
  const variable_list results = computed.bits != 0
                                    ? run(forward, encoded)
                                    : run({{}, plan_of_no_chain(), {order, {}}, {}}, {});
  const auto parameters = results.end() - head.norm.weight.defined() - head.norm.bias.defined();
  variable_list grads = shared.spread({results.begin() + !computed.input(), parameters}, grad,
                                      1 + forward.geometry.operands.size());
  grads[0] = results[0];
  grads.insert(grads.end(), parameters, results.end());
  return grads;
}

// The inputs are the input, the operands, the weight and the bias.
struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& input, at::TensorList others,
                               NormCall* call) {
    ctx->set_materialize_grads(false);
    const Norm& norm = call->norm;
    const SavePlan& plan = call->plan;
    const at::TensorList operands = others.slice(0, call->operand_count);
    const variable_list written = private_calls::norm(norm, call->chain, call->encoded, plan, input,
                                                      operands, {}, call->running);
    call->statistics = written.back();

    variable_list outputs{written[0]};
    variable_list saved = tensors_to_save(plan, at::Tensor(), operands, written, outputs);
    saved.insert(saved.end(), {input, call->statistics, norm.weight, norm.bias});
    const Geometry geometry = Geometry::of(call->chain, input, outputs[0], operands);
    NodeState::save_order(plan, outputs[0], geometry, saved);
    ctx->save_for_backward(std::move(saved));
    NodeState(call->encoded, plan.criteria, geometry, /*cpu_scalars=*/0).save(ctx);
    OperandStrides::save(ctx, operands);
    ctx->saved_data["norm"] =
        std::vector<int64_t>{int64_t(norm.kind), norm.size, c10::bit_cast<int64_t>(norm.eps)};
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    NodeState state(ctx);
    SavedForward forward = state.with_saved(ctx, SavedHead::kCount);
    const SavedHead head = take_head(ctx, forward.saved);
    const size_t first_parameter = 1 + forward.geometry.operands.size();
    const Wanted wanted{wanted_now(ctx, forward).bits | 1};
    const variable_list arriving = arriving_gradients(forward, output_grads);

    const auto is_defined = std::mem_fn(&at::Tensor::defined);
    const auto is_usual = [](const at::Tensor& t) { return !t.defined() || is_ordinary(t); };
    const at::Tensor& grad = arriving.back();
    const bool reaches_snapshot = std::any_of(arriving.begin(), arriving.end() - 1, is_defined);
    variable_list grads;
    if (!grad.defined() && !reaches_snapshot) {
      grads.resize(first_parameter + head.norm.weight.defined() + head.norm.bias.defined());
    } else if (!reaches_snapshot && !at::GradMode::is_enabled() && is_ordinary(grad) &&
               is_ordinary(head.input) &&
               std::all_of(forward.saved.begin(), forward.saved.end(), is_usual)) {
      grads = backward_on_kernels(head, forward, state.encoded(), grad, wanted);
    } else {
      const PlainNorm plain(head.norm, head.input);
      if (forward.plan.kept_tensors() & 1) fill_in_input(forward, plain.result());
      grads = plain_backward(forward, arriving, wanted);
      if (const auto inputs = inputs_of_running_node<FusedNorm>(ctx)) {
        add_zero_curvature(steps_crossed(forward.chain, arriving), *inputs, grads);
      }
      const variable_list of_head = plain.gradients(grads[0]);
      grads[0] = of_head[0];
      grads.insert(grads.end(), of_head.begin() + 1, of_head.end());
    }
    OperandStrides::restore(ctx, grads);
    grads.emplace_back();  // for `call`
    return grads;
  }

 private:
  static SavedHead take_head(AutogradContext* ctx, variable_list& saved) {
    const at::DimVector numbers = ctx->saved_data["norm"].toDimVector();
    const auto first = saved.end() - SavedHead::kCount;
    const SavedHead head{
        {NormKind(numbers[0]), numbers[1], c10::bit_cast<double>(numbers[2]), first[2], first[3]},
        first[0],
        first[1].to(at::kDouble)};
    saved.erase(first, saved.end());
    return head;
  }
};

at::Tensor savable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
}

}  // namespace

std::pair<at::Tensor, at::Tensor> differentiable_norm(const Norm& given, const PlannedChain& chain,
                                                      const at::Tensor& input,
                                                      const run::RunningStatistics& running) {
  const SavePlan& plan = chain.saves ? *chain.saves : plan_of_no_chain();
  const Norm norm{given.kind, given.size, given.eps, savable(given.weight), savable(given.bias)};
  c10::SmallVector<at::Tensor, kMaxPassOperands + 2> others(chain.operands);
  for (const int i : plan.operands) others[i] = savable(others[i]);
  if (norm.weight.defined()) others.push_back(norm.weight);
  if (norm.bias.defined()) others.push_back(norm.bias);
  NormCall call{norm, chain.steps, chain.encoded, chain.operands.size(), plan, running};
  const at::Tensor result = FusedNorm::apply(savable(input), at::TensorList(others), &call)[0];
  return {result, call.statistics};
}

}  // namespace postops
