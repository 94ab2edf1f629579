#pragma once

#include "plan/geometry.h"
#include "plan/save_plan.h"

namespace postops {

// One forward pass, as backward finds it.
struct SavedForward {
  Chain chain;
  SavePlan plan;
  Geometry geometry;
  std::vector<at::Tensor> saved;

  // Refuses tensors that do not fit the plan and `grad`. Saved-tensor hooks may hand back anything.
  void check(const at::Tensor& grad) const;
};

}  // namespace postops
