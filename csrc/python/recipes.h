// The entries of torch_postops._C that make recipes and hand them to PyTorch's operators.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "recompute/recipe.h"

namespace postops {

// Capsules, since pybind11's own conversions would cost a small call a fifth of its time.
template <class T>
struct Boxed {
  static inline const char* const kName = typeid(T).name();

  static pybind11::object of(T value) {
    return pybind11::capsule(
        new T(std::move(value)), kName,
        +[](PyObject* capsule) { delete static_cast<T*>(PyCapsule_GetPointer(capsule, kName)); });
  }

  static T& in(PyObject* capsule) {
    void* pointer = PyCapsule_GetPointer(capsule, kName);
    if (!pointer) throw pybind11::error_already_set();
    return *static_cast<T*>(pointer);
  }
};

using Recipes = c10::SmallVector<RecipePointer, 4>;

// In a graph, a result that has no recipe after all has None for one.
void append_recipe(PyObject* recipe, Recipes& recipes);

// The pair of the two. It takes over the reference to `result`, which may be null after an error.
PyObject* with_recipe(PyObject* result, RecipePointer recipe);

void add_recipe_entries(pybind11::module_& module);

}  // namespace postops
