// Every step's value and derivative, written once for CPU vectors, CUDA threads and, in
// higher-order backward, whole tensors.
//
// A formula may use arithmetic, comparisons, select, at_least, at_most, fma, exp, sqrt, tanh,
// sigmoid, normal_cdf and reciprocal (of 1 or more). A `value` may also use minimum, maximum, log,
// nearest, expm1 (up to 88) and log1p (from -0.5 to 1).
#pragma once

#include "kernels/common/dtype.h"
#include "kernels/common/lanes.h"

namespace postops {

// What a derivative reads, beyond the incoming gradient and the step's mask.
enum Reads : unsigned { kNothing = 0, kValue = 1, kOperand = 2 };

// One step at one place. Members that a formula does not declare it reads are not meaningful.
template <class V>
struct At {
  V v;                          // the running value
  V o;                          // the operand, tensor or number
  V a, b;                       // the step's parameters
  V g;                          // the incoming gradient
  typename V::Mask bit0, bit1;  // what bit0() and bit1() gave in forward
};

#define POSTOPS_FORMULA(name) \
  template <class V>          \
  static POSTOPS_INLINE auto name([[maybe_unused]] const At<V>& x)

// A step's part in a change of dtype. See conversions.h.
enum class Role : uint8_t { none, levels, dequantizes, gives_dtype };

struct Formula {
  static constexpr Role kRole = Role::none;
  static constexpr DType kResult = DType::f32;  // if it gives a dtype
  static constexpr bool kBinary = false;
  static constexpr bool kTakesMask = false;  // its operand is boolean, and arrives as 0 or not
  static constexpr bool kIntegers = false;
  static constexpr bool kHalves = true;       // it takes the 16-bit floats
  static constexpr bool kSaturates = false;   // has exact(v, o, b), in a type that cannot overflow
  static constexpr bool kFromOutput = false;  // has output_grad(), where v is the step's result
  // It only copies, negates or zeroes its value or its gradient, so 16 bits stay 16 bits.
  static constexpr bool kExactValue = false, kExactGrad = false;
  static constexpr int kMaskBits = 0;
  static constexpr unsigned kGradReads = kValue;
  static constexpr unsigned kOperandGradReads = kNothing;
};

struct Piecewise : Formula {
  static constexpr bool kIntegers = true;
  static constexpr int kMaskBits = 1;
  static constexpr unsigned kGradReads = kNothing;
};

// Piecewise-linear activations. Gradients select and never multiply by zero, which would turn an
// infinite gradient into NaN.

struct Relu : Piecewise {
  static constexpr bool kExactValue = true, kExactGrad = true;
  POSTOPS_FORMULA(value) { return at_least(x.v, V(0)); }
  POSTOPS_FORMULA(bit0) { return x.v <= 0; }  // false for NaN, whose gradient passes
  POSTOPS_FORMULA(grad) { return select(x.bit0, V(0), x.g); }
};

struct LeakyRelu : Piecewise {
  static constexpr bool kIntegers = false;
  POSTOPS_FORMULA(value) { return select(x.v <= 0, x.v * x.a, x.v); }
  POSTOPS_FORMULA(bit0) { return x.v > 0; }
  POSTOPS_FORMULA(grad) { return select(x.bit0, x.g, x.g * x.a); }
};

struct Bounded : Piecewise {
  static constexpr bool kExactGrad = true;
  POSTOPS_FORMULA(grad) { return select(x.bit0, x.g, V(0)); }
};

struct Clamp : Bounded {
  // The planner turns a NaN bound into ClampMin, which passes it on.
  POSTOPS_FORMULA(value) { return at_most(at_least(x.v, x.a), x.b); }
  POSTOPS_FORMULA(bit0) { return (x.v > x.a) & (x.v < x.b); }
};

struct ClampMin : Bounded {
  POSTOPS_FORMULA(value) { return maximum(x.v, x.a); }
  POSTOPS_FORMULA(bit0) { return x.v > x.a; }
};

struct ClampMax : Bounded {
  POSTOPS_FORMULA(value) { return minimum(x.v, x.a); }
  POSTOPS_FORMULA(bit0) { return x.v < x.a; }
};

struct Abs : Piecewise {
  static constexpr bool kExactValue = true, kExactGrad = true;
  static constexpr int kMaskBits = 2;
  POSTOPS_FORMULA(value) { return select(x.v <= 0, 0 - x.v, x.v); }  // 0 - v makes -0.0 positive
  POSTOPS_FORMULA(bit0) { return x.v > 0; }
  POSTOPS_FORMULA(bit1) { return x.v < 0; }
  POSTOPS_FORMULA(grad) { return select(x.bit0, x.g, select(x.bit1, -x.g, V(0))); }
};

// Smooth activations.

struct Elu : Formula {
  POSTOPS_FORMULA(value) { return select(x.v > 0, x.v, x.a * expm1(at_most(x.v, V(0)))); }
  POSTOPS_FORMULA(grad) { return select(x.v > 0, x.g, x.g * x.a * exp(at_most(x.v, V(0)))); }
};

struct Hardsigmoid : Bounded {
  static constexpr bool kIntegers = false, kExactGrad = false;
  POSTOPS_FORMULA(value) { return at_most(at_least(x.v + 3, V(0)), V(6)) * (1.0 / 6); }
  POSTOPS_FORMULA(bit0) { return (x.v > -3) & (x.v < 3); }
  POSTOPS_FORMULA(grad) { return Bounded::grad(x) * (1.0 / 6); }
};

struct Hardswish : Formula {
  POSTOPS_FORMULA(value) { return x.v * Hardsigmoid::value(x); }
  POSTOPS_FORMULA(grad) {
    return select(x.v <= -3, V(0), select(x.v >= 3, x.g, x.g * (x.v * (1.0 / 3) + 0.5)));
  }
};

// The derivative of v * sigmoid(z), where `growth` is v * dz/dv.
template <class V>
POSTOPS_INLINE V gate_slope(V z, V growth) {
  const V gate = sigmoid(z);
  return fma(gate * (1 - gate), growth, gate);
}

// Past this, every gate below is exactly 0 or 1. Stopping there keeps 0 * inf out of derivatives.
template <class V>
POSTOPS_INLINE V unsaturated(V v) {
  return at_most(at_least(v, V(-1e4)), V(1e4));
}

struct Silu : Formula {
  POSTOPS_FORMULA(value) { return x.v * sigmoid(x.v); }
  POSTOPS_FORMULA(grad) { return x.g * gate_slope(x.v, x.v); }
};

struct Swish : Formula {
  POSTOPS_FORMULA(value) { return x.v * sigmoid(x.a * x.v); }
  POSTOPS_FORMULA(grad) {
    const V z = unsaturated(x.a * x.v);
    return x.g * gate_slope(z, z);
  }
};

struct Gelu : Formula {
  static constexpr double kDensityAtZero = 0.3989422804014327;  // 1 / sqrt(2 pi)
  POSTOPS_FORMULA(value) { return x.v * normal_cdf(x.v); }
  POSTOPS_FORMULA(grad) {
    return x.g * fma(x.v * kDensityAtZero, exp(x.v * x.v * -0.5), normal_cdf(x.v));
  }
};

// (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel for negative u.
struct GeluTanh : Formula {
  static constexpr double kLinear = 1.5957691216057308;  // 2 sqrt(2 / pi)
  static constexpr double kCubic = 0.044715 * kLinear;
  POSTOPS_FORMULA(value) { return x.v * sigmoid(x.v * fma(x.v * x.v, V(kCubic), V(kLinear))); }
  POSTOPS_FORMULA(grad) {
    const V v = unsaturated(x.v);
    return x.g * gate_slope(v * fma(v * v, V(kCubic), V(kLinear)),
                            v * fma(v * v, V(3 * kCubic), V(kLinear)));
  }
};

// With e = exp(v) and n = e (e + 2), tanh(softplus(v)) is n / (n + 2). It is 1 from v = 20 on.
struct Mish : Formula {
  POSTOPS_FORMULA(value) {
    const V e = exp(at_most(x.v, V(20)));
    const V n = e * (e + 2);
    return x.v * (n / (n + 2));
  }
  POSTOPS_FORMULA(grad) {
    const V v = at_most(x.v, V(20));
    const V e = exp(v);
    const V n = e * (e + 2);
    const V scale = reciprocal(n + 2);
    return x.g * (n + e * (e + 1) * scale * 4 * v) * scale;
  }
};

struct Softplus : Formula {
  POSTOPS_FORMULA(value) {
    const V z = x.v * x.a;
    return select(z > x.b, x.v, (at_least(z, V(0)) + log1p(exp(at_most(z, -z)))) / x.a);
  }
  POSTOPS_FORMULA(grad) {
    const V z = x.v * x.a;
    return select(z > x.b, x.g, x.g * sigmoid(at_most(z, x.b)));  // flat on the threshold
  }
};

struct Square : Formula {
  static constexpr bool kIntegers = true;
  POSTOPS_FORMULA(value) { return x.v * x.v; }
  POSTOPS_FORMULA(grad) { return x.g * (x.v + x.v); }
};

struct Log : Formula {
  POSTOPS_FORMULA(value) { return log(x.v); }
  POSTOPS_FORMULA(grad) { return x.g / x.v; }
};

struct Round : Formula {
  static constexpr unsigned kGradReads = kNothing;
  POSTOPS_FORMULA(value) { return nearest(x.v); }
  POSTOPS_FORMULA(grad) { return select(x.g < 0, V(0), V(0)); }  // V(0) alone would have no shape
};

// Activations whose derivative follows from their result.

template <class Self>
struct FromOutput : Formula {
  static constexpr bool kFromOutput = true;
  POSTOPS_FORMULA(grad) {
    At<V> after = x;
    after.v = Self::value(x);
    return Self::output_grad(after);
  }
};

struct Sigmoid : FromOutput<Sigmoid> {
  POSTOPS_FORMULA(value) { return sigmoid(x.v); }
  POSTOPS_FORMULA(output_grad) { return x.g * ((1 - x.v) * x.v); }
};

struct Tanh : FromOutput<Tanh> {
  POSTOPS_FORMULA(value) { return tanh(x.v); }
  POSTOPS_FORMULA(output_grad) { return x.g * fma(-x.v, x.v, V(1)); }
};

struct Sqrt : FromOutput<Sqrt> {
  POSTOPS_FORMULA(value) { return sqrt(x.v); }
  POSTOPS_FORMULA(output_grad) { return x.g / (x.v + x.v); }
};

struct Exp : FromOutput<Exp> {
  POSTOPS_FORMULA(value) { return exp(x.v); }
  POSTOPS_FORMULA(output_grad) { return x.g * x.v; }
};

// Steps with an operand.

struct Binary : Formula {
  static constexpr bool kBinary = true;
  static constexpr bool kIntegers = true;
  static constexpr unsigned kGradReads = kNothing;
};

#define POSTOPS_EXACT                      \
  static constexpr bool kSaturates = true; \
  template <class W>                       \
  static POSTOPS_INLINE W exact(W v, W o, [[maybe_unused]] W b)

struct Add : Binary {
  static constexpr bool kExactGrad = true;
  POSTOPS_FORMULA(value) { return fma(x.o, x.b, x.v); }
  POSTOPS_EXACT { return v + b * o; }
  POSTOPS_FORMULA(grad) { return x.g; }
  POSTOPS_FORMULA(operand_grad) { return x.g * x.b; }
};

struct Sub : Binary {
  static constexpr bool kExactGrad = true;
  POSTOPS_FORMULA(value) { return x.v - x.o; }
  POSTOPS_EXACT { return v - o; }
  POSTOPS_FORMULA(grad) { return x.g; }
  POSTOPS_FORMULA(operand_grad) { return -x.g; }
};

struct SubReverse : Binary {
  static constexpr bool kExactGrad = true;
  POSTOPS_FORMULA(value) { return x.o - x.v; }
  POSTOPS_EXACT { return o - v; }
  POSTOPS_FORMULA(grad) { return -x.g; }
  POSTOPS_FORMULA(operand_grad) { return x.g; }
};

struct Mul : Binary {
  static constexpr unsigned kGradReads = kOperand, kOperandGradReads = kValue;
  POSTOPS_FORMULA(value) { return x.v * x.o; }
  POSTOPS_EXACT { return v * o; }
  POSTOPS_FORMULA(grad) { return x.g * x.o; }
  POSTOPS_FORMULA(operand_grad) { return x.g * x.v; }
};

struct Div : Binary {
  static constexpr bool kIntegers = false;
  static constexpr unsigned kGradReads = kOperand, kOperandGradReads = kValue | kOperand;
  POSTOPS_FORMULA(value) { return x.v / x.o; }
  POSTOPS_FORMULA(grad) { return x.g / x.o; }
  POSTOPS_FORMULA(operand_grad) { return -x.g * (x.v / x.o / x.o); }
};

struct DivReverse : Binary {
  static constexpr bool kIntegers = false;
  static constexpr unsigned kGradReads = kValue | kOperand, kOperandGradReads = kValue;
  POSTOPS_FORMULA(value) { return x.o / x.v; }
  POSTOPS_FORMULA(grad) { return -x.g * (x.o / x.v / x.v); }
  POSTOPS_FORMULA(operand_grad) { return x.g / x.v; }
};

// bit0: the running value is chosen. bit1: the operand is. Both mean a tie, and neither a NaN,
// where PyTorch gives the whole gradient to each side.
struct Extremum : Binary {
  static constexpr int kMaskBits = 2;
  POSTOPS_FORMULA(grad) { return select(x.bit1, select(x.bit0, x.g * 0.5, V(0)), x.g); }
  POSTOPS_FORMULA(operand_grad) { return select(x.bit0, select(x.bit1, x.g * 0.5, V(0)), x.g); }
};

struct Minimum : Extremum {
  POSTOPS_FORMULA(value) { return minimum(x.v, x.o); }
  POSTOPS_FORMULA(bit0) { return x.v <= x.o; }
  POSTOPS_FORMULA(bit1) { return x.v >= x.o; }
};

struct Maximum : Extremum {
  POSTOPS_FORMULA(value) { return maximum(x.v, x.o); }
  POSTOPS_FORMULA(bit0) { return x.v >= x.o; }
  POSTOPS_FORMULA(bit1) { return x.v <= x.o; }
};

struct Prelu : Binary {
  static constexpr int kMaskBits = 1;
  static constexpr unsigned kGradReads = kOperand, kOperandGradReads = kValue;
  POSTOPS_FORMULA(value) { return select(x.v <= 0, x.v * x.o, x.v); }
  POSTOPS_EXACT { return v > 0 ? v : v * o; }
  POSTOPS_FORMULA(bit0) { return x.v > 0; }
  POSTOPS_FORMULA(grad) { return select(x.bit0, x.g, x.g * x.o); }
  POSTOPS_FORMULA(operand_grad) { return select(x.v > 0, V(0), x.g * x.v); }
};

struct PreluReverse : Binary {
  static constexpr unsigned kGradReads = kOperand, kOperandGradReads = kValue | kOperand;
  POSTOPS_FORMULA(value) { return select(x.o > 0, x.o, x.o * x.v); }
  POSTOPS_EXACT { return o > 0 ? o : o * v; }
  POSTOPS_FORMULA(grad) { return select(x.o > 0, V(0), x.g * x.o); }
  POSTOPS_FORMULA(operand_grad) { return select(x.o > 0, x.g, x.g * x.v); }
};

// Steps with a mask. Backward reads it from the saved bits, and the mask itself is not kept.

struct Masked : Binary {
  static constexpr bool kTakesMask = true;
  static constexpr int kMaskBits = 1;
  POSTOPS_FORMULA(bit0) { return x.o > 0; }
  POSTOPS_FORMULA(operand_grad) { return V(0); }
};

struct MaskedFill : Masked {
  static constexpr bool kExactGrad = true;
  POSTOPS_FORMULA(value) { return select(x.o > 0, x.b, x.v); }
  POSTOPS_FORMULA(grad) { return select(x.bit0, V(0), x.g); }
};

// The mask says what is kept, and `b` is 1 / (1 - p). As in PyTorch, a dropped NaN stays NaN.
struct Dropout : Masked {
  static constexpr bool kIntegers = false;
  POSTOPS_FORMULA(value) { return x.v * select(x.o > 0, x.b, V(0)); }
  POSTOPS_FORMULA(grad) { return x.g * select(x.bit0, x.b, V(0)); }
};

#undef POSTOPS_EXACT

}  // namespace postops
