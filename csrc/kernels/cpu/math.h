// The functions that formulas call, for CPU vectors.
#pragma once

#include "kernels/common/formulas.h"
#include "kernels/cpu/vector.h"

namespace postops::cpu {
namespace {

template <class T>
POSTOPS_INLINE Vec<T> reciprocal(Vec<T> x) {
  return 1 / x;
}

// Calls to Sleef spill every vector register. So float32 has inline forms below.
#define POSTOPS_FROM_ATEN(name)                                     \
  [[gnu::noinline]] Doubles name(Doubles x) {                       \
    return with_aten(x, [](auto vector) { return vector.name(); }); \
  }
POSTOPS_FROM_ATEN(exp)
POSTOPS_FROM_ATEN(expm1)
POSTOPS_FROM_ATEN(log)
POSTOPS_FROM_ATEN(log1p)
POSTOPS_FROM_ATEN(tanh)
#undef POSTOPS_FROM_ATEN

template <class T>
POSTOPS_INLINE Vec<T> sqrt(Vec<T> x) {
  POSTOPS_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) x.native[i] = std::sqrt(x.native[i]);
  return x;
}

// Ties go to the even number.
template <class T>
POSTOPS_INLINE Vec<T> nearest(Vec<T> x) {
  return with_aten(x, [](auto vector) { return vector.round(); });
}

// The coefficients below are minimax fits, by Lawson's iteration.

// Adding this rounds to an integer, and leaves that in the low bits with an exponent's bias.
constexpr float kRounder = 0x1.8p23 + 127;

// 2^n for n + kRounder: 0 for n = -127, and infinity for 128.
POSTOPS_INLINE Floats power_of_two(Floats rounded) {
  return Floats::of(Floats::Native(Words(rounded.native) << 23));
}

// exp(x) as 2^n exp(r), from x = n log(2) + r with |r| at most log(2) / 2.
class Exponential {
 public:
  POSTOPS_INLINE explicit Exponential(Floats x)
      : rounded_(fma(x, Floats(1.4426950408889634), Floats(kRounder))) {
    // log(2) in two parts. The first has few bits, so its product is exact.
    const Floats n = rounded_ - kRounder;
    r_ = fma(n, Floats(2.1219444005469057e-4), fma(n, Floats(-0.693359375), x));
  }

  POSTOPS_INLINE Floats rounded() const { return rounded_; }
  POSTOPS_INLINE Floats scale() const { return power_of_two(rounded_); }
  POSTOPS_INLINE Floats mantissa() const { return fma(fma(curve(), r_, Floats(1)), r_, Floats(1)); }
  POSTOPS_INLINE Floats mantissa_less_one() const { return fma(curve(), r_ * r_, r_); }

 private:
  // (exp(r) - 1 - r) / r^2, which gives exp(r) - 1 within 1.4e-8 of itself.
  POSTOPS_INLINE Floats curve() const {
    return polynomial(r_, 0.49999997, 0.166665435, 0.0416672006, 0.00836654101, 0.00138825236);
  }

  Floats rounded_, r_;
};

POSTOPS_INLINE Floats bounded(Floats x, float low, float high) {
  return at_most(at_least(x, Floats(low)), Floats(high));
}

// Two scalings, by half of n each, reach subnormal results, 0 and infinity.
POSTOPS_INLINE Floats exp(Floats x) {
  const Exponential e(bounded(x, -105, 89));
  const Floats half = fma(e.rounded() - kRounder, Floats(0.5), Floats(kRounder));
  return e.mantissa() * power_of_two(half) * power_of_two(e.rounded() - half + kRounder);
}

// For x up to 88.
POSTOPS_INLINE Floats expm1(Floats x) {
  const Exponential e(at_least(x, Floats(-20)));
  return fma(e.mantissa_less_one(), e.scale(), e.scale() - 1);
}

// For x from -0.5 to 1. With t = x / (1 + x / 2), it is 2 atanh(t / 2), fitted within 5e-9.
POSTOPS_INLINE Floats log1p(Floats x) {
  const Floats t = x / fma(x, Floats(0.5), Floats(1));
  const Floats curve = polynomial(t * t, 0.0833330229, 0.0125067281, 0.00218763854, 0.000547112373);
  return fma(curve * (t * t), t, t);
}

// From x = 2^n m, with m between the square roots of 1/2 and 2.
POSTOPS_INLINE Floats log(Floats x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const auto subnormal = x < 0x1p-126;
  const Words bits = Words(select(subnormal, x * 0x1p24, x).native) - kRootOfHalf;
  const Floats m = Floats::of(Floats::Native((bits & 0x7fffff) + kRootOfHalf));
  const auto exponent = NativeVector<int32_t>(bits) >> 23;
  const Floats n = Floats::of(__builtin_convertvector(exponent, Floats::Native)) -
                   select(subnormal, Floats(24), Floats(0));
  const Floats finite = fma(n, Floats(0.6931471805599453), log1p(m - 1));
  const Floats not_positive = select(x < 0, Floats(NAN), Floats(-INFINITY));
  return select(x <= 0, not_positive, select(x < INFINITY, finite, x));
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
  return 1 / fma(e.mantissa(), e.scale(), Floats(1));
}

// Sleef's erfc takes several times as long. With r = 1 / (|x| + 5), the tail is r exp(-x^2 / 2)
// times a smooth function of 1 - 10 r, which is interpolated here at Chebyshev's points, within
// 2e-17.
[[gnu::noinline]] Doubles normal_cdf(Doubles x) {
  const Doubles r = 1 / (select(x < 0, -x, x) + 5);
  const Doubles smooth = polynomial(
      fma(r, Doubles(-10), Doubles(1)), 0.769193049750063, -0.6653825028900568, 0.49530561596998063,
      -0.31353315667128584, 0.16502036617018967, -0.06911863870695671, 0.02079506680331947,
      -0.002993376760347635, -0.0007978694284287862, 0.0005448989774454366, -5.9375585163440916e-05,
      -4.976236467507681e-05, 1.6680843519640492e-05, 3.979457180792049e-06, -2.768861633372941e-06,
      -3.337060350835977e-07, 4.334561019475754e-07, 3.87533092243584e-08, -6.740161179772032e-08,
      -7.068045653980906e-09, 9.268659037027118e-09, 1.322102962781694e-09, -7.842796363635921e-10,
      -1.4191921893580604e-10);
  const Doubles tail = smooth * r * exp(x * x * -0.5);
  return select(x < 0, tail, 1 - tail);
}

POSTOPS_INLINE Floats normal_cdf(Floats x) {
  const Floats magnitude = Floats::of(Floats::Native(Words(x.native) & 0x7fffffffu));
  const Floats log2_tail = at_least(log2_normal_tail(magnitude), Floats(-127));
  const Floats rounded = log2_tail + kRounder;
  // 2^f for |f| up to 1/2, within 1e-7 of itself.
  const Floats tail = polynomial(log2_tail - (rounded - kRounder), 1, 0.693147004, 0.240222424,
                                 0.0555073358, 0.00967151672, 0.0013264739) *
                      power_of_two(rounded);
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
