// What the core has to ask of Python. The bindings answer, so the core links no Python.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops {

// internals.h explains the functions of the same names.
struct PythonSide {
  bool (*is_stand_in)(const at::Tensor& tensor);
  std::optional<int64_t> (*size_hint)(const c10::SymInt& size);
  bool (*in_selective_checkpoint)();
  bool (*saved_tensors_may_change)();
  // It pushes saved-tensor hooks that call `SavingRecipes`. PyTorch takes only Python's callables.
  void (*push_recipe_hooks)();
};

// Null in a program that has not loaded the bindings.
C10_EXPORT extern const PythonSide* python_side;

}  // namespace postops
