#include "ops/chain/autograd/smooth_backward.h"

#include "compat/internals.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/builder.h"
#include "ops/chain/plain/plain_backward.h"

namespace postops {
namespace {

struct NumberStep {
  Code code;
  double first = 0, second = 0;
};
using NumberSteps = c10::SmallVector<NumberStep, 2>;

// The steps that give f', from f's input or else from its result. Empty if there are none.
NumberSteps derivative_of(const Step& f, bool from_output) {
  if (from_output) {
    if (f.code == Code::tanh) return {{Code::parabola, 1, 0}};
    if (f.code == Code::sigmoid) return {{Code::parabola, 0, 1}};
    return {};
  }
  if (f.code == Code::parabola) return {{Code::mul, -2}, {Code::add, f.second.real, 1}};
  constexpr std::pair<Code, Code> kDerivatives[] = {{Code::silu, Code::silu_slope},
                                                    {Code::silu_slope, Code::silu_bend},
                                                    {Code::gelu, Code::gelu_slope},
                                                    {Code::gelu_slope, Code::gelu_bend},
                                                    {Code::gelu_tanh, Code::gelu_tanh_slope},
                                                    {Code::gelu_tanh_slope, Code::gelu_tanh_bend},
                                                    {Code::elu, Code::elu_slope},
                                                    {Code::hardswish, Code::hardswish_slope},
                                                    {Code::softplus, Code::softplus_slope}};
  for (const auto& [function, derivative] : kDerivatives) {
    if (f.code == function) return {{derivative, f.first.real, f.second.real}};
  }
  return {};
}

}  // namespace

std::optional<std::vector<at::Tensor>> smooth_backward(const SavedForward& forward,
                                                       const at::Tensor& grad, Wanted wanted) {
  const Chain& chain = forward.chain;
  const SavePlan& plan = forward.plan;
  // In 16 bits, each derivative would be rounded on its way to the next.
  if (plan.snapshots.size() != 1 || grad.itemsize() < 4) return std::nullopt;
  const int length = chain.size();
  const auto end_of = [&](int k, Code code) {
    while (k < length && chain[k].code == code && (code == Code::mul || chain[k].second.real == 1))
      ++k;
    return k;
  };
  const int f = end_of(0, Code::add), last_adds = end_of(f + 1, Code::mul);
  if (f == length || end_of(last_adds, Code::add) != length) return std::nullopt;
  const int snapshot = plan.snapshots[0];
  const bool from_output = snapshot == length;
  const NumberSteps derivative = derivative_of(chain[f], from_output);
  if (derivative.empty() || (snapshot > f && !from_output)) return std::nullopt;
  int operands = 1;  // the gradient
  for (int k = snapshot; k < last_adds; ++k) {
    if (chain[k].operand == kNone) continue;
    if (!plan.saved_operand(chain[k].operand)) return std::nullopt;
    ++operands;
  }
  if (!fits_one_pass(length + derivative.size(), operands)) return std::nullopt;
  forward.check(grad);

  // The gradient times the chain up to its last additions, with f' for f, or else without one step.
  const auto terms = [&](int left_out) {
    ChainBuilder builder;
    for (int k = from_output ? f : snapshot; k < last_adds; ++k) {
      const int i = chain[k].operand;
      if (k == f && k == left_out) {
        for (const auto [code, first, second] : derivative) builder.append(code, first, second);
      } else if (k != left_out) {
        const at::Tensor operand =
            i == kNone ? at::Tensor()
                       : aligned(forward.saved[*plan.saved_operand(i)],
                                 forward.geometry.operands[i].placement, grad.dim());
        builder.append(chain[k].code, chain[k].first.real, chain[k].second.real, operand);
      }
    }
    builder.append(Code::mul, 0, 0, grad);
    return differentiable_chain(builder.decoded(), builder.encoded(),
                                forward.saved[plan.saved_snapshot(0)], builder.operands);
  };

  const NoAutocast no_autocast;
  std::vector<at::Tensor> grads(1 + forward.geometry.operands.size());
  const at::Tensor before_f = wanted.first_step(chain) <= f ? terms(f) : at::Tensor();
  if (wanted.input()) grads[0] = before_f;
  for (int k = 0; k < length; ++k) {
    const int i = chain[k].operand;
    if (!wanted.operand(i)) continue;
    const at::Tensor own = k < f ? before_f : k < last_adds ? terms(k) : grad;
    grads[1 + i] = sum_to_operand(own, forward.geometry, i);
  }
  return grads;
}

}  // namespace postops
