#include "recompute/saving.h"

#include <ATen/core/grad_mode.h>

#include "compat/internals.h"
#include "compat/python_side.h"

namespace postops {
namespace {

thread_local const SavingRecipes* innermost = nullptr;

}  // namespace

bool may_save_recipes() {
  return at::GradMode::is_enabled() &&
         (SavingRecipes::is_active() || saved_tensor_hooks_are_free());
}

SavingRecipes::SavingRecipes(c10::ArrayRef<RecipePointer> recipes) : recipes_(recipes) {
  if (!recipes.empty()) begin();
}
SavingRecipes::SavingRecipes(const Packer* packer) : packer_(packer) { begin(); }
SavingRecipes::SavingRecipes(const Watcher* watcher) : watcher_(watcher) { begin(); }

void SavingRecipes::begin() {
  if (!may_save_recipes()) return;
  outer_ = std::exchange(innermost, this);
  if (!outer_) python_side->push_recipe_hooks();
  hook_count_ = saved_tensor_hook_count();
}

SavingRecipes::~SavingRecipes() {
  if (hook_count_ == 0) return;
  innermost = outer_;
  if (!outer_) pop_saved_tensor_hooks();
}

// A checkpoint may have put its own hooks over ours.
bool SavingRecipes::is_active() {
  return innermost && innermost->hook_count_ == saved_tensor_hook_count();
}

bool SavingRecipes::is_watched() { return watcher(); }

const SavingRecipes::Watcher* SavingRecipes::watcher() {
  const SavingRecipes* saving = innermost;
  while (saving && !saving->watcher_) saving = saving->outer_;
  return saving ? saving->watcher_ : nullptr;
}

Ingredient SavingRecipes::choose(const at::Tensor& tensor) {
  for (const SavingRecipes* saving = innermost; saving; saving = saving->outer_) {
    if (auto packed = saving->packer_ ? (*saving->packer_)(tensor) : std::nullopt) return *packed;
    for (const RecipePointer& recipe : saving->recipes_) {
      if (recipe->is_blank_for(tensor)) return Ingredient::without_values(tensor);
    }
    if (RecipePointer recipe = find_recipe(saving->recipes_, tensor)) {
      return Ingredient::recomputed(std::move(recipe), tensor, /*is_reader=*/true);
    }
  }
  return Ingredient::held(tensor);
}

Ingredient SavingRecipes::pack(const at::Tensor& tensor) {
  Ingredient ingredient = choose(tensor);
  if (const Watcher* watch = watcher()) (*watch)(ingredient);
  return ingredient;
}

void SavingRecipes::show_to_watcher(const at::Tensor& tensor) {
  if (const Watcher* watch = watcher()) (*watch)(Ingredient::held(tensor));
}

HooksSetAside::HooksSetAside(bool is_wanted) {
  if (is_wanted && SavingRecipes::is_active() && !SavingRecipes::is_watched()) {
    earlier_ = set_saved_tensor_hooks_aside(true);
  }
}

HooksSetAside::~HooksSetAside() {
  if (earlier_) set_saved_tensor_hooks_aside(*earlier_);
}

}  // namespace postops
