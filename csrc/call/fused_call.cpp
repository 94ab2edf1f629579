#include "call/fused_call.h"

#include "autograd/twin.h"
#include "call/call_recipe.h"
#include "chain/checks.h"
#include "pytorch/internals.h"
#include "recipe/saving.h"

namespace postops {
namespace {

PlannedChain no_chain() { return {no_steps()->chain, {}, {}}; }

}  // namespace

const std::shared_ptr<const Steps>& no_steps() {
  static const auto steps = std::make_shared<const Steps>(Encoded{}, 0);
  return steps;
}

FusedCall::FusedCall(Head* head, at::Tensor input, std::shared_ptr<const Steps> steps,
                     Operands operands, const Rules& rules, c10::ArrayRef<RecipePointer> known)
    : head_(head),
      input_(std::move(input)),
      steps_(std::move(steps)),
      operands_(std::move(operands)),
      rules_(rules),
      known_(known),
      exposed_(rules.exposed) {
  if (!head) return;
  if (!head_replays()) exposed_ &= ~kInputBit;
  if (exposed_ & kInputBit && head->is_trained()) {
    at::Tensor& kept = *head->kept_input();
    if (rules.eager_drops_input || (rules.eager_keeps_input_for && !kept.requires_grad())) {
      kept = twin_of(kept);
      exposed_ &= ~kInputBit;
    }
  }
  const bool is_accepted = head->accepts();
  is_hosted_ = is_accepted && head->hosts(steps_->chain, operands_);
  input_ = is_accepted ? head->start() : head->plain();
  if (is_accepted && !is_hosted_) input_ = head->finish(input_, no_chain());
}

at::Tensor FusedCall::finish_without_chain() {
  return is_hosted_ ? head_->finish(input_, no_chain()) : input_;
}

at::Tensor FusedCall::finish(PlanCache* cache) {
  const Chain& chain = steps_->chain;
  if (chain.empty() && !rules_.offers_recipe) return finish_without_chain();
  const bool is_behind = is_behind_head();
  const Situation situation{input_,
                            operands_,
                            head_ && !is_behind ? exposed_ & ~kInputBit : exposed_,
                            needs_grad(input_, operands_) || (is_behind && head_->is_trained()),
                            is_behind,
                            may_overwrite()};
  const auto plan = cache ? cache->get(chain, rules_, situation)
                          : std::make_shared<const CallPlan>(chain, rules_, situation);
  put_in_copies(plan->copied);
  std::optional<Ingredients> held = ingredients(*plan);
  const at::ScalarType head_dtype = input_.scalar_type();

  if (plan->overwrites) {
    if (const RecipePointer recipe = find_recipe(known_, input_)) recipe->forget_result();
    if (input_.is_view()) input_ = untracked_view(input_, input_.sizes());
  }
  const PlannedChain planned{chain, steps_->encoded(), operands_,
                             plan->saves ? &*plan->saves : nullptr, plan->overwrites};
  at::Tensor result = input_;
  if (is_hosted_) {
    result = head_->finish(input_, planned);
  } else if (!chain.empty()) {
    const RecipePointer for_head = plan->kept & kInputBit ? recipe_for_head() : nullptr;
    const SavingRecipes saving({&for_head, size_t(for_head != nullptr)});
    result = run_planned(planned, input_);
  }
  if (held) {
    recipe_ = make_recipe(result, std::move(*held),
                          head_replays() ? head_->replay(head_dtype) : nullptr, steps_);
  }
  return result;
}

RecipePointer FusedCall::recipe_for_head() {
  if (!head_replays() || !head_->is_trained() || !is_worth_a_recipe(input_)) return nullptr;
  auto held = gather_ingredients(*head_->kept_input(), {}, kInputBit, exposed_,
                                 head_->replay_bytes(), known_);
  if (!held) return nullptr;
  return make_recipe(input_, std::move(*held), head_->replay(input_.scalar_type()), no_steps());
}

bool FusedCall::may_overwrite() const {
  const bool mode_may_hold_it =
      rules_.trusts_dispatch_modes ? in_selective_checkpoint() : in_dispatch_mode();
  if (is_behind_head() || mode_may_hold_it || !can_hold_a_result(input_)) return false;
  if (!head_) return rules_.may_overwrite;
  return !steps_->chain.empty() &&
         Dtypes(steps_->chain, input_.scalar_type()).result == input_.scalar_type();
}

void FusedCall::put_in_copies(TensorBits copied) {
  if (copied & kInputBit) {
    input_ = twin_of(input_);
    if (head_) *head_->kept_input() = input_;
  }
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (copied >> (1 + i) & 1) operands_[i] = twin_of(operands_[i]);
  }
  exposed_ &= ~copied;
}

std::optional<Ingredients> FusedCall::ingredients(const CallPlan& plan) {
  if (!rules_.offers_recipe || !plan.saves || plan.keeps_result || !is_worth_a_recipe(input_)) {
    return std::nullopt;
  }
  TensorBits kept = plan.kept | (rules_.kept_by_others & ~plan.copied);
  if (head_replays()) {
    if (!head_->is_trained()) return std::nullopt;
    return gather_ingredients(*head_->kept_input(), operands_, kept | kInputBit, exposed_,
                              head_->replay_bytes(), known_);
  }
  if (rules_.must_overwrite) kept &= ~kInputBit;
  return gather_ingredients(input_, operands_, kept, exposed_, 0, known_);
}

}  // namespace postops
