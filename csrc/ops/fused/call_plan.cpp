#include "ops/fused/call_plan.h"

#include "ops/chain/autograd/twin.h"
#include "ops/chain/checks.h"

namespace postops {
namespace {

template <class Test>
TensorBits bits_where(const Situation& situation, Test test) {
  TensorBits bits = test(situation.input);
  for (size_t i = 0; i < situation.operands.size(); ++i) {
    bits |= TensorBits(test(situation.operands[i])) << (1 + i);
  }
  return bits;
}

// The tensors that our backward reads where eager's does not, or for another purpose.
TensorBits to_copy(const Chain& chain, const Rules& rules, const Situation& situation,
                   const SavePlan& saves) {
  const TensorBits kept = saves.kept_tensors();
  const TensorBits may_change_unseen = bits_where(situation, [&](const at::Tensor& tensor) {
    return is_trainable(tensor) || is_small_beside(tensor, situation.input);
  });
  TensorBits only_ours = kept & ~saves.criteria.wanted.tensors_read(chain);
  TensorBits replayed = saves.replayed_tensors;
  if (situation.behind_head) {
    only_ours &= ~kInputBit;
    replayed |= kept & kInputBit;
  } else if (rules.eager_drops_input) {
    only_ours |= kept & kInputBit;
  } else if (rules.eager_keeps_input_for & saves.criteria.wanted.bits) {
    only_ours &= ~kInputBit;
  }
  return situation.exposed & (only_ours | (replayed & may_change_unseen));
}

}  // namespace

CallPlan::CallPlan(const Chain& chain, const Rules& rules, const Situation& situation)
    : overwrites(situation.may_overwrite) {
  const auto& [input, operands, exposed, records, behind_head, may_overwrite] = situation;
  check_chain("fused_postops", chain, input, operands);
  if (!records) return;
  SaveCriteria criteria = behind_head ? SaveCriteria::behind_head(input, operands)
                                      : SaveCriteria::of(input, operands, /*inplace=*/false);
  // A copy of a large parameter could take more than the value that is computed from it.
  criteria.barred_operands =
      criteria.large_operands & (exposed & bits_where(situation, is_trainable)) >> 1;
  saves.emplace(chain, criteria);
  kept = saves->kept_tensors();
  keeps_result = saves->keeps_result();
  copied = to_copy(chain, rules, situation, *saves);
  // With no snapshot of the input, the plan is the same in place.
  overwrites = saves->criteria.inplace = may_overwrite && !(kept & kInputBit);
}

std::shared_ptr<const CallPlan> PlanCache::get(const Chain& chain, const Rules& rules,
                                               const Situation& situation) {
  Key key{situation.exposed << 3 | situation.records << 2 | situation.behind_head << 1 |
          situation.may_overwrite};
  const auto describe = [&](const at::Tensor& tensor) {
    check_backed("fused_postops", tensor);
    key.push_back(tensor.dim() << 32 | int64_t(uint8_t(tensor.device().index())) << 16 |
                  int64_t(tensor.scalar_type()) << 2 | tensor.requires_grad() << 1 |
                  (situation.records && is_trainable(tensor)));
    key.append(tensor.sizes().begin(), tensor.sizes().end());
  };
  describe(situation.input);
  std::for_each(situation.operands.begin(), situation.operands.end(), describe);

  const std::lock_guard lock(mutex_);
  for (const auto& [known, plan] : plans_) {
    if (known == key) return plan;
  }
  auto plan = std::make_shared<const CallPlan>(chain, rules, situation);
  if (plans_.size() == kCapacity) plans_.erase(plans_.begin());
  plans_.emplace_back(std::move(key), plan);
  return plan;
}

}  // namespace postops
