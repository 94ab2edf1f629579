#include "ops/fused/fused_call.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/scalar_tensor.h>

#include "compat/internals.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/dropout/eager_masks.h"
#include "ops/fused/call_recipe.h"
#include "recompute/saving.h"

namespace postops {
namespace {

PlannedChain no_chain() { return {no_steps()->chain, {}, {}}; }

// Calls function(operand, plane) for each dropout whose mask the node saves as bits.
template <class Function>
void for_each_saved_mask(const Chain& chain, const CallPlan& plan, Function function) {
  for (size_t k = 0; plan.saves && k < chain.size(); ++k) {
    const int plane = plan.saves->steps[k].mask;
    if (chain[k].code == Code::dropout && plane != kNone) function(chain[k].operand, plane);
  }
}

// On a GPU, the rate stands for the mask that the pass draws.
at::Tensor our_keep_mask(const at::Tensor& like, double p) {
  if (on_gpu(like.device())) return at::scalar_tensor(p, at::kDouble);
  static const auto op = c10::Dispatcher::singleton()
                             .findSchemaOrThrow("torch_postops::_keep_mask", "")
                             .typed<at::Tensor(const at::Tensor&, const at::Tensor&, double)>();
  return op.call(like, at::randint(INT64_MIN, INT64_MAX, {}, at::kLong), p);
}

// Like the tensor that eager's dropout would take, in the place of step k.
at::Tensor like_dropped(const Chain& chain, size_t k, const at::Tensor& input, bool has_head) {
  if (!on_gpu(input.device()) || (k == 0 && !has_head)) return input;
  const Rounding rounding = chain[k].rounding;
  return fresh_like(input, rounding == Rounding::none ? computed_type(input.scalar_type())
                                                      : scalar_type_of(rounding));
}

}  // namespace

const std::shared_ptr<const Steps>& no_steps() {
  static const auto steps = std::make_shared<const Steps>(Encoded{}, 0);
  return steps;
}

FusedCall::FusedCall(Head* head, at::Tensor input, std::shared_ptr<const Steps> steps,
                     Operands operands, const Rules& rules, c10::ArrayRef<RecipePointer> known)
    : head_(head),
      recomputable_(dynamic_cast<RecomputableHead*>(head)),
      input_(std::move(input)),
      steps_(std::move(steps)),
      operands_(std::move(operands)),
      rules_(rules),
      known_(known),
      exposed_(rules.exposed) {
  if (!head) return;
  if (!recomputable_) exposed_ &= ~kInputBit;
  if (exposed_ & kInputBit && recomputable_->is_trained()) {
    at::Tensor& kept = recomputable_->kept_input();
    if (rules.eager_drops_input || (rules.eager_keeps_input_for && !kept.requires_grad())) {
      kept = twin_of(kept);
      exposed_ &= ~kInputBit;
    }
  }
  is_accepted_ = head->accepts();
  is_in_one_pass_ = is_accepted_ && head->takes_chain(steps_->chain, operands_);
  if (is_behind_head() && rules.lowered)
    recomputable_->allow_lowering(*rules.lowered, rules.is_read_once);
  input_ = is_accepted_ ? head->start() : head->plain();
  if (is_accepted_ && !is_in_one_pass_) input_ = head->finish(input_, no_chain());
}

void FusedCall::draw_masks(c10::ArrayRef<double> rates, bool with_our_generator) {
  const Chain& chain = steps_->chain;
  for (size_t k = 0; k < chain.size(); ++k) {
    const int i = chain[k].operand;
    if (i == kNone || operands_[i].defined()) continue;
    operands_[i] = with_our_generator
                       ? our_keep_mask(input_, rates[i])
                       : eagers_keep_mask(like_dropped(chain, k, input_, head_), rates[i]);
  }
}

at::Tensor FusedCall::finish_without_chain() {
  return is_in_one_pass_ ? head_->finish(input_, no_chain()) : input_;
}

at::Tensor FusedCall::finish(PlanCache* cache) {
  const Chain& chain = steps_->chain;
  if (chain.empty() && !rules_.offers_recipe) return finish_without_chain();
  const bool is_behind = is_behind_head();
  const Situation situation{
      input_,
      operands_,
      head_ && !is_behind ? exposed_ & ~kInputBit : exposed_,
      needs_grad(input_, operands_) || (is_behind && recomputable_->is_trained()),
      is_behind,
      may_overwrite()};
  const auto plan = cache ? cache->get(chain, rules_, situation)
                          : std::make_shared<const CallPlan>(chain, rules_, situation);
  put_in_copies(plan->copied);
  TensorBits from_bits = 0;
  for_each_saved_mask(chain, *plan,
                      [&](int operand, int) { from_bits |= kInputBit << (1 + operand); });
  std::optional<Ingredients> held = ingredients(*plan, from_bits);
  // Through the hooks, a node could not tell that it alone holds its input.
  const HooksSetAside aside(!recomputable_ && !reads_a_recipe());
  const at::ScalarType head_dtype = input_.scalar_type();

  if (plan->overwrites) {
    if (const RecipePointer recipe = find_recipe(known_, input_)) recipe->forget_result();
    if (input_.is_view()) input_ = untracked_view(input_, input_.sizes());
  }
  at::Tensor masks;
  const PlannedChain planned{
      chain, steps_->encoded(), operands_, plan->saves ? &*plan->saves : nullptr, plan->overwrites,
      &masks};
  at::Tensor result = input_;
  if (is_in_one_pass_) {
    result = head_->finish(input_, planned);
  } else if (!chain.empty()) {
    const RecipePointer for_head = plan->kept & kInputBit ? recipe_for_head() : nullptr;
    const SavingRecipes saving({&for_head, size_t(for_head != nullptr)});
    result = run_planned(planned, input_);
  }
  if (held) {
    for_each_saved_mask(chain, *plan, [&](int operand, int plane) {
      (*held)[1 + operand] = Ingredient::held(masks[plane]);
    });
    recipe_ = make_recipe(result, std::move(*held),
                          recomputable_ ? recomputable_->replay(head_dtype) : nullptr, steps_);
  }
  return result;
}

RecipePointer FusedCall::recipe_for_head() {
  if (!recomputable_ || !recomputable_->is_trained() || !is_worth_a_recipe(input_)) return nullptr;
  // No graph's plan has weighed this recipe, so its copies must be small.
  const at::Tensor& kept = recomputable_->kept_input();
  if ((exposed_ & kInputBit && is_trainable(kept)) ||
      2 * recomputable_->replay_bytes() > input_.nbytes())
    return nullptr;
  auto held = gather_ingredients(kept, {kInputBit, exposed_}, input_.numel(), known_);
  if (!held) return nullptr;
  return make_recipe(input_, std::move(*held), recomputable_->replay(input_.scalar_type()),
                     no_steps());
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
    if (head_) recomputable_->kept_input() = input_;
  }
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (copied >> (1 + i) & 1) operands_[i] = twin_of(operands_[i]);
  }
  exposed_ &= ~copied;
}

