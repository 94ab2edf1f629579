// The number type that formulas are written in: a SIMD vector on the CPU, one value on CUDA.
// Arithmetic is here. Each engine adds exp, log, fma and the like beside its own Spec.
#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define POSTOPS_INLINE __device__ __forceinline__
#define POSTOPS_UNROLL _Pragma("unroll")
#else
#define POSTOPS_INLINE inline __attribute__((always_inline))
#define POSTOPS_UNROLL _Pragma("GCC unroll 32")
#endif

namespace postops {

// Comparisons by the language's own operators, which work on scalars and on GCC's vectors alike.
template <class Native>
struct Comparisons {
  using Mask = decltype(Native{} < Native{});
  static POSTOPS_INLINE Mask less(Native x, Native y) { return x < y; }
  static POSTOPS_INLINE Mask less_equal(Native x, Native y) { return x <= y; }
  static POSTOPS_INLINE Mask unequal(Native x, Native y) { return x != y; }
  static POSTOPS_INLINE Native select(Mask mask, Native x, Native y) { return mask ? x : y; }
};

// Spec has the members of Comparisons, and names three types: Scalar, Native (Scalar itself, or a
// vector of it) and Wrapping (Native for floats, an unsigned twin for integers, where overflow is
// defined).
template <class Spec>
struct Lanes {
  using Scalar = typename Spec::Scalar;
  using Native = typename Spec::Native;
  using Wrapping = typename Spec::Wrapping;
  using Mask = typename Spec::Mask;

  Native native;

  Lanes() = default;
  // Subtracting zero, unlike adding it, broadcasts -0.0 unchanged.
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  POSTOPS_INLINE Lanes(Number constant) : native(Native(Scalar(constant) - Native{})) {}

  static POSTOPS_INLINE Lanes of(Native native) {
    Lanes result;
    result.native = native;
    return result;
  }

  friend POSTOPS_INLINE Lanes operator+(Lanes x, Lanes y) {
    return of(Native(Wrapping(x.native) + Wrapping(y.native)));
  }
  friend POSTOPS_INLINE Lanes operator-(Lanes x, Lanes y) {
    return of(Native(Wrapping(x.native) - Wrapping(y.native)));
  }
  friend POSTOPS_INLINE Lanes operator*(Lanes x, Lanes y) {
    return of(Native(Wrapping(x.native) * Wrapping(y.native)));
  }
  friend POSTOPS_INLINE Lanes operator/(Lanes x, Lanes y) { return of(x.native / y.native); }
  friend POSTOPS_INLINE Lanes operator-(Lanes x) { return of(Native(-Wrapping(x.native))); }

  friend POSTOPS_INLINE Mask operator<(Lanes x, Lanes y) { return Spec::less(x.native, y.native); }
  friend POSTOPS_INLINE Mask operator>(Lanes x, Lanes y) { return y < x; }
  friend POSTOPS_INLINE Mask operator<=(Lanes x, Lanes y) {
    return Spec::less_equal(x.native, y.native);
  }
  friend POSTOPS_INLINE Mask operator>=(Lanes x, Lanes y) { return y <= x; }
  friend POSTOPS_INLINE Mask operator!=(Lanes x, Lanes y) {
    return Spec::unequal(x.native, y.native);
  }

  friend POSTOPS_INLINE Lanes select(Mask mask, Lanes x, Lanes y) {
    return of(Spec::select(mask, x.native, y.native));
  }
};

// NaN on either side gives NaN. An engine's at_least and at_most pass on only their first's.
template <class Spec>
POSTOPS_INLINE Lanes<Spec> maximum(Lanes<Spec> x, Lanes<Spec> y) {
  return select(y != y, y, at_least(x, y));
}
template <class Spec>
POSTOPS_INLINE Lanes<Spec> minimum(Lanes<Spec> x, Lanes<Spec> y) {
  return select(y != y, y, at_most(x, y));
}

template <class Spec, class... Rest>
POSTOPS_INLINE Lanes<Spec> polynomial([[maybe_unused]] Lanes<Spec> x, double constant,
                                      Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fma(polynomial(x, higher...), x, Lanes<Spec>(constant));
  }
}

// The logarithm of the normal distribution's tail is nearly a parabola, so in float32 one minimax
// fit serves every x and needs no division. It falls for ever, and gives x times the tail within
// 2e-8.
template <class Spec>
POSTOPS_INLINE Lanes<Spec> log2_normal_tail(Lanes<Spec> magnitude) {
  return polynomial(magnitude, -1, -1.151106, -0.459198266, -0.0525336154, 0.0071268687,
                    -0.000191706509, -0.000161292497, 3.37375095e-05, -2.33492119e-06);
}

// Holds any product of two T plus a third.
template <class T>
using Exact = std::conditional_t<sizeof(T) <= 2, int32_t,
                                 std::conditional_t<sizeof(T) == 4, int64_t, __int128>>;

template <class T>
POSTOPS_INLINE T saturate(Exact<T> exact) {
  constexpr Exact<T> kHigh = (Exact<T>(1) << (8 * sizeof(T) - std::is_signed_v<T>)) - 1;
  constexpr Exact<T> kLow = std::is_signed_v<T> ? -kHigh - 1 : 0;
  return T(exact < kLow ? kLow : exact > kHigh ? kHigh : exact);
}

}  // namespace postops
