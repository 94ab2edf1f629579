#include "ops/chain/passes/private_calls.h"

#include <ATen/record_function.h>

#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "ops/chain/checks.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/run.h"

namespace postops {

bool is_ordinary(const at::Tensor& tensor) {
  return is_plain(tensor) && engine_for(tensor.device().type());
}

bool heads_can_read(const at::Tensor& tensor) {
  return is_ordinary(tensor) && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         is_floating(tensor.scalar_type()) && tensor.numel() > 0 && tensor.dim() <= kMaxRank &&
         storage_bytes_needed(tensor) <= tensor.storage().nbytes();
}

namespace private_calls {

at::Tensor dispatch_chain(Encoded encoded, const at::Tensor& input, at::TensorList operands) {
  static const auto op = find<at::Tensor>("torch_postops::_chain");
  return op.call(input, encoded.codes, encoded.numbers, operands);
}

at::Tensor chain(const Chain& chain, Encoded encoded, const at::Tensor& input,
                 at::TensorList operands) {
  const BelowAutograd below;
  return dispatcher_is_needed(input, operands) ? dispatch_chain(encoded, input, operands)
                                               : run::chain(chain, input, operands);
}

void chain_into(const Chain& chain, Encoded encoded, const at::Tensor& input,
                at::TensorList operands, const at::Tensor& out) {
  if (dispatcher_is_needed(input, operands) || dispatcher_is_needed(out, {})) {
    static const auto op = find<at::Tensor, const at::Tensor&>("torch_postops::_chain_out");
    op.call(input, encoded.codes, encoded.numbers, operands, out);
    return;
  }
  const BelowAutograd below;
  run::chain_into(chain, input, operands, out);
  bump_version(out);
}

Tensors record(const Chain& chain, Encoded encoded, const SavePlan& plan, const at::Tensor& input,
               at::TensorList operands) {
  const BelowAutograd below;
  const SaveCriteria& criteria = plan.criteria;
  if (!dispatcher_is_needed(input, operands)) {
    return run::record(chain, plan, input, operands,
                       criteria.inplace ? input : fresh_result(chain, input));
  }
  if (!criteria.inplace) {
    static const auto op = find<Tensors, int64_t, at::IntArrayRef>("torch_postops::_record");
    const at::DimVector order = is_stand_in(input) ? fresh_order(input) : at::DimVector();
    return op.call(input, encoded.codes, encoded.numbers, operands, criteria.pack(), order);
  }
  static const auto op = find<std::tuple<at::Tensor, Tensors>, int64_t>("torch_postops::_record_");
  auto [written, rest] = op.call(input, encoded.codes, encoded.numbers, operands, criteria.pack());
  rest.insert(rest.begin(), written);
  return rest;
}

Tensors backward(const SavedForward& forward, Encoded encoded, const at::Tensor& grad,
                 Wanted wanted) {
  const BelowAutograd below;
  if (!dispatcher_is_needed(grad, forward.saved) || forward.spare.defined()) {
    RECORD_USER_SCOPE("torch_postops::_backward");
    check_backed("_backward", grad);
    forward.check(grad);
    return run::backward(forward, grad, wanted);
  }
  static const auto op =
      find<Tensors, int64_t, at::IntArrayRef, int64_t>("torch_postops::_backward");
  return op.call(grad, encoded.codes, encoded.numbers, forward.saved, forward.plan.criteria.pack(),
                 forward.geometry.pack(), wanted.bits);
}

}  // namespace private_calls
}  // namespace postops
