#include "ops/chain/autograd/fan_out.h"

#include <ATen/TensorOperators.h>

#include "compat/autograd_internals.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/builder.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {
namespace {

struct FanOut : torch::autograd::Function<FanOut> {
  static variable_list forward(AutogradContext* ctx, const at::Tensor& lowered, int64_t readers) {
    ctx->set_materialize_grads(false);
    variable_list aliases;
    while (int64_t(aliases.size()) < readers) aliases.push_back(without_graph(lowered));
    return aliases;
  }

  static variable_list backward(AutogradContext*, const variable_list& grads) {
    variable_list terms;  // in the order in which autograd would meet them
    std::copy_if(grads.rbegin(), grads.rend(), std::back_inserter(terms),
                 std::mem_fn(&at::Tensor::defined));
    const auto suits_engine = [](const at::Tensor& t) { return is_ordinary(t) && is_strided(t); };
    if (terms.size() < 2 || !std::all_of(terms.begin(), terms.end(), suits_engine)) {
      at::Tensor total;
      for (const at::Tensor& term : terms) {
        total = total.defined() ? total + term : term.to(at::kFloat);
      }
      return {total, {}};
    }
    ChainBuilder sum;
    for (size_t i = 1; i < terms.size(); ++i) sum.append(Code::add, 0, 1, terms[i]);
    sum.append(Code::to_float32, 0, 0);
    return {differentiable_chain(sum.decoded(), sum.encoded(), terms[0], sum.operands), {}};
  }
};

}  // namespace

std::vector<at::Tensor> fan_out(const at::Tensor& lowered, int64_t readers) {
  TORCH_CHECK_VALUE(0 < readers && readers <= 1 + kMaxPassOperands, "fan_out: one pass adds up to ",
                    1 + kMaxPassOperands, " gradients, got ", readers);
  const bool gains = is_ordinary(lowered) && at::isReducedFloatingType(lowered.scalar_type()) &&
                     needs_grad(lowered, {}) && !operators_are_watched() && !in_func_transform();
  return gains ? FanOut::apply(lowered, readers) : std::vector(readers, lowered);
}

}  // namespace postops
