// The functions that formulas call, for CPU vectors.
#pragma once

#include "cpu/vector.h"
#include "engine/formulas.h"

namespace postops::cpu {
namespace {

template <class T>
POSTOPS_INLINE Vec<T> reciprocal(Vec<T> x) {
  return 1 / x;
}

// Calls to Sleef spill every vector register. So float32 has inline forms of the common ones below.
#define POSTOPS_FROM_ATEN(name)                                     \
  template <class T>                                                \
  [[gnu::noinline]] Vec<T> name(Vec<T> x) {                         \
    return with_aten(x, [](auto vector) { return vector.name(); }); \
  }
POSTOPS_FROM_ATEN(exp)
POSTOPS_FROM_ATEN(expm1)
POSTOPS_FROM_ATEN(log)
POSTOPS_FROM_ATEN(log1p)
POSTOPS_FROM_ATEN(tanh)
POSTOPS_FROM_ATEN(erfc)
#undef POSTOPS_FROM_ATEN

template <class T>
POSTOPS_INLINE Vec<T> sqrt(Vec<T> x) {
  POSTOPS_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) x.native[i] = std::sqrt(x.native[i]);
  return x;
}

template <class... Rest>
POSTOPS_INLINE Floats polynomial([[maybe_unused]] Floats x, double constant, Rest... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fma(polynomial(x, higher...), x, Floats(constant));
  }
}

// exp(x) as 2^n (1 + fraction), from x = n log(2) + r with |r| at most log(2) / 2.
struct Exponential {
  NativeVector<int32_t> n;
  Floats fraction;

  POSTOPS_INLINE explicit Exponential(Floats x) {
    // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
    const Floats rounder = 0x1.8p23;
    const Floats shifted = fma(x, Floats(1.4426950408889634), rounder);
    n = decltype(n)(Words(shifted.native) - Words(rounder.native));
    // log(2) in two parts. The first has few bits, so its product is exact.
    const Floats whole = shifted - rounder;
    const Floats r = fma(whole, Floats(2.1219444005469057e-4), fma(whole, Floats(-0.693359375), x));
    // Taylor's series. The next term is 2e-8 of the sum.
    fraction = fma(polynomial(r, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040), r * r, r);
  }
};

// 2^n for n from -126 to 127, and infinity for 128.
POSTOPS_INLINE Floats power_of_two(NativeVector<int32_t> n) {
  return Floats::of(Floats::Native((Words(n) + 127) << 23));
}

POSTOPS_INLINE Floats bounded(Floats x, float low, float high) {
  return at_most(at_least(x, Floats(low)), Floats(high));
}

// Two scalings reach subnormal results, 0 and infinity.
POSTOPS_INLINE Floats exp(Floats x) {
  const Exponential e(bounded(x, -105, 89));
  const Floats half_scale = power_of_two(e.n >> 1);
  return fma(e.fraction, half_scale, half_scale) * power_of_two(e.n - (e.n >> 1));
}

// For x up to 88.
POSTOPS_INLINE Floats expm1(Floats x) {
  const Exponential e(at_least(x, Floats(-20)));
  const Floats scale = power_of_two(e.n);
  return fma(e.fraction, scale, scale - 1);
}

POSTOPS_INLINE Floats tanh(Floats x) {
  const Words sign = Words(x.native) & 0x80000000u;
  const Floats magnitude = Floats::of(Floats::Native(Words(x.native) ^ sign));
  const Floats t = expm1(at_most(magnitude + magnitude, Floats(20)));
  return Floats::of(Floats::Native(Words((t / (t + 2)).native) | sign));
}

POSTOPS_INLINE Doubles sigmoid(Doubles x) { return 1 / (1 + exp(-x)); }

// One scaling is enough: 1 hides a tiny exponential, and a huge one may as well be infinite.
POSTOPS_INLINE Floats sigmoid(Floats x) {
  const Exponential e(bounded(-x, -20, 89));
  return 1 / fma(e.fraction + 1, power_of_two(e.n), Floats(1));
}

POSTOPS_INLINE Doubles normal_cdf(Doubles x) { return erfc(x * -0.7071067811865476) * 0.5; }

// Abramowitz and Stegun's formula 7.1.26 for erfc, which is good to 1.5e-7.
POSTOPS_INLINE Floats normal_cdf(Floats x) {
  const Floats magnitude = Floats::of(Floats::Native(Words(x.native) & 0x7fffffffu));
  const Floats t = 1 / fma(magnitude, Floats(0.3275911 * 0.7071067811865476), Floats(1));
  const Floats tail = polynomial(t, 0.254829592 / 2, -0.284496736 / 2, 1.421413741 / 2,
                                 -1.453152027 / 2, 1.061405429 / 2) *
                      t * exp(x * x * -0.5);
  return select(x < 0, tail, 1 - tail);
}

template <class F, class T>
[[gnu::noinline]] Vec<T> saturated(F, const At<Vec<T>>& x) {
  T v[kLanes<T>], o[kLanes<T>];
  write(v, x.v.native);
  write(o, x.o.native);
  for (int i = 0; i < kLanes<T>; ++i) {
    v[i] = saturate<T>(F::template exact<Exact<T>>(v[i], o[i], x.b.native[0]));
  }
  return Vec<T>::of(read<NativeVector<T>>(v));
}

}  // namespace
}  // namespace postops::cpu
