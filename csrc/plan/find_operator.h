#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace postops::private_calls {

using Tensors = std::vector<at::Tensor>;

// Every private operator's schema begins alike. `Rest` follows the list of tensors.
template <class Result, class... Rest>
auto find(const char* name) {
  return c10::Dispatcher::singleton()
      .findSchemaOrThrow(name, "")
      .typed<Result(const at::Tensor&, at::IntArrayRef, at::ArrayRef<double>, at::TensorList,
                    Rest...)>();
}

}  // namespace postops::private_calls
