// The chain in plain PyTorch operators, for whatever the engines cannot read: fake, batched and
// dual tensors, subclasses, other devices.
#pragma once

#include "ops/chain/chain.h"

namespace postops {

// The selections that fix a gradient at a kink cost time, and change no value.
enum class Derivatives { possible, never };

// The arguments must have passed check_chain(). The result never aliases them.
at::Tensor plain_chain(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                       Derivatives derivatives);

// The step's rounding, of the value that enters it or of that value's gradient.
at::Tensor plain_rounding(const Step& step, const at::Tensor& value);

// One step on a value of the computed type. `operand` broadcasts, or is undefined.
at::Tensor plain_step(const Step& step, const at::Tensor& entering, const at::Tensor& operand,
                      Derivatives derivatives = Derivatives::possible);

}  // namespace postops
