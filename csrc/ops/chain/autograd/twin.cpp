#include "ops/chain/autograd/twin.h"

#include <ATen/ops/_foreach_copy.h>

#include "compat/autograd_internals.h"
#include "compat/internals.h"
#include "kernels/common/engine.h"
#include "ops/chain/passes/allocation.h"

namespace postops {

bool is_trainable(const at::Tensor& tensor) {
  const at::TensorBase& base = base_of(tensor);
  return base.requires_grad() && base.is_leaf();
}

at::Tensor twin_of(const at::Tensor& tensor) {
  constexpr size_t kMostBytesForOneThread = 1 << 16;
  if (!tensor.defined()) return tensor;
  // A tracer must see where the copy comes from.
  if (operators_are_watched()) return tensor.clone();
  const at::Tensor twin = fresh_like(tensor);
  if (tensor.is_cpu() && !on_gpu(tensor.device()) && tensor.is_non_overlapping_and_dense() &&
      0 < tensor.nbytes() && tensor.nbytes() <= kMostBytesForOneThread) {
    std::memcpy(twin.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes());
  } else {
    const BelowAutograd below;
    twin.copy_(tensor);
  }
  share_place_in_graph(twin, tensor);
  return twin;
}

std::pair<at::Tensor, at::Tensor> twins_of(const at::Tensor& one, const at::Tensor& other) {
  if (!one.defined() || !other.defined() || !on_gpu(one.device()) || operators_are_watched()) {
    return {twin_of(one), twin_of(other)};
  }
  const at::Tensor first = fresh_like(one), second = fresh_like(other);
  {
    const BelowAutograd below;
    at::_foreach_copy_({first, second}, {one, other});
  }
  share_place_in_graph(first, one), share_place_in_graph(second, other);
  return {first, second};
}

at::Tensor lazy_twin_of(const at::Tensor& tensor, bool is_new) {
  // A part would keep the whole alive.
  const bool may_share = (is_new || (!base_of(tensor).is_leaf() && has_memory_to_itself(tensor))) &&
                         !tensor.is_inference() && tensor.nbytes() == tensor.storage().nbytes() &&
                         !operators_are_watched();
  const at::Tensor twin = may_share ? copy_on_write(tensor) : at::Tensor();
  if (!twin.defined()) return twin_of(tensor);
  share_place_in_graph(twin, tensor);
  return twin;
}

at::Tensor alias_of(const at::Tensor& tensor) {
  if (operators_are_watched() || tensor.is_inference()) return tensor.alias();
  const at::Tensor alias = without_graph(tensor);
  share_place_in_graph(alias, tensor);
  return alias;
}

}  // namespace postops
