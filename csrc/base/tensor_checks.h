// Checks and messages about single tensors, for every operator.
#pragma once

#include <ATen/core/Tensor.h>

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

// Offloading frees a storage under its tensors, with resize_(0).
void check_backed(const char* op, const at::Tensor& tensor);

}  // namespace postops
