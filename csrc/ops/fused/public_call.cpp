#include "ops/fused/public_call.h"

#include "ops/chain/passes/find_operator.h"
#include "recompute/saving.h"

namespace postops {

bool suits_fused_call(const Chain& steps, at::TensorList operands, size_t more) {
  return fits_one_pass(steps.size() + more, operands.size() + more) && !dequantizes(steps) &&
         !quantizes(steps) && std::all_of(operands.begin(), operands.end(), is_ordinary);
}

FusedCall start_public_call(Head& head, const ChainBuilder& chain, const Rules& rules) {
  return {
      &head,          {},    std::make_shared<const Steps>(chain.encoded(), chain.operands.size()),
      chain.operands, rules, {}};
}

at::Tensor run_one_after_the_other(Head& head, const ChainBuilder& chain) {
  static const auto op = private_calls::find<at::Tensor>("torch_postops::fused_postops");
  FusedCall call(&head, {}, no_steps(), {}, kPublicRules, {});
  const at::Tensor input = call.finish_without_chain();
  const RecipePointer recipe = call.recipe_for_head();
  const SavingRecipes saving({&recipe, size_t(recipe != nullptr)});
  return op.call(input, chain.codes, chain.numbers, chain.operands);
}

}  // namespace postops
