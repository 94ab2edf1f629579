// What a rewritten graph calls in the place of a loss and of the nodes that lead to it.
// Each function gives an undefined tensor, with nothing computed, where it would not gain.
#pragma once

#include "ops/loss/logits_node.h"

namespace postops {

struct C10_EXPORT LossCall {
  Encoded chain;  // It ends with a cast, unless it is empty.
  at::TensorList operands;
  at::ScalarType logits_dtype;  // as the graph promised
  Criterion criterion;          // Its target may have any shape.
  // For each target, the row of the logits that it judges. Undefined where they match one to one.
  at::Tensor rows;

  at::Tensor of_logits(const at::Tensor& logits, int64_t class_dim, LogitsOrigin origin) const;
  // If the user `wants_no_logits`, backward may make them again even where that takes longer.
  at::Tensor of_product(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                        bool may_use_own_products, bool wants_no_logits) const;
};

// Whether logits of this size earn back the operators that handle each row's numbers.
C10_EXPORT bool loss_pays(int64_t rows, int64_t classes, at::ScalarType dtype, at::Device device,
                          bool has_statistics);

}  // namespace postops
