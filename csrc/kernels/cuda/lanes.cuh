// The functions that formulas call, for one value in a CUDA thread.
#pragma once

#include <cuda_runtime.h>

#include "kernels/common/formulas.h"

namespace postops::cuda {

template <class T>
struct OneValue : Comparisons<T> {
  using Scalar = T;
  using Native = T;
  using Wrapping = std::conditional_t<std::is_floating_point_v<T>, T,
                                      std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;
};

template <class T>
using Lane = Lanes<OneValue<T>>;
using Float = Lane<float>;
using Double = Lane<double>;

// These pass on a NaN in `v`. at_least(-0.0, 0.0) is +0.0; PyTorch's sign varies by release.
template <class T>
POSTOPS_INLINE Lane<T> at_least(Lane<T> v, Lane<T> bound) {
  return select(v <= bound, bound, v);
}
template <class T>
POSTOPS_INLINE Lane<T> at_most(Lane<T> v, Lane<T> bound) {
  return select(v >= bound, bound, v);
}

// From Ampere on, one instruction passes on a NaN from either side.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
POSTOPS_INLINE Float maximum(Float x, Float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x.native) : "f"(y.native));
  return x;
}
POSTOPS_INLINE Float minimum(Float x, Float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x.native) : "f"(y.native));
  return x;
}
POSTOPS_INLINE Float at_least(Float v, Float bound) { return maximum(v, bound); }
POSTOPS_INLINE Float at_most(Float v, Float bound) { return minimum(v, bound); }
#endif

template <class T>
POSTOPS_INLINE Lane<T> fma(Lane<T> x, Lane<T> y, Lane<T> z) {
  return x * y + z;
}
POSTOPS_INLINE Float fma(Float x, Float y, Float z) { return ::fmaf(x.native, y.native, z.native); }
POSTOPS_INLINE Double fma(Double x, Double y, Double z) {
  return ::fma(x.native, y.native, z.native);
}

#define POSTOPS_FROM_LIBM(name)                                      \
  POSTOPS_INLINE Float name(Float x) { return ::name##f(x.native); } \
  POSTOPS_INLINE Double name(Double x) { return ::name(x.native); }
POSTOPS_FROM_LIBM(exp)
POSTOPS_FROM_LIBM(expm1)
POSTOPS_FROM_LIBM(log)
POSTOPS_FROM_LIBM(log1p)
POSTOPS_FROM_LIBM(sqrt)
POSTOPS_FROM_LIBM(tanh)
#undef POSTOPS_FROM_LIBM

POSTOPS_INLINE Float nearest(Float x) { return ::rintf(x.native); }
POSTOPS_INLINE Double nearest(Double x) { return ::rint(x.native); }

// For divisors of at least 1. Good to 2 ulp, and a fifth of the instructions of a true division.
POSTOPS_INLINE Float reciprocal(Float x) { return __fdividef(1.0f, x.native); }
POSTOPS_INLINE Double reciprocal(Double x) { return 1 / x; }

template <class T>
POSTOPS_INLINE Lane<T> sigmoid(Lane<T> x) {
  return reciprocal(1 + exp(-x));
}

POSTOPS_INLINE Double normal_cdf(Double x) {
  return ::fma(::erf(x.native * 0.7071067811865476), 0.5, 0.5);
}
// It takes half the instructions of erff, which would make GELU's backward slower than memory.
POSTOPS_INLINE Float normal_cdf(Float x) {
  const Float tail = ::exp2f(log2_normal_tail(Float(::fabsf(x.native))).native);
  return select(x < 0, tail, 1 - tail);
}

template <class F, class T>
POSTOPS_INLINE Lane<T> saturated(F, const At<Lane<T>>& x) {
  return saturate<T>(F::template exact<Exact<T>>(x.v.native, x.o.native, x.b.native));
}

}  // namespace postops::cuda
