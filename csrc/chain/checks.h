// What every operator refuses, before anything is written. Sizes may be symbolic.
#pragma once

#include "chain/chain.h"

namespace postops {

// Offloading frees a storage under its tensors, with resize_(0). The other checks include this one.
void check_backed(const char* op, const at::Tensor& tensor);

void check_input(const char* op, const at::Tensor& input);

// Checks the input too.
void check_chain(const char* op, const Chain& chain, const at::Tensor& input,
                 at::TensorList operands);

// `role` is "out", or "input" for an operator that works in place.
void check_destination(const char* op, const char* role, const at::Tensor& destination,
                       const Chain& chain, const at::Tensor& input);

}  // namespace postops
