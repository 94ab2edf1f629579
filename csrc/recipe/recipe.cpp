#include "recipe/recipe.h"

#include <ATen/core/grad_mode.h>

#include "pytorch/internals.h"

namespace postops {

Ingredient Ingredient::held(const at::Tensor& tensor) {
  Ingredient ingredient;
  // Holding a node's own result would form a cycle. Keep a leaf itself, since FSDP may replace its
  // storage before backward.
  ingredient.tensor_ = tensor.is_leaf() ? tensor : without_graph(tensor);
  ingredient.version_ = version_of(tensor);
  return ingredient;
}

Ingredient Ingredient::recomputed(RecipePointer recipe, const at::Tensor& view, bool is_reader) {
  recipe->readers_ += is_reader, recipe->waiting_ += is_reader;
  Ingredient ingredient;
  ingredient.recipe_ = std::move(recipe);
  ingredient.extent_.emplace(view);
  ingredient.is_reader_ = is_reader;
  return ingredient;
}

at::Tensor Ingredient::get() const {
  if (!recipe_) {
    TORCH_CHECK(version_of(tensor_) == version_,
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation: [",
                tensor_.toString(), " ", tensor_.sizes(), "] is at version ", version_of(tensor_),
                "; expected version ", version_, " instead");
    return tensor_;
  }
  at::Tensor value = recipe_->value(is_reader_);
  if (extent_->is_that_of(value)) return value;
  const BelowAutograd below;
  return value.as_strided(extent_->sizes, extent_->strides, extent_->offset);
}

int Ingredient::depth() const { return recipe_ ? recipe_->depth() : 0; }

Recipe::Recipe(const at::Tensor& result, Compute compute, Ingredients ingredients)
    : storage_(result.storage().getWeakStorageImpl()),
      dtype_(result.scalar_type()),
      version_(version_of(result)),
      extent_(result),
      compute_(std::move(compute)),
      ingredients_(std::move(ingredients)) {
  for (const Ingredient& ingredient : ingredients_)
    depth_ = std::max(depth_, 1 + ingredient.depth());
}

bool Recipe::makes(const at::Tensor& tensor) const {
  return has_own_memory(tensor) && tensor.has_storage() && is_storage_of(storage_, tensor) &&
         tensor.scalar_type() == dtype_ && version_of(tensor) == version_;
}

at::Tensor Recipe::value(bool for_reader) {
  const std::lock_guard lock(mutex_);
  at::Tensor value = value_.defined() ? value_ : compute();
  waiting_ -= for_reader;
  // With `create_graph=True`, a later backward comes through the same nodes.
  value_ = waiting_ > 0 || at::GradMode::is_enabled() ? value : at::Tensor();
  if (waiting_ == 0) waiting_ = readers_;
  return value;
}

at::Tensor Recipe::compute() const {
  const at::NoGradGuard no_grad;
  const NoAutocast no_autocast;
  c10::SmallVector<at::Tensor, 5> tensors;
  for (const Ingredient& ingredient : ingredients_) tensors.push_back(ingredient.get());
  const at::Tensor value = compute_(tensors);
  if (extent_.is_that_of(value) && value.scalar_type() == dtype_) return value;
  // The program has given a leaf other `.data`.
  TORCH_CHECK(
      value.sizes() == extent_.sizes && value.scalar_type() == dtype_,
      "torch_postops: a tensor that backward needs has changed its shape or dtype since forward");
  const int64_t length = extent_.offset + value.numel();
  return value.new_empty({length})
      .as_strided(extent_.sizes, extent_.strides, extent_.offset)
      .copy_(value);
}

RecipePointer find_recipe(c10::ArrayRef<RecipePointer> recipes, const at::Tensor& tensor) {
  for (const RecipePointer& recipe : recipes) {
    if (recipe->makes(tensor)) return recipe;
  }
  return nullptr;
}

std::pair<at::Tensor, RecipePointer> cast_with_recipe(const at::Tensor& tensor,
                                                      at::ScalarType dtype,
                                                      const RecipePointer& recipe) {
  const at::Tensor result = tensor.to(dtype);
  if (!recipe || !recipe->makes(tensor)) return {result, nullptr};
  if (result.is_same(tensor)) return {result, recipe};
  const auto cast = [dtype](at::TensorList tensors) { return tensors[0].to(dtype); };
  Ingredients ingredients{Ingredient::recomputed(recipe, tensor, /*is_reader=*/true)};
  return {result, std::make_shared<Recipe>(result, cast, std::move(ingredients))};
}

}  // namespace postops
