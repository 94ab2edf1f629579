// PyTorch's operators, with the same results and less kept for backward. Each is the operator
// itself wherever no recipe may be saved.
#pragma once

#include "call/call_recipe.h"

namespace postops {

// It keeps each window's choice in a byte, or on a GPU in 2 or 4, and not its input.
at::Tensor lean_max_pool2d(const at::Tensor& input, at::IntArrayRef kernel, at::IntArrayRef stride,
                           at::IntArrayRef padding, bool ceil_mode);

// With dropout on the CPU, it keeps the softmax and a bit for each element, of three float
// matrices.
at::Tensor lean_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                          const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
                          std::optional<double> scale, bool enable_gqa);

struct CopyKind {
  at::ScalarType dtype;
  bool is_contiguous;
  bool is_shared;  // Several operators would each make it.
};

// The copy that an operator would make of its argument, and keep: in another dtype, contiguous, or
// on the CPU of a boolean mask as the numbers that attention adds. Where it gets no recipe and is
// not shared, this gives the argument, and the operator makes its own copy.
std::pair<at::Tensor, RecipePointer> copy_with_recipe(const at::Tensor& tensor,
                                                      const CopyKind& kind,
                                                      const std::optional<Holding>& holding,
                                                      c10::ArrayRef<RecipePointer> known);

}  // namespace postops
