// Makes the recipe for a result. Whether it is worth its memory is decided for the whole graph, in
// Python.
#pragma once

#include "base/tensor_checks.h"
#include "compat/internals.h"
#include "ops/chain/passes/private_calls.h"
#include "ops/fused/call_plan.h"
#include "ops/fused/head.h"
#include "recompute/recipe.h"

namespace postops {

// A dispatch mode must see just the operators that eager PyTorch would run.
inline bool recipes_can_read(const at::Tensor& tensor) {
  return is_ordinary(tensor) && is_strided(tensor) && !operators_are_watched();
}

// Whether to make a recipe for a tensor of this size.
C10_EXPORT bool is_worth_a_recipe(int64_t bytes);
inline bool is_worth_a_recipe(const at::Tensor& tensor) {
  return is_worth_a_recipe(int64_t(tensor.nbytes()));
}

// Sets of a recipe's tensors, in which bit i is the i-th.
struct Holding {
  TensorBits kept;     // for backward, with or without the recipe
  TensorBits exposed;  // as in Rules
};

// What the recipe for a result of `numel` elements holds, or nothing if it cannot hold a tensor.
// `known` has the recipes of the tensors.
C10_EXPORT std::optional<Ingredients> gather_ingredients(at::TensorList tensors, Holding holding,
                                                         int64_t numel,
                                                         c10::ArrayRef<RecipePointer> known);

// `replay` may be null, and the ingredients are then the chain's own input and operands.
RecipePointer make_recipe(const at::Tensor& result, Ingredients ingredients, Replay replay,
                          std::shared_ptr<const Steps> steps);

}  // namespace postops
