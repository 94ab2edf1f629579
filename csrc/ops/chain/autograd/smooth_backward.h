// A backward that is itself made of chains, so that its own derivatives run on the engines too.
//
// It serves a chain of additions, one smooth activation f, multiplications and more additions. The
// input's gradient is then a chain of the same form: the additions, f', the multiplications, and
// one more by the incoming gradient. That keeps only tensors which exist anyway.
#pragma once

#include "ops/chain/passes/saved_forward.h"

namespace postops {

// Returns what plain_backward() does, or nothing for a chain of another form.
std::optional<std::vector<at::Tensor>> smooth_backward(const SavedForward& forward,
                                                       const at::Tensor& grad, Wanted wanted);

}  // namespace postops
