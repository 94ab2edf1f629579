#include "plan/saved_forward.h"

#include "chain/checks.h"
#include "plan/allocation.h"

namespace postops {
namespace {

void check_one(const at::Tensor& saved, c10::SymIntArrayRef shape, at::ScalarType dtype,
               at::Device device) {
  TORCH_CHECK_VALUE(saved.layout() == at::kStrided && saved.sym_sizes() == shape &&
                        saved.scalar_type() == dtype && saved.device() == device,
                    "_backward: a saved tensor must be ", dtype, " of shape ", shape, " on ",
                    device, ", got ", saved.scalar_type(), " of shape ", saved.sym_sizes(), " on ",
                    saved.device(),
                    "; an unpack hook must restore the dtype, shape and device that were packed");
  check_backed("_backward", saved);
}

}  // namespace

void SavedForward::check(const at::Tensor& grad) const {
  TORCH_CHECK_VALUE(saved.size() == plan.saved_count(), "_backward: the chain saves ",
                    plan.saved_count(), " tensors, got ", saved.size());
  if (plan.mask_planes > 0) {
    check_one(saved[0], masks_shape(plan.mask_planes, grad), at::kByte, grad.device());
  }
  for (size_t i = 0; i < plan.snapshots.size(); ++i) {
    check_one(saved[plan.saved_snapshot(i)], grad.sym_sizes(), grad.scalar_type(), grad.device());
  }
  for (const int i : plan.operands) {
    const at::Tensor& operand = saved[*plan.saved_operand(i)];
    const bool is_cpu_scalar = operand.is_cpu() && operand.dim() == 0;
    check_one(operand, geometry.shape_of(i, grad.sym_sizes()), geometry.operands[i].dtype,
              is_cpu_scalar ? operand.device() : grad.device());
  }
}

}  // namespace postops
