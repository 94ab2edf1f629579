// What every operator refuses, before anything is written. Sizes may be symbolic.
#pragma once

#include "chain/chain.h"

namespace postops {

// For messages, as Python prints them.
struct Shape {
  c10::SymIntArrayRef sizes;

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    return out << '(' << c10::Join(", ", shape.sizes) << (shape.sizes.size() == 1 ? ",)" : ")");
  }
};

inline std::string name_of(at::ScalarType dtype) {
  return "torch." + std::string(c10::getDtypeNames(dtype).first);
}

inline std::string layout_of(const at::Tensor& tensor) {
  return tensor.is_nested() ? "a nested tensor" : c10::str("layout ", tensor.layout());
}

inline bool is_strided(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}

// For sizes that depend on data, the compiled graph makes the check when it runs.
inline bool must_equal(const c10::SymInt& x, const c10::SymInt& y) {
  return known_equal(x, y) || x.sym_eq(y).expect_true(__FILE__, __LINE__);
}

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
