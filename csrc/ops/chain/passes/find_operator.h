#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace postops {

// To and from an operator's optional tensor.
inline std::optional<at::Tensor> if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? std::optional(tensor) : std::nullopt;
}
inline at::Tensor or_undefined(const std::optional<at::Tensor>& tensor) {
  return tensor.value_or(at::Tensor());
}

namespace private_calls {

using Tensors = std::vector<at::Tensor>;

// Every private operator's schema begins alike. `Rest` follows the list of tensors.
template <class Result, class... Rest>
auto find(const char* name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<Result(const at::Tensor&, at::IntArrayRef, at::ArrayRef<double>, at::TensorList,
                    Rest...)>();
}

}  // namespace private_calls
}  // namespace postops
