#include "ops/chain/passes/allocation.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_strided.h>

#include "compat/internals.h"
#include "kernels/cpu/huge_pages.h"

namespace postops {
namespace {

at::Tensor fresh(c10::SymIntArrayRef shape, c10::SymIntArrayRef strides,
                 const at::TensorOptions& options) {
  if (!options.device().is_cpu()) return at::empty_strided_symint(shape, strides, options);
  at::Tensor tensor = empty_on_cpu(C10_AS_INTARRAYREF_SLOW(shape), C10_AS_INTARRAYREF_SLOW(strides),
                                   options.dtype().toScalarType());
  cpu::advise_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

template <class Stride>
at::DimVector order_by(c10::ArrayRef<Stride> strides) {
  at::DimVector order;
  for (size_t d = 0; d < strides.size(); ++d) {
    auto place = order.end();
    while (place != order.begin() && strides[place[-1]] < strides[d]) --place;
    order.insert(place, d);
  }
  return order;
}

}  // namespace

at::DimVector memory_order(const at::Tensor& tensor) {
  // SymInt's comparisons are calls into another library.
  return has_symbolic_sizes(tensor) ? order_by(tensor.sym_strides()) : order_by(tensor.strides());
}

bool is_dense_in_order(const at::Tensor& tensor, at::IntArrayRef order) {
  int64_t stride = 1;
  for (auto d = order.rbegin(); d != order.rend(); stride *= tensor.size(*d++)) {
    if (tensor.size(*d) != 1 && tensor.stride(*d) != stride) return false;
  }
  return true;
}

at::Tensor fresh_like(const at::Tensor& tensor, std::optional<at::ScalarType> dtype) {
  const at::TensorOptions options = tensor.options().dtype(dtype.value_or(tensor.scalar_type()));
  if (tensor.is_non_overlapping_and_dense()) {
    return fresh(tensor.sym_sizes(), tensor.sym_strides(), options);
  }
  at::Tensor result = at::empty_like(tensor, options);
  if (result.is_cpu()) cpu::advise_huge_pages(result.mutable_data_ptr(), result.nbytes());
  return result;
}

at::DimVector fresh_order(const at::Tensor& tensor) {
  return memory_order(tensor.is_non_overlapping_and_dense() ? tensor : at::empty_like(tensor));
}

at::Tensor fresh_in_order(c10::SymIntArrayRef shape, int64_t first_dim, at::IntArrayRef order,
                          const at::TensorOptions& options) {
  c10::SymDimVector strides(shape.size(), 1);
  c10::SymInt stride = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    const size_t own = *d - first_dim;
    if (own >= shape.size()) continue;
    strides[own] = stride;
    stride *= shape[own].max(1);
  }
  return fresh(shape, strides, options);
}

}  // namespace postops
