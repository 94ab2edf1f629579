// Makes the recipe for a fused call's result, if that holds little besides what is kept anyway.
#pragma once

#include "call/call_plan.h"
#include "head/head.h"
#include "recipe/recipe.h"

namespace postops {

// Whether to make a recipe for a tensor like this one.
bool is_worth_a_recipe(const at::Tensor& tensor);

// What the recipe would hold, or nothing where that is too much. Call this before the chain runs,
// since that may overwrite its input. `known` has the recipes of the call's arguments.
std::optional<Ingredients> gather_ingredients(const at::Tensor& input, at::TensorList operands,
                                              TensorBits kept, TensorBits exposed,
                                              size_t head_bytes,
                                              c10::ArrayRef<RecipePointer> known);

// `replay` may be null, and the ingredients are then the chain's own input and operands.
RecipePointer make_recipe(const at::Tensor& result, Ingredients ingredients, Head::Replay replay,
                          std::shared_ptr<const Steps> steps);

}  // namespace postops
