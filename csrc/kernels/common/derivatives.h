// Derivatives of activations as steps of their own, for ops/chain/autograd/smooth_backward.h.
#pragma once

#include "kernels/common/formulas.h"

namespace postops {

// That of tanh or sigmoid, from its result.
struct Parabola : Formula {
  static constexpr bool kHalves = false;
  POSTOPS_FORMULA(value) { return fma(x.b - x.v, x.v, x.a); }
  POSTOPS_FORMULA(grad) { return x.g * (x.b - (x.v + x.v)); }
};

// The second and third derivatives of v * sigmoid(z), where z is linear v + cubic v^3.
template <int kOrder, class V>
POSTOPS_INLINE V gated_derivative(V input, double linear, double cubic) {
  const V v = unsaturated(input);
  const V gate = sigmoid(v * fma(v * v, V(cubic), V(linear)));
  const V slope = gate * (1 - gate), bend = slope * (1 - (gate + gate));  // of the sigmoid
  const V z1 = fma(v * v, V(3 * cubic), V(linear)), z2 = v * (6 * cubic);
  const V second = fma(bend * z1, z1, slope * z2);  // of the gate
  if constexpr (kOrder == 2) {
    return fma(v, second, slope * z1 * 2);
  } else {
    const V third =
        fma(slope * (1 - slope * 6) * z1, z1 * z1, fma(bend * z1, z2 * 3, slope * (6 * cubic)));
    return fma(v, third, second * 3);
  }
}

template <int kOrder, class V>
POSTOPS_INLINE V higher_derivative(Silu, V v) {
  return gated_derivative<kOrder>(v, 1, 0);
}

template <int kOrder, class V>
POSTOPS_INLINE V higher_derivative(GeluTanh, V v) {
  return gated_derivative<kOrder>(v, GeluTanh::kLinear, GeluTanh::kCubic);
}

template <int kOrder, class V>
POSTOPS_INLINE V higher_derivative(Gelu, V input) {
  const V v = unsaturated(input), square = v * v;
  return exp(square * -0.5) * Gelu::kDensityAtZero * (kOrder == 2 ? 2 - square : v * (square - 4));
}

template <class F, class V>
POSTOPS_INLINE V second_derivative(F, const At<V>& x) {
  return higher_derivative<2>(F{}, x.v);
}

// Where two pieces meet, these take PyTorch's side.

template <class V>
POSTOPS_INLINE V second_derivative(Elu, const At<V>& x) {
  return select(x.v >= 0, V(0), x.a * exp(at_most(x.v, V(0))));
}

template <class V>
POSTOPS_INLINE V second_derivative(Hardswish, const At<V>& x) {
  return select((x.v > -3) & (x.v < 3), V(1.0 / 3), V(0));
}

template <class V>
POSTOPS_INLINE V second_derivative(Softplus, const At<V>& x) {
  const V z = x.v * x.a, gate = sigmoid(z);
  return select(z < x.b, x.a * gate * (1 - gate), V(0));
}

template <class F>
struct Slope : Formula {
  static constexpr bool kHalves = false;
  POSTOPS_FORMULA(value) {
    At<V> unit = x;
    unit.g = V(1);
    return F::grad(unit);
  }
  POSTOPS_FORMULA(grad) { return x.g * second_derivative(F{}, x); }
};

template <class F>
struct Bend : Formula {
  static constexpr bool kHalves = false;
  POSTOPS_FORMULA(value) { return higher_derivative<2>(F{}, x.v); }
  POSTOPS_FORMULA(grad) { return x.g * higher_derivative<3>(F{}, x.v); }
};

}  // namespace postops
