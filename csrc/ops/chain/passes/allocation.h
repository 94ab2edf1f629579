// Allocates what a pass writes. Sizes may be symbolic.
#pragma once

#include "ops/chain/chain.h"

namespace postops {

// A tensor's dimensions from the outermost in memory to the innermost.
at::DimVector memory_order(const at::Tensor& tensor);

// Whether numbering its elements by `order` gives their offsets.
bool is_dense_in_order(const at::Tensor& tensor, at::IntArrayRef order);

// Laid out as by `empty_like`.
at::Tensor fresh_like(const at::Tensor& tensor, std::optional<at::ScalarType> dtype = {});

inline at::Tensor fresh_result(const Chain& chain, const at::Tensor& input) {
  return fresh_like(input, Dtypes(chain, input.scalar_type()).result);
}

// The memory order of fresh_like(tensor).
at::DimVector fresh_order(const at::Tensor& tensor);

// Dense, with its dimensions in a result's `order`. Its first lies along the result's `first_dim`.
at::Tensor fresh_in_order(c10::SymIntArrayRef shape, int64_t first_dim, at::IntArrayRef order,
                          const at::TensorOptions& options);

// The shape of the masks, with one bit for each of the tensor's elements in each plane.
inline std::array<c10::SymInt, 2> masks_shape(int planes, const at::Tensor& tensor) {
  return {planes, (tensor.sym_numel() + 7) / 8};
}

}  // namespace postops
