// What every operator refuses, before anything is written. Sizes may be symbolic.
#pragma once

#include "base/tensor_checks.h"
#include "ops/chain/chain.h"

namespace postops {

// For sizes that depend on data, the compiled graph makes the check when it runs.
inline bool must_equal(const c10::SymInt& x, const c10::SymInt& y) {
  return known_equal(x, y) || x.sym_eq(y).expect_true(__FILE__, __LINE__);
}

void check_input(const char* op, const at::Tensor& input);

// Checks the input too.
C10_EXPORT void check_chain(const char* op, const Chain& chain, const at::Tensor& input,
                            at::TensorList operands);

// `role` is "out", or "input" for an operator that works in place.
void check_destination(const char* op, const char* role, const at::Tensor& destination,
                       const Chain& chain, const at::Tensor& input);

}  // namespace postops
