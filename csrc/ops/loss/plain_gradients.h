// Backward through a loss's plain form, for higher derivatives and for unusual gradients.
#pragma once

#include <c10/util/FunctionRef.h>

#include "compat/autograd_internals.h"

namespace postops {

// Whether the engines can run this backward.
bool backward_is_ordinary(const at::Tensor& grad, at::TensorList saved);

// The gradient of `loss(inputs)` for each input whose bit in `wanted` is set.
variable_list plain_loss_gradients(c10::function_ref<at::Tensor(at::TensorList)> loss,
                                   variable_list inputs, int64_t wanted, const at::Tensor& grad);

}  // namespace postops
