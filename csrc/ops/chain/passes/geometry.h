#pragma once

#include "ops/chain/chain.h"

namespace postops {

// What backward must know of forward's tensors, which it may not have.
struct Geometry {
  struct Operand {
    Placement placement;
    at::ScalarType dtype;
  };
  at::DimVector order;  // of the result, by which the masks are numbered
  c10::SmallVector<Operand, kMaxPassOperands> operands;
  // Only for a chain that ends with a cast. Any other's input has the result's dtype.
  std::optional<at::ScalarType> input_dtype = {};

  static Geometry of(const Chain& chain, const at::Tensor& input, const at::Tensor& result,
                     at::TensorList operands);
  // Refuses integers that describe no tensors of this rank.
  static Geometry unpack(at::IntArrayRef packed, int64_t rank);
  using Packed = c10::SmallVector<int64_t, 24>;
  Packed pack() const;
  c10::SymDimVector shape_of(int operand, c10::SymIntArrayRef input_sizes) const;
};

}  // namespace postops
