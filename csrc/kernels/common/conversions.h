// The steps that quantise a value or change its dtype.
//
// A step has one operand, so the public functions each stand for several of these:
//   dequantize      dequantize(zero point), from_levels(scale)
//   quantize        to_levels(1 / scale), to_int8(zero point)
//   fake_quantize   to_levels(1 / scale), shift_levels(zero point), bound_levels,
//                   shift_levels(-zero point), from_levels(scale)
// Loads and stores do the converting. The gradient goes straight through, within the bounds.
#pragma once

#include "kernels/common/formulas.h"

namespace postops {

// Its operand has no gradient, and may be of any real dtype.
struct Levels : Formula {
  static constexpr Role kRole = Role::levels;
  static constexpr bool kBinary = true;
  static constexpr unsigned kGradReads = kNothing;
  POSTOPS_FORMULA(grad) { return x.g; }
  POSTOPS_FORMULA(operand_grad) { return V(0); }
};

struct ToLevels : Levels {
  POSTOPS_FORMULA(value) { return nearest(x.v * x.o); }
};

struct ShiftLevels : Levels {
  POSTOPS_FORMULA(value) { return fma(x.o, x.b, x.v); }
};

// As in PyTorch, NaN takes the lowest level, and the gradient passes on a bound.
struct BoundLevels : Bounded {
  static constexpr bool kIntegers = false;
  POSTOPS_FORMULA(value) { return at_most(select(x.v >= x.a, x.v, x.a), x.b); }
  POSTOPS_FORMULA(bit0) { return (x.v >= x.a) & (x.v <= x.b); }
};

struct FromLevels : Levels {
  POSTOPS_FORMULA(value) { return fma(x.v, x.o, V(0)); }  // No level is -0.0.
};

struct Dequantize : Levels {
  static constexpr Role kRole = Role::dequantizes;
  POSTOPS_FORMULA(value) { return x.v - x.o; }
};

// The store needs a value in the range, whatever the zero point is.
template <DType kDType, int kLow, int kHigh>
struct ToInteger : Levels {
  static constexpr Role kRole = Role::gives_dtype;
  static constexpr DType kResult = kDType;
  POSTOPS_FORMULA(value) {
    const V level = select(x.v != x.v, V(0), x.v) + x.o;
    return at_most(select(level >= kLow, level, V(kLow)), V(kHigh));
  }
};
using ToInt8 = ToInteger<DType::i8, INT8_MIN, INT8_MAX>;
using ToUint8 = ToInteger<DType::u8, 0, UINT8_MAX>;
using ToInt16 = ToInteger<DType::i16, INT16_MIN, INT16_MAX>;

template <DType kDType>
struct To : Formula {
  static constexpr Role kRole = Role::gives_dtype;
  static constexpr DType kResult = kDType;
  static constexpr unsigned kGradReads = kNothing;
  POSTOPS_FORMULA(value) { return x.v; }
  POSTOPS_FORMULA(grad) { return x.g; }
};

}  // namespace postops
