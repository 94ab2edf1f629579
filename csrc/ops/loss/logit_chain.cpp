#include "ops/loss/logit_chain.h"

#include <ATen/ops/zeros_like.h>

#include "ops/chain/autograd/node_state.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/run.h"
#include "ops/loss/criterion.h"

namespace postops {
namespace {

// Of an operand or its gradient, the part that belongs to a block.
at::Tensor part_for(const at::Tensor& operand, const at::Tensor& logits, int64_t first_class) {
  return operand.dim() == 0 ? operand : operand.narrow(0, first_class, logits.size(1));
}

}  // namespace

ChainBuilder chain_for_blocks(Encoded encoded, at::TensorList operands, at::ScalarType logits) {
  const Chain steps = decode(kLossOp, encoded, operands.size());
  ChainBuilder chain;
  if (steps.empty()) return chain;
  const at::ScalarType computed = Dtypes(steps, logits).computed;
  chain.append(encoded, operands);
  for (size_t k = 0; k < steps.size(); ++k) {
    if (steps[k].operand == kNone) continue;
    at::Tensor& operand = chain.operands[steps[k].operand];
    const bool is_single = known_equal(operand.sym_numel(), 1);
    operand = is_single ? operand.reshape({}) : operand.flatten();
    if (operand.is_floating_point()) operand = operand.to(computed);
    chain.set_dim(k, is_single ? std::nullopt : std::optional(1));
  }
  if (!gives_dtype(steps)) {
    chain.append(computed == at::kDouble ? Code::to_float64 : Code::to_float32, 0, 0);
  }
  return chain;
}

at::Tensor plain_logit_chain(const at::Tensor& logits, Encoded encoded, at::TensorList operands) {
  static const auto op = private_calls::find<at::Tensor>("torch_postops::fused_postops");
  return encoded.codes.empty() ? logits : op.call(logits, encoded.codes, encoded.numbers, operands);
}

LogitChain::LogitChain(Encoded encoded, at::TensorList operands, at::ScalarType logits,
                       int64_t wanted)
    : dtypes_(decode(kLossOp, encoded, operands.size()), logits),
      operands_(operands.vec()),
      operand_grads_(operands.size()),
      passes_(cut_into_passes(decode(kLossOp, encoded, operands.size()), encoded)) {
  for (size_t i = 0; i < operands.size(); ++i) {
    if (wanted >> i & 1) operand_grads_[i] = at::zeros_like(operands[i]);
  }
}

// Between passes the value has the computed type, so that it is rounded only once.
at::Tensor LogitChain::entering(const at::Tensor& logits) const {
  return passes_.size() > 1 ? logits.to(dtypes_.computed) : logits;
}

std::vector<at::Tensor> LogitChain::operands_of(const ChainPiece& pass, const at::Tensor& logits,
                                                int64_t first_class) const {
  std::vector<at::Tensor> parts;
  for (const at::Tensor& operand : pass.operands_among(operands_)) {
    parts.push_back(part_for(operand, logits, first_class));
  }
  return parts;
}

void LogitChain::measure(const at::Tensor& logits, const BlockTargets& targets,
                         const at::Tensor& moments, const at::Tensor& copy) const {
  at::Tensor value = entering(logits);
  for (const ChainPiece& pass : passes_) {
    value = run::chain(pass.steps, value, operands_of(pass, logits, targets.first_class));
  }
  measure_softmax(value, targets, moments, copy);
}

at::Tensor LogitChain::differentiate(const at::Tensor& logits, const BlockTargets& targets,
                                     const at::Tensor& slopes, const at::Tensor& spare) {
  if (is_empty()) return differentiate_softmax(logits, targets, slopes, spare), spare;
  at::Tensor value = entering(logits);
  std::vector<SavedForward> records;
  for (const ChainPiece& pass : passes_) {
    const std::vector<at::Tensor> operands = operands_of(pass, logits, targets.first_class);
    SaveCriteria criteria = SaveCriteria::of(value, operands, /*inplace=*/false);
    criteria.wanted = {1};
    for (size_t i = 0; i < operands.size(); ++i) {
      criteria.wanted.bits |= int64_t(operand_grads_[pass.first_operand + i].defined()) << (1 + i);
    }
    const SavePlan plan(pass.steps, criteria);
    const variable_list written =
        run::record(pass.steps, plan, value, operands, fresh_result(pass.steps, value));
    variable_list outputs{written[0]};
    records.push_back({pass.steps, plan, Geometry::of(pass.steps, value, written[0], operands),
                       tensors_to_save(plan, value, operands, written, outputs)});
    value = written[0];
  }

  const bool is_saved = value.use_count() > 1;
  at::Tensor grad = is_saved ? fresh_like(value) : value;
  differentiate_softmax(value, targets, slopes, grad);
  value.reset();
  for (auto pass = passes_.rbegin(); pass != passes_.rend(); ++pass, records.pop_back()) {
    const variable_list grads =
        run::backward(records.back(), grad, records.back().plan.criteria.wanted);
    auto next = grads.begin();
    grad = *next++;
    for (const at::Tensor& total : pass->operands_among(operand_grads_)) {
      if (total.defined())
        part_for(total, logits, targets.first_class).add_(next++->to(total.device()));
    }
  }
  return grad.to(logits.scalar_type());
}

}  // namespace postops
