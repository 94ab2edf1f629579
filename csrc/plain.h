// The chain in plain PyTorch operators, for whatever the engines cannot read: fake, batched and
// dual tensors, subclasses, other devices.
#pragma once

#include "chain.h"

namespace postops {

// Whether the tensor is batched, dual, or otherwise not just the values in its memory.
bool is_transformed(const at::Tensor& tensor);

// Whether the engines can read this tensor, and our autograd nodes differentiate it. This looks at
// the tensor alone: a dispatch mode must not move a checkpoint's recomputation to the other path.
bool is_ordinary(const at::Tensor& tensor);

// The selections that fix a gradient at a kink cost time, and change no value.
enum class Derivatives { possible, never };

// The arguments must have passed check_chain(). The result never aliases them.
at::Tensor plain_chain(const Chain& chain, const at::Tensor& input, at::TensorList operands,
                       Derivatives derivatives);

// One step on `value`, which has the computed type. `operand` broadcasts, or is undefined.
at::Tensor plain_step(const Step& step, const at::Tensor& value, const at::Tensor& operand,
                      Derivatives derivatives = Derivatives::possible);

}  // namespace postops
