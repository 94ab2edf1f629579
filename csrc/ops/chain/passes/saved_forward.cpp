#include "ops/chain/passes/saved_forward.h"

#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"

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

SavedForward SavedForward::checked(const at::Tensor& grad, Encoded encoded, at::TensorList saved,
                                   int64_t packed_criteria, at::IntArrayRef packed_geometry,
                                   Wanted wanted) {
  check_input("_backward", grad);
  TORCH_CHECK_TYPE(grad.is_floating_point(), "_backward: the gradient must be floating, got ",
                   grad.scalar_type());
  const Geometry geometry = Geometry::unpack(packed_geometry, grad.dim());
  const Chain steps = decode_one_pass(encoded, geometry.operands.size());
  const SaveCriteria criteria = SaveCriteria::unpack(packed_criteria);
  TORCH_CHECK_VALUE(!(wanted.bits & ~criteria.wanted.bits),
                    "_backward: forward recorded gradients ", criteria.wanted.bits, ", got ",
                    wanted.bits);
  const at::ScalarType input = geometry.input_dtype.value_or(grad.scalar_type());
  TORCH_CHECK_VALUE(!dequantizes(steps) && geometry.input_dtype.has_value() == gives_dtype(steps) &&
                        Dtypes(steps, input).result == grad.scalar_type(),
                    "_backward: the chain must take a floating input to the gradient's dtype, ",
                    grad.scalar_type());
  for (const Step& step : steps) {
    TORCH_CHECK_VALUE(!wanted.operand(step.operand) ||
                          (!step.traits().takes_mask && step.traits().role == Role::none &&
                           is_floating(geometry.operands[step.operand].dtype)),
                      "_backward: a mask, a scale or a zero point has no gradient");
  }
  SavedForward forward{steps, SavePlan(steps, criteria), geometry, saved.vec()};
  forward.check(grad);
  return forward;
}

void SavedForward::check(const at::Tensor& grad) const {
  TORCH_CHECK_VALUE(saved.size() == plan.saved_count(), "_backward: the chain saves ",
                    plan.saved_count(), " tensors, got ", saved.size());
  if (plan.mask_planes > 0) {
    check_one(saved[0], masks_shape(plan.mask_planes, grad), at::kByte, grad.device());
  }
  const at::ScalarType input = geometry.input_dtype.value_or(grad.scalar_type());
  for (size_t i = 0; i < plan.snapshots.size(); ++i) {
    const int position = plan.snapshots[i];
    const at::ScalarType dtype = plan.is_hidden(position)
                                     ? hidden_snapshot_dtype(chain, position, input)
                                 : position == 0 ? input
                                                 : grad.scalar_type();
    check_one(saved[plan.saved_snapshot(i)], grad.sym_sizes(), dtype, grad.device());
  }
  for (const int i : plan.operands) {
    const at::Tensor& operand = saved[*plan.saved_operand(i)];
    const bool is_cpu_scalar = operand.is_cpu() && operand.dim() == 0;
    check_one(operand, geometry.shape_of(i, grad.sym_sizes()), geometry.operands[i].dtype,
              is_cpu_scalar ? operand.device() : grad.device());
  }
}

}  // namespace postops
