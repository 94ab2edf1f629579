#include "ops/norm/norm_node.h"

#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/autograd/gradients.h"
#include "ops/chain/autograd/node_state.h"
#include "ops/chain/autograd/operand_strides.h"
#include "ops/chain/autograd/shared_gradients.h"
#include "ops/chain/autograd/zero_curvature.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/plain/plain_backward.h"
#include "ops/norm/operators.h"
#include "ops/norm/plain_norm.h"

namespace postops {
namespace {

struct NormCall {
  Norm norm;  // Forward puts the copies that it makes in the place of the parameters.
  const NormOutput& output;
  const Chain& chain;
  Encoded encoded;
  size_t operand_count;
  const SavePlan& plan;
  const run::RunningStatistics& running;
  at::Tensor* masks;
  at::Tensor result = {}, statistics = {};  // set by forward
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

// A tensor of this dtype that has only the shape of `like`, and must never be read.
at::Tensor without_memory(const at::Tensor& like, at::ScalarType dtype) {
  return at::empty_strided(like.sizes(), at::DimVector(like.dim(), 0), like.options().dtype(dtype));
}

// An unpack hook may hand the input back with other strides.
void restore_layout(at::Tensor& input, const at::DimVector& order) {
  if (input.dim() != int64_t(order.size()) || is_dense_in_order(input, order)) return;
  input = fresh_in_order(input.sym_sizes(), 0, order, input.options()).copy_(input);
}

// Those of the input, the weight and the bias, without a chain.
variable_list gradients_of_head(const SavedHead& head, const at::DimVector& order,
                                const at::Tensor& grad) {
  return private_calls::norm_backward(head.norm, {{}, plan_of_no_chain(), {order, {}}, {}}, {},
                                      head.input, head.statistics, grad, {1});
}

void save_numbers(AutogradContext* ctx, const Norm& norm) {
  ctx->saved_data["norm"] = std::vector<int64_t>{int64_t(norm.kind), norm.size,
                                                 c10::bit_cast<int64_t>(norm.eps), norm.widens};
}

Norm saved_norm(AutogradContext* ctx, const at::Tensor& weight, const at::Tensor& bias) {
  const at::DimVector numbers = ctx->saved_data["norm"].toDimVector();
  return {NormKind(numbers[0]), numbers[1], c10::bit_cast<double>(numbers[2]), weight, bias,
          numbers[3] != 0};
}

// The same as one node, for a gradient penalty. In plain operators, it would keep several tensors
// of the input's size until the second backward.
struct NormGradients : torch::autograd::Function<NormGradients> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& grad,
                               const at::Tensor& input, const std::optional<at::Tensor>& weight,
                               const SavedHead* head, const at::DimVector* order) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({grad, input, weight.value_or(at::Tensor())});
    save_numbers(ctx, head->norm);
    return gradients_of_head(*head, *order, grad);
  }

  static variable_list backward(AutogradContext* ctx, variable_list directions) {
    const variable_list saved = ctx->get_saved_variables();
    const Norm norm = saved_norm(ctx, saved[2], {});
    if (!norm.weight.defined()) directions.emplace(directions.begin() + 1);
    directions.resize(3);
    variable_list grads =
        second_gradients(norm, saved[1], saved[0], directions, ctx->needs_input_grad(1));
    grads.resize(5);
    return grads;
  }
};

// Returns the gradients of the input and the operands, then those of the weight and the bias.
variable_list backward_on_kernels(const SavedHead& head, SavedForward& forward, Encoded encoded,
                                  const at::Tensor& grad, Wanted wanted) {
  fill_in_input(forward, head.norm.widens ? without_memory(head.input, at::kFloat) : head.input);
  const SharedGradients shared(forward, grad, wanted, /*keeps_input_grad=*/false);
  const Wanted computed = shared.computed();
  // A chain of plain additions hands the gradient on as it is.
  const variable_list results =
      computed.bits == 0 ? gradients_of_head(head, forward.geometry.order, grad)
                         : private_calls::norm_backward(head.norm, forward, encoded, head.input,
                                                        head.statistics, grad, {computed.bits | 1});
  const int count = head.norm.weight.defined() + head.norm.bias.defined();
  const auto parameters = results.end() - (head.norm.is_frozen ? 0 : count);
  variable_list grads = shared.spread({results.begin() + !computed.input(), parameters}, grad,
                                      1 + forward.geometry.operands.size());
  grads[0] = results[0];
  grads.insert(grads.end(), parameters, results.end());
  if (head.norm.is_frozen) grads.resize(grads.size() + count);
  return grads;
}

