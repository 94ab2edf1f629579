#include "ops/fused/copies.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

#include "compat/autograd_internals.h"
#include "ops/chain/autograd/twin.h"

namespace postops {

namespace {

// A boolean mask as the numbers that attention adds.
at::Tensor additive_mask(const at::Tensor& mask, at::ScalarType dtype) {
  const at::TensorOptions options = mask.options().dtype(dtype);
  return at::where(mask, at::scalar_tensor(0, options), at::scalar_tensor(-INFINITY, options));
}

}  // namespace

std::pair<at::Tensor, RecipePointer> copy_with_recipe(const at::Tensor& tensor,
                                                      const CopyKind& kind,
                                                      std::optional<TensorBits> exposed,
                                                      c10::ArrayRef<RecipePointer> known) {
  const bool copies =
      tensor.scalar_type() != kind.dtype || (kind.is_contiguous && !tensor.is_contiguous());
  if (!copies || !recipes_can_read(tensor) || is_trainable(tensor)) return {tensor, nullptr};
  // On a GPU, the number that hides a score depends on the kernel that attention chooses.
  if (tensor.scalar_type() == at::kBool && on_gpu(tensor.device())) return {tensor, nullptr};
  std::optional<Ingredients> ingredients;
  if (exposed && is_worth_a_recipe(tensor.numel() * c10::elementSize(kind.dtype))) {
    // Like the view that PyTorch keeps of a weight, an alias ignores an assignment to `.data`.
    ingredients = gather_ingredients(alias_of(tensor), {0, *exposed}, tensor.numel(), known);
  }
  if (!ingredients && !kind.is_shared) return {tensor, nullptr};
  const auto copy = [kind](at::TensorList tensors) {
    const BelowAutograd below;
    if (tensors[0].scalar_type() == at::kBool) return additive_mask(tensors[0], kind.dtype);
    const auto format =
        kind.is_contiguous ? at::MemoryFormat::Contiguous : at::MemoryFormat::Preserve;
    return tensors[0].to(kind.dtype, /*non_blocking=*/false, /*copy=*/true, format);
  };
  // As a twin, it has autograd cast each reader's gradient back before adding them.
  const at::Tensor result = copy(tensor);
  if (needs_grad(tensor, {})) share_place_in_graph(result, tensor);
  if (!ingredients) return {result, nullptr};
  return {result, std::make_shared<Recipe>(result, copy, std::move(*ingredients))};
}

}  // namespace postops
