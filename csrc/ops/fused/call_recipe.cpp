#include "ops/fused/call_recipe.h"

#include "base/switches.h"
#include "ops/chain/autograd/twin.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "recompute/saving.h"

namespace postops {

bool is_worth_a_recipe(int64_t bytes) {
  return bytes >= switches.least_recipe_bytes && may_save_recipes();
}

std::optional<Ingredients> gather_ingredients(at::TensorList tensors, Holding holding,
                                              int64_t numel, c10::ArrayRef<RecipePointer> known) {
  Ingredients ingredients;
  for (size_t bit = 0; bit < tensors.size(); ++bit) {
    const at::Tensor& tensor = tensors[bit];
    if (RecipePointer recipe = find_recipe(known, tensor)) {
      ingredients.push_back(Ingredient::recomputed(std::move(recipe), tensor, /*is_reader=*/false));
      continue;
    }
    // With a copy, a later write has no effect, even one that leaves no trace.
    const bool is_kept = holding.kept >> bit & 1;
    const bool copies = holding.exposed >> bit & 1 &&
                        (!is_kept || is_trainable(tensor) || tensor.numel() <= numel / 8);
    if (tensor.is_inference() && !copies) return std::nullopt;
    ingredients.push_back(Ingredient::held(copies ? twin_of(tensor) : tensor));
  }
  return ingredients;
}

RecipePointer make_recipe(const at::Tensor& result, Ingredients ingredients, Replay replay,
                          std::shared_ptr<const Steps> steps) {
  auto compute = [replay = std::move(replay), steps = std::move(steps),
                  order = memory_order(result)](at::TensorList tensors) {
    const PlannedChain chain{steps->chain, steps->encoded(), tensors.slice(1)};
    // A leaf may have been given other `.data`, or have had its storage freed.
    at::Tensor input = tensors[0];
    check_chain("fused_postops", chain.steps, input, chain.operands);
    const auto numbers_elements = [&](const Step& step) {
      return step.operand != kNone && is_mask_bits(step, chain.operands[step.operand]);
    };
    if (std::any_of(chain.steps.begin(), chain.steps.end(), numbers_elements) &&
        input.dim() == int64_t(order.size()) && fresh_order(input) != order) {
      input = fresh_in_order(input.sym_sizes(), 0, order, input.options()).copy_(input);
    }
    return replay ? replay(input, chain) : run_planned(chain, input);
  };
  return std::make_shared<Recipe>(result, std::move(compute), std::move(ingredients));
}

}  // namespace postops
