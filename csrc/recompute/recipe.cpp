#include "recompute/recipe.h"

#include <ATen/core/grad_mode.h>

#include <ATen/ops/empty_strided.h>

#include "base/tensor_checks.h"
#include "compat/internals.h"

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

Ingredient Ingredient::without_values(const at::Tensor& tensor) {
  Ingredient ingredient;
  ingredient.extent_.emplace(tensor);
  ingredient.blank_.emplace(
      Blank{tensor.options(), tensor.storage().getWeakStorageImpl(), storage_bytes_needed(tensor)});
  return ingredient;
}

at::Tensor Ingredient::get() const {
  if (blank_) {
    // If others have kept the tensor alive, its memory serves.
    const auto storage = blank_->storage.lock();
    if (!storage || storage->nbytes() < blank_->bytes) {
      return at::empty_strided(extent_->sizes, extent_->strides, blank_->options);
    }
    return at::empty_strided({0}, {1}, blank_->options)
        .set_(at::Storage(storage), extent_->offset, extent_->sizes, extent_->strides);
  }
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

void Ingredient::visit(c10::function_ref<void(const at::Tensor&)> held,
                       c10::function_ref<void(const Recipe&)> recomputed) const {
  if (tensor_.defined()) held(tensor_);
  if (!recipe_) return;
  recomputed(*recipe_);
  for (const Ingredient& ingredient : recipe_->ingredients_) ingredient.visit(held, recomputed);
}

Recipe::Recipe(const at::Tensor& result, Compute compute, Ingredients ingredients)
    : storage_(result.storage().getWeakStorageImpl()),
      bytes_(result.storage().nbytes()),
      dtype_(result.scalar_type()),
      version_(version_of(result)),
      extent_(result),
      compute_(std::move(compute)),
      ingredients_(std::move(ingredients)) {}

RecipePointer Recipe::blank(const at::Tensor& alias) {
  const auto recipe = std::make_shared<Recipe>(alias, nullptr, Ingredients());
  recipe->forget_result();
  recipe->alias_ = alias;
  return recipe;
}

std::pair<const void*, size_t> Recipe::result_storage() const {
  return {address_of(storage_), bytes_};
}

bool Recipe::makes(const at::Tensor& tensor) const {
  return has_own_memory(tensor) && tensor.has_storage() && is_storage_of(storage_, tensor) &&
         tensor.scalar_type() == dtype_ && version_of(tensor) == version_;
}

at::Tensor Recipe::value(bool for_reader) {
  const std::lock_guard lock(mutex_);
  at::Tensor value = value_.defined() ? value_ : compute();
  if (!graph_is_retained()) {
    // Each holder of the recipe lets go of it once it has had the value.
    ingredients_.clear();
    return value_ = value;
  }
  waiting_ -= for_reader;
  // With `create_graph=True`, a later backward comes through the same nodes.
  value_ =
      waiting_ > 0 || at::GradMode::is_enabled() || ingredients_.empty() ? value : at::Tensor();
  if (waiting_ == 0) waiting_ = readers_;
  return value;
}

at::Tensor Recipe::compute() const {
  const at::NoGradGuard no_grad;
  const NoAutocast no_autocast;
  c10::SmallVector<at::Tensor, 5> tensors;
  for (const Ingredient& ingredient : ingredients_) {
    tensors.push_back(ingredient.get());
    check_backed("torch_postops", tensors.back());
  }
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

}  // namespace postops
