// Lets the formulas run on whole tensors. See kernels/common/lanes.h.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/where.h>

namespace postops {

struct TensorLanes {
  using Mask = at::Tensor;

  at::Tensor tensor;
  std::optional<double> constant;

  TensorLanes() = default;
  TensorLanes(at::Tensor tensor) : tensor(std::move(tensor)) {}
  // A CPU scalar goes with tensors of any device, and does not widen them.
  TensorLanes(double constant)
      : tensor(at::scalar_tensor(constant, at::kDouble)), constant(constant) {}

  // at::where would copy a CPU scalar to the device, and wait for it.
  at::Tensor beside(const Mask& mask) const {
    return constant ? at::scalar_tensor(*constant, mask.options().dtype(at::kDouble)) : tensor;
  }

  using V = const TensorLanes&;
  friend TensorLanes operator+(V x, V y) { return x.tensor + y.tensor; }
  friend TensorLanes operator-(V x, V y) { return x.tensor - y.tensor; }
  friend TensorLanes operator*(V x, V y) { return x.tensor * y.tensor; }
  friend TensorLanes operator/(V x, V y) { return x.tensor / y.tensor; }
  friend TensorLanes operator-(V x) { return -x.tensor; }
  friend Mask operator<(V x, V y) { return x.tensor < y.tensor; }
  friend Mask operator>(V x, V y) { return x.tensor > y.tensor; }
  friend Mask operator<=(V x, V y) { return x.tensor <= y.tensor; }
  friend Mask operator>=(V x, V y) { return x.tensor >= y.tensor; }

  friend TensorLanes select(const Mask& mask, V x, V y) {
    return at::where(mask, x.beside(mask), y.beside(mask));
  }
  // Flat on the bound, so that a second derivative is 0 where two pieces meet, as in PyTorch.
  friend TensorLanes at_least(V v, V bound) { return select(v <= bound, bound, v); }
  friend TensorLanes at_most(V v, V bound) { return select(v >= bound, bound, v); }
  friend TensorLanes fma(V x, V y, V z) { return x * y + z; }
  friend TensorLanes reciprocal(V x) { return x.tensor.reciprocal(); }
  friend TensorLanes exp(V x) { return x.tensor.exp(); }
  friend TensorLanes sqrt(V x) { return x.tensor.sqrt(); }
  friend TensorLanes tanh(V x) { return x.tensor.tanh(); }
  friend TensorLanes sigmoid(V x) { return x.tensor.sigmoid(); }
  friend TensorLanes normal_cdf(V x) { return (x.tensor * -0.7071067811865476).erfc() * 0.5; }
};

}  // namespace postops
