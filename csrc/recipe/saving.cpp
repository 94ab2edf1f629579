#include "recipe/saving.h"

#include <ATen/core/grad_mode.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "pytorch/internals.h"

namespace postops {
namespace {

thread_local const SavingRecipes* innermost = nullptr;

// PyTorch's stack of hooks takes Python callables only. These two run no Python code.

constexpr const char* kIngredient = "torch_postops.Ingredient";

Ingredient* ingredient_in(PyObject* capsule) {
  return static_cast<Ingredient*>(PyCapsule_GetPointer(capsule, kIngredient));
}

PyObject* pack_hook(PyObject*, PyObject* tensor) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(THPVariable_Check(tensor), "only a tensor can be saved");
  return PyCapsule_New(new Ingredient(SavingRecipes::pack(THPVariable_Unpack(tensor))), kIngredient,
                       [](PyObject* capsule) { delete ingredient_in(capsule); });
  END_HANDLE_TH_ERRORS
}

PyObject* unpack_hook(PyObject*, PyObject* capsule) {
  HANDLE_TH_ERRORS
  const Ingredient* ingredient = ingredient_in(capsule);
  if (!ingredient) return nullptr;
  at::Tensor tensor;
  {
    std::optional<pybind11::gil_scoped_release> no_gil;
    if (ingredient->depth() > 0) no_gil.emplace();
    tensor = ingredient->get();
  }
  return THPVariable_Wrap(std::move(tensor));
  END_HANDLE_TH_ERRORS
}

void push_hooks() {
  const pybind11::gil_scoped_acquire gil;
  static PyMethodDef definitions[] = {{"pack_recipe", pack_hook, METH_O, nullptr},
                                      {"unpack_recipe", unpack_hook, METH_O, nullptr}};
  static PyObject* const pack = PyCFunction_New(&definitions[0], nullptr);
  static PyObject* const unpack = PyCFunction_New(&definitions[1], nullptr);
  push_saved_tensor_hooks(pack, unpack);
}

}  // namespace

bool may_save_recipes() {
  return at::GradMode::is_enabled() && (innermost || saved_tensor_hooks_are_free());
}

SavingRecipes::SavingRecipes(c10::ArrayRef<RecipePointer> recipes) : outer_(innermost) {
  if (recipes.empty() || !may_save_recipes()) return;
  if (!outer_) push_hooks();
  recipes_ = recipes;
  innermost = this;
}

SavingRecipes::~SavingRecipes() {
  if (recipes_.empty()) return;
  innermost = outer_;
  if (!outer_) pop_saved_tensor_hooks();
}

bool SavingRecipes::is_active() { return innermost; }

Ingredient SavingRecipes::pack(const at::Tensor& tensor) {
  for (const SavingRecipes* saving = innermost; saving; saving = saving->outer_) {
    if (RecipePointer recipe = find_recipe(saving->recipes_, tensor)) {
      return Ingredient::recomputed(std::move(recipe), tensor, /*is_reader=*/true);
    }
  }
  return Ingredient::held(tensor);
}

}  // namespace postops