bool FusedCall::reads_a_recipe() const {
  const auto has_one = [&](const at::Tensor& tensor) {
    return find_recipe(known_, tensor) != nullptr;
  };
  return has_one(input_) || std::any_of(operands_.begin(), operands_.end(), has_one);
}

std::optional<Ingredients> FusedCall::ingredients(const CallPlan& plan, TensorBits from_bits) {
  if (!rules_.offers_recipe || plan.keeps_result || !is_worth_a_recipe(input_)) return std::nullopt;
  Holding holding{plan.kept | (rules_.kept_anyway & ~plan.copied) | from_bits, exposed_};
  if (plan.overwrites && !find_recipe(known_, input_)) return std::nullopt;
  for (const Step& step : steps_->chain) {
    const bool draws = step.operand != kNone && is_rate(step, operands_[step.operand]);
    if (draws && !(from_bits >> (1 + step.operand) & 1)) return std::nullopt;
  }
  c10::SmallVector<at::Tensor, 1 + kMaxPassOperands> tensors{input_};
  tensors.append(operands_);
  if (recomputable_) {
    tensors[0] = recomputable_->kept_input();
    holding.kept = (holding.kept & ~kInputBit) |
                   (recomputable_->is_trained() ? kInputBit : rules_.kept_anyway & kInputBit);
  }
  return gather_ingredients(tensors, holding, input_.numel(), known_);
}

}  // namespace postops
