// Makes autograd's nodes store recipes in the place of their results.
#pragma once

#include "recipe/recipe.h"

namespace postops {

// Whether autograd is recording, and free to use our hooks. The user's own hooks come first.
bool may_save_recipes();

// It holds for the nodes that this thread makes while it lives. The recipes must outlive it.
class SavingRecipes {
 public:
  explicit SavingRecipes(c10::ArrayRef<RecipePointer> recipes);
  ~SavingRecipes();
  SavingRecipes(const SavingRecipes&) = delete;

  // Whether the thread's saved-tensor hooks are ours, which give each tensor back as it was.
  static bool is_active();

  // What a node stores for a tensor that it saves.
  static Ingredient pack(const at::Tensor& tensor);

 private:
  c10::ArrayRef<RecipePointer> recipes_;  // empty where this does nothing
  const SavingRecipes* outer_;
};

}  // namespace postops
