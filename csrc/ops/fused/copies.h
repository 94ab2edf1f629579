// The copies that operators make of their arguments, with recipes so that backward need not keep
// them.
#pragma once

#include "ops/fused/call_recipe.h"

namespace postops {

struct CopyKind {
  at::ScalarType dtype;
  bool is_contiguous;
  bool is_shared;  // Several operators would each make it.
};

// The copy that an operator would make of its argument, and keep: in another dtype, contiguous, or
// on the CPU of a boolean mask as the numbers that attention adds. Where it gets no recipe and is
// not shared, this gives the argument, and the operator makes its own copy. `exposed` is as in
// Holding, and absent if the copy is to get no recipe.
C10_EXPORT std::pair<at::Tensor, RecipePointer> copy_with_recipe(
    const at::Tensor& tensor, const CopyKind& kind, std::optional<TensorBits> exposed,
    c10::ArrayRef<RecipePointer> known);

}  // namespace postops
