// Winograd's F(4x4, 3x3) makes a tile of 4 x 4 outputs from 6 x 6 inputs in 36 multiplications,
// where the definition takes 144. It evaluates the inputs and the filter as polynomials at six
// points in each direction, multiplies the values, and interpolates.
//
// The points are 0, +-5/8, +-3/2 and infinity. The textbook's +-1 and +-2 have twice the error.
#pragma once

#include <array>

#include "kernels/cpu/vector.h"

namespace postops::cpu {
namespace {
namespace winograd {

constexpr int kSide = 6, kPoints = kSide * kSide;
constexpr double kA = 0.625, kB = 1.5, kAA = kA * kA, kBB = kB * kB;
// The weights of Lagrange's formula for 0, for +-a and for +-b.
constexpr double kAtZero = 1 / (kAA * kBB);
constexpr double kAtA = 1 / (2 * kAA * (kAA - kBB)), kAtB = 1 / (2 * kBB * (kBB - kAA));

// Each transform takes a line of kFrom values to one of kTo.
template <int kFromCount, int kToCount>
struct LineTransform {
  static constexpr int kFrom = kFromCount, kTo = kToCount;
  using From = std::array<Floats, kFrom>;
  using To = std::array<Floats, kTo>;
};

struct OfInput : LineTransform<6, 6> {
  static POSTOPS_INLINE To line(const From& d) {
    const Floats even_a = fma(d[2], Floats(-kBB), d[4]), odd_a = fma(d[1], Floats(-kBB), d[3]);
    const Floats even_b = fma(d[2], Floats(-kAA), d[4]), odd_b = fma(d[1], Floats(-kAA), d[3]);
    return {fma(fma(d[0], Floats(-kAA), d[2]), Floats(-kBB), even_b),
            fma(odd_a, Floats(kA), even_a),
            fma(odd_a, Floats(-kA), even_a),
            fma(odd_b, Floats(kB), even_b),
            fma(odd_b, Floats(-kB), even_b),
            fma(odd_b, Floats(-kBB), fma(d[3], Floats(-kAA), d[5]))};
  }
};

struct OfFilter : LineTransform<3, 6> {
  static POSTOPS_INLINE To line(const From& w) {
    const Floats even_a = fma(w[2], Floats(kAA), w[0]) * kAtA;
    const Floats even_b = fma(w[2], Floats(kBB), w[0]) * kAtB;
    return {w[0] * kAtZero,
            fma(w[1], Floats(kA * kAtA), even_a),
            fma(w[1], Floats(-kA * kAtA), even_a),
            fma(w[1], Floats(kB * kAtB), even_b),
            fma(w[1], Floats(-kB * kAtB), even_b),
            w[2]};
  }
};

struct ToOutput : LineTransform<6, 4> {
  static POSTOPS_INLINE To line(const From& m) {
    const Floats even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4],
                 odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, fma(odd_a, Floats(kA), odd_b * kB),
            fma(even_a, Floats(kAA), even_b * kBB),
            fma(odd_a, Floats(kA * kAA), fma(odd_b, Floats(kB * kBB), m[5]))};
  }
};

// The weight's gradient takes the transposes of the last two.

struct OfOutputGrad : LineTransform<4, 6> {
  static POSTOPS_INLINE To line(const From& g) {
    const Floats even_a = fma(g[2], Floats(kAA), g[0]), odd_a = fma(g[3], Floats(kAA), g[1]);
    const Floats even_b = fma(g[2], Floats(kBB), g[0]), odd_b = fma(g[3], Floats(kBB), g[1]);
    return {g[0],
            fma(odd_a, Floats(kA), even_a),
            fma(odd_a, Floats(-kA), even_a),
            fma(odd_b, Floats(kB), even_b),
            fma(odd_b, Floats(-kB), even_b),
            g[3]};
  }
};

struct ToFilterGrad : LineTransform<6, 3> {
  static POSTOPS_INLINE To line(const From& u) {
    const Floats even_a = (u[1] + u[2]) * kAtA, even_b = (u[3] + u[4]) * kAtB;
    return {fma(u[0], Floats(kAtZero), even_a + even_b),
            fma(u[1] - u[2], Floats(kA * kAtA), (u[3] - u[4]) * (kB * kAtB)),
            fma(even_a, Floats(kAA), fma(even_b, Floats(kBB), u[5]))};
  }
};

// Transforms a square along both sides. `load` and `store` take a position in reading order.
template <class Transform, class Load, class Store>
POSTOPS_INLINE void transform(Load load, Store store) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  typename Transform::To columns[kFrom];
  unrolled<kFrom>([&](int x) {
    typename Transform::From column;
    unrolled<kFrom>([&](int y) { column[y] = load(y * kFrom + x); });
    columns[x] = Transform::line(column);
  });
  unrolled<kTo>([&](int y) {
    typename Transform::From row;
    unrolled<kFrom>([&](int x) { row[x] = columns[x][y]; });
    const typename Transform::To values = Transform::line(row);
    unrolled<kTo>([&](int x) { store(y * kTo + x, values[x]); });
  });
}

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
