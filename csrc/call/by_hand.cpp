#include "call/by_hand.h"

#include "call/fused_call.h"
#include "chain/checks.h"
#include "plan/find_operator.h"
#include "recipe/saving.h"

namespace postops {
namespace {

constexpr Rules rules_with(TensorBits exposed) {
  Rules rules;
  rules.exposed = exposed, rules.trusts_dispatch_modes = true;
  return rules;
}

constexpr Rules kRules = rules_with(0);

FusedCall start(Head& head, const ChainBuilder& chain, const Rules& rules) {
  return {
      &head,          {},    std::make_shared<const Steps>(chain.encoded(), chain.operands.size()),
      chain.operands, rules, {}};
}

// The public operator takes every chain and every kind of operand.
at::Tensor after_head(Head& head, const ChainBuilder& chain) {
  static const auto op = private_calls::find<at::Tensor>("torch_postops::fused_postops");
  FusedCall call(&head, {}, no_steps(), {}, kRules, {});
  const at::Tensor input = call.finish_without_chain();
  const RecipePointer recipe = call.recipe_for_head();
  const SavingRecipes saving({&recipe, size_t(recipe != nullptr)});
  return op.call(input, chain.codes, chain.numbers, chain.operands);
}

}  // namespace

at::Tensor run_by_hand(Head& head, const ChainBuilder& chain) {
  const Chain steps = decode("fused_postops", chain.encoded(), chain.operands.size());
  if (head.widens() && !steps.empty() && !converts(steps) && steps.size() < kMaxPassSteps) {
    ChainBuilder widened = chain;
    widened.append(Code::to_float32, 0, 0);
    return run_by_hand(head, widened);
  }
  const auto fits = [&](size_t more) {
    return fits_one_pass(steps.size() + more, chain.operands.size() + more);
  };
  const bool is_usual = fits(0) && !dequantizes(steps) && !quantizes(steps) &&
                        std::all_of(chain.operands.begin(), chain.operands.end(), is_ordinary);
  const bool is_hosted = is_usual && head.accepts() && head.hosts(steps, chain.operands);
  if (dequantizes(steps) || !(is_hosted || head.is_plain_by_hand())) return {};
  // A bad chain must raise before the running statistics move.
  if (!is_hosted && head.writes())
    check_chain("fused_postops", steps, *head.kept_input(), chain.operands);
  // A chain that narrows a widened result again may have float32 operands, which fit neither end.
  const bool narrows = head.widens() && Dtypes(steps, at::kFloat).result != at::kFloat;
  if (!is_usual || narrows) return after_head(head, chain);

  const auto bias = !steps.empty() && fits(1) ? head.give_up_bias() : std::nullopt;
  if (!bias) return start(head, chain, kRules).finish(nullptr);
  ChainBuilder with_bias;
  with_bias.append(Code::add, 0, 1, bias->tensor, bias->dim);
  with_bias.append(chain.encoded(), chain.operands);
  // PyTorch does not keep the bias, so the program may change it before backward.
  constexpr Rules kWithBias = rules_with(/*exposed=*/kInputBit << 1);
  FusedCall call = start(head, with_bias, kWithBias);
  check_chain("fused_postops", steps, call.input(),
              chain.operands);  // Errors count the user's steps.
  return call.finish(nullptr);
}

}  // namespace postops
