#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/where.h>

namespace postops {

// `value.to(dtype)`. But ATen takes float64 to 16 bits by way of float32, which can make a tie of a
// value that was none. So this looks at the number on the tie's other side too.
inline at::Tensor rounded_once(const at::Tensor& value, at::ScalarType dtype) {
  if (value.scalar_type() == dtype) return value;
  if (value.scalar_type() != at::kDouble || !at::isReducedFloatingType(dtype))
    return value.to(dtype);
  const at::Tensor single = value.to(at::kFloat), first = single.to(dtype);
  const at::Tensor other = (single + (single - first)).to(dtype);
  return at::where((value - other).abs() < (value - first).abs(), other, first);
}

}  // namespace postops