// The inputs are the input, the operands, the weight and the bias.
struct FusedNorm : torch::autograd::Function<FusedNorm> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& input, at::TensorList others,
                               NormCall* call) {
    ctx->set_materialize_grads(false);
    Norm& norm = call->norm;
    const SavePlan& plan = call->plan;
    const at::TensorList operands = others.slice(0, call->operand_count);
    const variable_list written = private_calls::norm(
        norm, call->output, call->chain, call->encoded, plan, input, operands, {}, call->running);
    call->result = written[0], call->statistics = written.back();
    if (call->output.copies_parameters) adopt_copies(norm, written);
    if (call->masks && plan.mask_planes > 0) *call->masks = written[1];

    // A lowered result is the twin of a float32 one, so its readers' gradients add up in float32.
    variable_list outputs{call->output.lowered ? without_memory(input, at::kFloat) : written[0]};
    variable_list saved = tensors_to_save(plan, at::Tensor(), operands, written, outputs);
    saved.insert(saved.end(), {input, call->statistics, norm.weight, norm.bias});
    Geometry geometry = Geometry::of(call->chain, input, written[0], operands);
    if (geometry.input_dtype) geometry.input_dtype = norm.dtype_for(input);
    NodeState::save_order(plan, outputs[0], geometry, saved);
    ctx->save_for_backward(std::move(saved));
    NodeState(call->encoded, plan.criteria, geometry, /*cpu_scalars=*/0).save(ctx);
    OperandStrides::save(ctx, operands);
    save_numbers(ctx, norm);
    return outputs;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    NodeState state(ctx);
    SavedForward forward = state.with_saved(ctx, SavedHead::kCount);
    SavedHead head = take_head(ctx, forward.saved);
    const size_t first_parameter = 1 + forward.geometry.operands.size();
    const Wanted wanted{wanted_now(ctx, forward).bits | 1};
    const variable_list arriving = arriving_gradients(forward, output_grads);

    const auto is_defined = std::mem_fn(&at::Tensor::defined);
    const auto is_usual = [](const at::Tensor& t) { return !t.defined() || is_ordinary(t); };
    const at::Tensor& grad = arriving.back();
    const bool reaches_snapshot = std::any_of(arriving.begin(), arriving.end() - 1, is_defined);
    const bool suits_kernels = is_ordinary(head.input) &&
                               std::all_of(arriving.begin(), arriving.end(), is_usual) &&
                               std::all_of(forward.saved.begin(), forward.saved.end(), is_usual);
    if (suits_kernels) restore_layout(head.input, forward.geometry.order);
    variable_list grads;
    if (!grad.defined() && !reaches_snapshot) {
      grads.resize(first_parameter + head.norm.weight.defined() + head.norm.bias.defined());
    } else if (suits_kernels && !reaches_snapshot && !at::GradMode::is_enabled()) {
      const size_t parameters = head.norm.weight.defined() + head.norm.bias.defined();
      head.norm.is_frozen =
          parameters == 0 || (!ctx->needs_input_grad(first_parameter) &&
                              !ctx->needs_input_grad(first_parameter + parameters - 1));
      grads = backward_on_kernels(head, forward, state.encoded(), grad, wanted);
    } else {
      std::optional<PlainNorm> plain;
      if (!suits_kernels || in_func_transform()) plain.emplace(head.norm, head.input);
      if (forward.plan.kept_tensors() & 1) {
        fill_in_input(
            forward, plain
                         ? plain->result()
                         : differentiable_norm(head.norm, {}, {{}, {}, {}}, head.input, {}).result);
      }
      grads = plain ? plain_backward(forward, arriving, wanted)
                    : gradients(state, forward, arriving, wanted);
      if (const auto inputs = inputs_of_running_node<FusedNorm>(ctx)) {
        add_zero_curvature(steps_crossed(forward.chain, arriving), *inputs, grads);
      }
      const variable_list of_head =
          plain
              ? plain->gradients(grads[0])
              : NormGradients::apply(grads[0].to(head.norm.dtype_for(head.input)), head.input,
                                     if_defined(head.norm.weight), &head, &forward.geometry.order);
      grads[0] = of_head[0];
      grads.insert(grads.end(), of_head.begin() + 1, of_head.end());
    }
    OperandStrides::restore(ctx, grads);
    grads.emplace_back();  // for `call`
    return grads;
  }

 private:
  static SavedHead take_head(AutogradContext* ctx, variable_list& saved) {
    const auto first = saved.end() - SavedHead::kCount;
    const SavedHead head{saved_norm(ctx, first[2], first[3]), first[0],
                         first[1].to(statistics_dtype(first[0]))};
    saved.erase(first, saved.end());
    return head;
  }
};

at::Tensor savable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_inference() ? tensor.clone() : tensor;
}

}  // namespace

void adopt_copies(Norm& norm, at::TensorList written) {
  auto copy = written.rbegin() + 1;
  for (at::Tensor* parameter : {&norm.bias, &norm.weight}) {
    if (!parameter->defined()) continue;
    share_place_in_graph(*copy, *parameter);
    *parameter = *copy++;
  }
}

Normalised differentiable_norm(Norm norm, const NormOutput& output, const PlannedChain& chain,
                               const at::Tensor& input, const run::RunningStatistics& running) {
  const SavePlan& plan = chain.saves ? *chain.saves : plan_of_no_chain();
  norm.weight = savable(norm.weight), norm.bias = savable(norm.bias);
  c10::SmallVector<at::Tensor, kMaxPassOperands + 2> others(chain.operands);
  for (const int i : plan.operands) others[i] = savable(others[i]);
  if (norm.weight.defined()) others.push_back(norm.weight);
  if (norm.bias.defined()) others.push_back(norm.bias);
  NormCall call{std::move(norm),       output, chain.steps, chain.encoded,
                chain.operands.size(), plan,   running,     chain.masks};
  const at::Tensor result = FusedNorm::apply(savable(input), at::TensorList(others), &call)[0];
  if (output.lowered) share_place_in_graph(call.result, result);
  return {output.lowered ? call.result : result, call.statistics, std::move(call.norm)};
}

}  // namespace postops
