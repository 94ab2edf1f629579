// The list of steps. Python reads its codes from here.
#pragma once

#include "engine/formulas.h"

// Exported programs hold these codes: add new ones, and never renumber or reuse one.
#define POSTOPS_STEPS(STEP)         \
  STEP(1, relu, Relu)               \
  STEP(2, relu6, Clamp)             \
  STEP(3, leaky_relu, LeakyRelu)    \
  STEP(4, elu, Elu)                 \
  STEP(5, hardtanh, Clamp)          \
  STEP(6, hardswish, Hardswish)     \
  STEP(7, hardsigmoid, Hardsigmoid) \
  STEP(8, gelu, Gelu)               \
  STEP(9, gelu_tanh, GeluTanh)      \
  STEP(10, silu, Silu)              \
  STEP(11, mish, Mish)              \
  STEP(12, softplus, Softplus)      \
  STEP(13, sigmoid, Sigmoid)        \
  STEP(14, tanh, Tanh)              \
  STEP(15, abs, Abs)                \
  STEP(16, square, Square)          \
  STEP(17, sqrt, Sqrt)              \
  STEP(18, exp, Exp)                \
  STEP(19, log, Log)                \
  STEP(20, clamp, Clamp)            \
  STEP(21, clamp_min, ClampMin)     \
  STEP(22, clamp_max, ClampMax)     \
  STEP(23, swish, Swish)            \
  STEP(24, add, Add)                \
  STEP(25, sub, Sub)                \
  STEP(26, sub_reverse, SubReverse) \
  STEP(27, mul, Mul)                \
  STEP(28, div, Div)                \
  STEP(29, div_reverse, DivReverse) \
  STEP(30, minimum, Minimum)        \
  STEP(31, maximum, Maximum)        \
  STEP(32, prelu, Prelu)            \
  STEP(33, prelu_reverse, PreluReverse)

namespace postops {

enum class Code : uint8_t {
#define POSTOPS_ENUMERATOR(code, name, Type) name = code,
  POSTOPS_STEPS(POSTOPS_ENUMERATOR)
#undef POSTOPS_ENUMERATOR
};

// Calls `visitor` with an instance of the step's formula.
template <class Visitor>
POSTOPS_INLINE void visit(Code code, Visitor&& visitor) {
  switch (code) {
#define POSTOPS_CASE(code, name, Type) \
  case Code::name:                     \
    return visitor(Type{});
    POSTOPS_STEPS(POSTOPS_CASE)
#undef POSTOPS_CASE
  }
  __builtin_unreachable();
}

}  // namespace postops
