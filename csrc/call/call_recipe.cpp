#include "call/call_recipe.h"

#include "autograd/twin.h"
#include "chain/checks.h"
#include "recipe/saving.h"

namespace postops {
namespace {

// A recipe may read a result that has a recipe, but no further. So a residual stream keeps every
// third block's result, and no recomputation runs through the whole network.
constexpr int kMaxDepth = 2;

}  // namespace

bool is_worth_a_recipe(const at::Tensor& tensor) {
  return int64_t(tensor.nbytes()) >= switches.least_recipe_bytes && may_save_recipes();
}

std::optional<Ingredients> gather_ingredients(const at::Tensor& input, at::TensorList operands,
                                              TensorBits kept, TensorBits exposed,
                                              size_t head_bytes,
                                              c10::ArrayRef<RecipePointer> known) {
  const auto tensor_at = [&](size_t bit) -> const at::Tensor& {
    return bit ? operands[bit - 1] : input;
  };
  size_t own_bytes = head_bytes;
  TensorBits copied = 0;
  for (size_t bit = 0; bit <= operands.size(); ++bit) {
    const at::Tensor& tensor = tensor_at(bit);
    if (const RecipePointer recipe = find_recipe(known, tensor)) {
      if (recipe->depth() >= kMaxDepth) return std::nullopt;
      continue;
    }
    // With a copy, a later write has no effect, even one that leaves no trace.
    const bool is_kept = kept >> bit & 1;
    const bool copies =
        exposed >> bit & 1 && (!is_kept || is_trainable(tensor) || is_small_beside(tensor, input));
    if (tensor.is_inference() && !copies) return std::nullopt;
    if (copies || !is_kept) own_bytes += tensor.nbytes();
    copied |= TensorBits(copies) << bit;
  }
  if (own_bytes > input.nbytes() / 2) return std::nullopt;

  Ingredients ingredients;
  for (size_t bit = 0; bit <= operands.size(); ++bit) {
    const at::Tensor& tensor = tensor_at(bit);
    RecipePointer recipe = find_recipe(known, tensor);
    ingredients.push_back(
        recipe ? Ingredient::recomputed(std::move(recipe), tensor, /*is_reader=*/false)
               : Ingredient::held(copied >> bit & 1 ? twin_of(tensor) : tensor));
  }
  return ingredients;
}

RecipePointer make_recipe(const at::Tensor& result, Ingredients ingredients, Head::Replay replay,
                          std::shared_ptr<const Steps> steps) {
  auto compute = [replay = std::move(replay), steps = std::move(steps)](at::TensorList tensors) {
    const PlannedChain chain{steps->chain, steps->encoded(), tensors.slice(1)};
    // A leaf may have been given other `.data`, or have had its storage freed.
    check_chain("fused_postops", chain.steps, tensors[0], chain.operands);
    return replay ? replay(tensors[0], chain) : run_planned(chain, tensors[0]);
  };
  return std::make_shared<Recipe>(result, std::move(compute), std::move(ingredients));
}

}  // namespace postops
