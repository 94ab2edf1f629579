// A linear layer and its loss, a chunk of rows at a time, so that the logits never exist.
#pragma once

#include "ops/chain/chain.h"
#include "ops/loss/criterion.h"

namespace postops {

// The tensors that may have a gradient, in their order. The chain's operands follow.
enum LinearLossTensor { kInput, kLinearWeight, kLinearBias, kFirstLossOperand };

struct LinearLoss {
  // The input has the shape [rows, features], and the bias may be undefined.
  std::vector<at::Tensor> tensors;
  at::ScalarType dtype;  // of the product
  Encoded chain;         // from chain_for_blocks()
  Criterion criterion;
  bool may_use_own_products = true;

  at::TensorList operands() const { return at::TensorList(tensors).slice(kFirstLossOperand); }
};

// Returns the loss, and then a gradient for each tensor whose bit in `wanted` is set. Those have
// the computed type. `grad` is the loss's own gradient, and is undefined if none is wanted.
std::vector<at::Tensor> run_in_chunks(const LinearLoss& loss, const at::Tensor& grad,
                                      int64_t wanted);

// Whether making the logits again in backward takes less time than the chunks save over eager.
bool second_product_pays(const LinearLoss& loss);

// The results of run_in_chunks() without their values. Sizes may be symbolic.
std::vector<at::Tensor> results_of_chunks(const LinearLoss& loss, int64_t wanted);

}  // namespace postops
