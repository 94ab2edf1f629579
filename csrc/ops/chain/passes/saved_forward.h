#pragma once

#include "ops/chain/passes/geometry.h"
#include "ops/chain/passes/save_plan.h"

namespace postops {

// One forward pass, as backward finds it.
struct SavedForward {
  Chain chain;
  SavePlan plan;
  Geometry geometry;
  std::vector<at::Tensor> saved;
  // A saved tensor that nobody will read again, and that is laid out like the input's gradient.
  at::Tensor spare = {};
  int64_t first_mask_bit = 0;  // The masks of a slice may start inside a byte.

  // From a private operator's arguments, which may be anything.
  static SavedForward checked(const at::Tensor& grad, Encoded encoded, at::TensorList saved,
                              int64_t criteria, at::IntArrayRef geometry, Wanted wanted);

  // Refuses tensors that do not fit the plan and `grad`. Saved-tensor hooks may hand back anything.
  void check(const at::Tensor& grad) const;
};

}  // namespace postops
