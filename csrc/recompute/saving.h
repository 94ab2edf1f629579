// Makes autograd's nodes store recipes in the place of their results.
#pragma once

#include "recompute/recipe.h"

namespace postops {

// Whether autograd is recording, and free to use our hooks. The user's own hooks come first.
bool may_save_recipes();

// It holds for the nodes that this thread makes while it lives. Its argument must outlive it.
class C10_EXPORT SavingRecipes {
 public:
  // It gives what a node is to store for a tensor, or nothing to leave that to the others.
  using Packer = c10::function_ref<std::optional<Ingredient>(const at::Tensor&)>;
  using Watcher = c10::function_ref<void(const Ingredient&)>;

  explicit SavingRecipes(c10::ArrayRef<RecipePointer> recipes);
  explicit SavingRecipes(const Packer* packer);
  explicit SavingRecipes(const Watcher* watcher);  // It sees all that nodes store.
  ~SavingRecipes();
  SavingRecipes(const SavingRecipes&) = delete;

  // Whether the thread's saved-tensor hooks are ours, which give each tensor back as it was.
  static bool is_active();
  static bool is_watched();

  // What a node stores for a tensor that it saves.
  static Ingredient pack(const at::Tensor& tensor);
  // For a tensor that a node holds by other means.
  static void show_to_watcher(const at::Tensor& tensor);

 private:
  void begin();
  static Ingredient choose(const at::Tensor& tensor);
  static const Watcher* watcher();

  c10::ArrayRef<RecipePointer> recipes_;
  const Packer* packer_ = nullptr;
  const Watcher* watcher_ = nullptr;
  const SavingRecipes* outer_ = nullptr;
  size_t hook_count_ = 0;  // with our hooks as the last, or 0 where this does nothing
};

// While it lives, nodes save their tensors without our hooks, if `is_wanted` and nobody watches.
class HooksSetAside {
 public:
  explicit HooksSetAside(bool is_wanted);
  ~HooksSetAside();
  HooksSetAside(const HooksSetAside&) = delete;

 private:
  std::optional<bool> earlier_;
};

}  // namespace postops
