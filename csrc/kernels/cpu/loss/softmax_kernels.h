// The softmax of a block of logits: its rows' moments, and its gradient.
//
// A long contiguous row is a "line", and fills the vectors by itself. Any other rows are "columns",
// and take one lane each.
#pragma once

#include <limits>

#include "kernels/common/softmax_pass.h"
#include "kernels/cpu/chain/runs.h"
#include "kernels/cpu/math.h"
#include "kernels/cpu/norm/lines.h"

namespace postops::cpu {
namespace {

// One scaling is enough, since a subnormal probability may as well be 0.
POSTOPS_INLINE Floats exp_below_one(Floats x) {
  const Exponential e(at_least(x, Floats(-88)));
  return e.mantissa() * e.scale();
}
POSTOPS_INLINE Doubles exp_below_one(Doubles x) { return exp(x); }

template <class V>
POSTOPS_INLINE V tilted_term(V below) {
  return exp_below_one(below) * at_least(below, V(kVanishingExponent));
}

template <class Stored>
class Softmax {
  using T = ComputedFor<Stored>;
  using V = Vec<T>;
  static constexpr int64_t kWidth = kLanes<T>;
  static constexpr T kLowest = std::numeric_limits<T>::lowest();

 public:
  explicit Softmax(const SoftmaxPass& pass)
      : pass_(pass),
        smoothing_(static_cast<const T*>(pass.smoothing)),
        is_detailed_(pass.is_detailed) {}

  [[gnu::flatten]] void measure(int64_t begin, int64_t end) const {
    visit_rows(
        begin, end, [&](int64_t row) { measure_line(row); },
        [&](int64_t row, int64_t count) { measure_columns(row, count); });
  }

  [[gnu::flatten]] void differentiate(int64_t begin, int64_t end) const {
    visit_rows(
        begin, end, [&](int64_t row) { differentiate_line(row); },
        [&](int64_t row, int64_t count) { differentiate_columns(row, count); });
  }

 private:
  template <class ForLine, class ForColumns>
  void visit_rows(int64_t row, int64_t end, ForLine for_line, ForColumns for_columns) const {
    const int64_t inner = pass_.inner;
    if (inner == 1 && pass_.classes >= kShortestLineOfClasses) {
      for (; row < end; ++row) for_line(row);
    }
    while (row < end) {
      int64_t count = smaller(end - row, kSoftmaxColumns);
      if (inner > 1) count = smaller(count, inner - row % inner);
      for_columns(row, count);
      row += count;
    }
  }

  static V load(const Stored* from) { return load_vector(from); }
  static void store(Stored* to, V x) { store_vector(to, x); }

  // Lanes past `count` repeat the last element.
  static V load(const Stored* from, int64_t count, int64_t apart) {
    if (count >= kWidth && apart == 1) return load(from);
    Stored lanes[kWidth];
    unrolled<kWidth>([&](int i) { lanes[i] = from[smaller(int64_t(i), count - 1) * apart]; });
    return load(lanes);
  }

  static void store(Stored* to, int64_t count, int64_t apart, V x) {
    if (count >= kWidth && apart == 1) return store(to, x);
    Stored lanes[kWidth];
    store(lanes, x);
    for (int64_t i = 0; i < smaller(count, kWidth); ++i) to[i * apart] = lanes[i];
  }

  static T value_at(const Stored* element) { return load(element, 1, 1).native[0]; }

  int64_t offset_of(int64_t row, const LogitStrides& strides) const {
    return row / pass_.inner * strides.outer + row % pass_.inner;
  }
  const Stored* logits_of(int64_t row) const {
    return static_cast<const Stored*>(pass_.logits) + offset_of(row, pass_.strides);
  }
  Stored* grad_of(int64_t row) const {
    return static_cast<Stored*>(pass_.written) + offset_of(row, pass_.written_strides);
  }
  T& number(int line, int64_t row) const {
    return static_cast<T*>(pass_.numbers)[line * pass_.numbers_stride + row];
  }

  // The row's label among this block's classes, or -1.
  int64_t own_label(int64_t row) const {
    const int64_t label = pass_.labels[row] - pass_.first_class;
    return label >= 0 && label < pass_.classes ? label : -1;
  }

  void write_moments(int64_t row, T largest, T sum, T smoothed) const {
    const int64_t label = own_label(row);
    number(kLargest, row) = largest, number(kSum, row) = sum, number(kSmoothed, row) = smoothed;
    number(kPicked, row) = label < 0 ? 0 : value_at(logits_of(row) + label * pass_.strides.classes);
  }

  void write_details(int64_t row, T tilted, int64_t top) const {
    number(kTilted, row) = tilted;
    number(kTop, row) = value_at(logits_of(row) + top * pass_.strides.classes);
    number(kTopGroup, row) = (pass_.first_class + top) / kClassesInAGroup;
    number(kTopPlace, row) = (pass_.first_class + top) % kClassesInAGroup;
  }

  // The first class whose logit passes the test, or -1.
  template <class Test>
  int64_t first_of_line(const Stored* x, Test test) const {
    for (int64_t c = 0; c < pass_.classes; c += kWidth) {
      const int64_t start = smaller(c, pass_.classes - kWidth);
      if (const uint64_t lanes = bits_of(test(load(x + start))))
        return start + __builtin_ctzll(lanes);
    }
    return -1;
  }

  // term(c) gives the vector that starts at class c. The last vector overlaps the one before.
  template <class Term>
  double sum_of_line(Term term) const {
    const int64_t whole = pass_.classes - pass_.classes % kWidth, last = pass_.classes - kWidth;
    double total = 0;
    for (int64_t c = 0; c < whole;) {
      V sums = 0;
      for (const int64_t stop = smaller(c + kTermsInALane * kWidth, whole); c < stop; c += kWidth) {
        sums = sums + term(c);
      }
      unrolled<kWidth>([&](int i) { total += sums.native[i]; });
    }
    if (whole == pass_.classes) return total;
    const V rest = term(last);
    for (int64_t i = whole - last; i < kWidth; ++i) total += rest.native[i];
    return total;
  }

  void measure_line(int64_t row) const {
    if (pass_.labels[row] < 0) {
      if (is_detailed_) write_details(row, 0, 0);
      return write_moments(row, 0, 1, 0);
    }
    const Stored* x = logits_of(row);
    const int64_t last = pass_.classes - kWidth;
    V tops[4] = {kLowest, kLowest, kLowest, kLowest};
    for (int64_t c = 0; c < pass_.classes; c += 4 * kWidth) {
      unrolled<4>(
          [&](int v) { tops[v] = at_least(tops[v], load(x + smaller(c + v * kWidth, last))); });
    }
    const V lanes = at_least(at_least(tops[0], tops[1]), at_least(tops[2], tops[3]));
    T largest = kLowest;
    unrolled<kWidth>(
        [&](int i) { largest = lanes.native[i] > largest ? lanes.native[i] : largest; });
    const V shift = largest;
    const double sum = sum_of_line([&](int64_t c) { return exp_below_one(load(x + c) - shift); });
    const auto smoothed = [&](int64_t c) {
      return (load(x + c) - shift) * read_vector<T>(smoothing_ + c);
    };
    write_moments(row, largest, sum, smoothing_ ? sum_of_line(smoothed) : 0);
    if (!is_detailed_) return;
    // As in PyTorch, a NaN is above every number. A row of -inf has no logit that reaches `shift`.
    int64_t top = sum != sum ? first_of_line(x, [](V v) { return v != v; }) : -1;
    if (top < 0) top = first_of_line(x, [&](V v) { return v >= shift; });
    write_details(row, sum_of_line([&](int64_t c) { return tilted_term(load(x + c) - shift); }),
                  top < 0 ? 0 : top);
  }

  void measure_columns(int64_t row, int64_t count) const {
    constexpr int64_t kVectors = kSoftmaxColumns / kWidth;
    const int64_t apart = pass_.inner > 1 ? 1 : pass_.strides.outer;
    const Stored* first = logits_of(row);
    const auto for_each_vector = [&](auto function) {
      for (int64_t c = 0; c < pass_.classes; ++c) {
        const Stored* x = first + c * pass_.strides.classes;
        for (int64_t i = 0; i < count; i += kWidth) {
          function(i / kWidth, c, load(x + i * apart, count - i, apart));
        }
      }
    };
    V largest[kVectors], sums[kVectors], smoothed[kVectors];
    for (int64_t v = 0; v < kVectors; ++v) largest[v] = kLowest, sums[v] = smoothed[v] = 0;
    for_each_vector([&](int64_t v, int64_t, V x) { largest[v] = at_least(largest[v], x); });
    for_each_vector([&](int64_t v, int64_t c, V x) {
      sums[v] = sums[v] + exp_below_one(x - largest[v]);
      if (smoothing_) smoothed[v] = smoothed[v] + (x - largest[v]) * smoothing_[c];
    });
    for (int64_t i = 0; i < count; ++i) {
      const int64_t v = i / kWidth, lane = i % kWidth;
      write_moments(row + i, largest[v].native[lane], sums[v].native[lane],
                    smoothed[v].native[lane]);
    }
    if (!is_detailed_) return;
    V tilted[kVectors], top[kVectors], top_class[kVectors];
    for (int64_t v = 0; v < kVectors; ++v) {
      tilted[v] = top_class[v] = 0, top[v] = -std::numeric_limits<T>::infinity();
    }
    for_each_vector([&](int64_t v, int64_t c, V x) {
      tilted[v] = tilted[v] + tilted_term(x - largest[v]);
      const auto has_nan = top[v] != top[v], is_lower = x <= top[v];
      top_class[v] = select(has_nan, top_class[v], select(is_lower, top_class[v], V(c)));
      top[v] = select(has_nan, top[v], select(is_lower, top[v], x));
    });
    for (int64_t i = 0; i < count; ++i) {
      const int64_t v = i / kWidth, lane = i % kWidth;
      write_details(row + i, tilted[v].native[lane], int64_t(top_class[v].native[lane]));
    }
  }

  // `less` is what the smoothing and the label take off.
  V gradient(V x, V shift, V scale, V tilt, V less) const {
    const V below = x - shift;
    if (is_detailed_) scale = scale + tilt * at_least(below, V(kVanishingExponent));
    return exp_below_one(below) * scale - less;
  }

  T tilt_of(int64_t row) const { return is_detailed_ ? number(kTilt, row) : 0; }

  void differentiate_label(int64_t row, int64_t label, T picked) const {
    const T smoothed = smoothing_ ? smoothing_[label] * number(kSmoothingScale, row) : 0;
    store(grad_of(row) + label * pass_.written_strides.classes, 1, 1,
          gradient(picked, number(kShift, row), number(kSoftmaxScale, row), tilt_of(row),
                   number(kHit, row) + smoothed));
  }

  void differentiate_line(int64_t row) const {
    Stored* grad = grad_of(row);
    if (pass_.labels[row] < 0) {
      std::memset(static_cast<void*>(grad), 0, pass_.classes * sizeof(Stored));
      return;
    }
    const Stored* x = logits_of(row);
    const V shift = number(kShift, row), scale = number(kSoftmaxScale, row), tilt = tilt_of(row);
    const V smoothing_scale = number(kSmoothingScale, row);
    const auto gradient_at = [&](int64_t c) {
      const V less = smoothing_ ? read_vector<T>(smoothing_ + c) * smoothing_scale : V(0);
      return gradient(load(x + c), shift, scale, tilt, less);
    };
    // The last vector and the label's logit are read before anything is written over them.
    const int64_t last = pass_.classes - kWidth, label = own_label(row);
    const V at_end = gradient_at(last);
    const T picked = label < 0 ? 0 : value_at(x + label);
    for (int64_t c = 0; c < last; c += kWidth) store(grad + c, gradient_at(c));
    store(grad + last, at_end);
    if (label >= 0) differentiate_label(row, label, picked);
  }

  void differentiate_columns(int64_t row, int64_t count) const {
    const bool is_planar = pass_.inner > 1;
    const int64_t apart = is_planar ? 1 : pass_.strides.outer;
    const int64_t grad_apart = is_planar ? 1 : pass_.written_strides.outer;
    T slopes[kSlopes][kSoftmaxColumns] = {}, counts[kSoftmaxColumns] = {}, picked[kSoftmaxColumns];
    const Stored* x = logits_of(row);
    Stored* grad = grad_of(row);
    for (int64_t i = 0; i < count; ++i) {
      for (int line = 0; line < kPlainSlopes; ++line) slopes[line][i] = number(line, row + i);
      slopes[kTilt][i] = tilt_of(row + i), counts[i] = pass_.labels[row + i] >= 0;
      const int64_t label = own_label(row + i);
      picked[i] = label < 0 ? 0 : value_at(x + i * apart + label * pass_.strides.classes);
    }
    for (int64_t c = 0; c < pass_.classes; ++c) {
      for (int64_t i = 0; i < count; i += kWidth) {
        const auto of = [&](int line) { return read_vector<T>(&slopes[line][i]); };
        const V less = smoothing_ ? of(kSmoothingScale) * smoothing_[c] : V(0);
        const V logits = load(x + c * pass_.strides.classes + i * apart, count - i, apart);
        const V grads = gradient(logits, of(kShift), of(kSoftmaxScale), of(kTilt), less);
        // An ignored row gets zeros, whatever its logits.
        store(grad + c * pass_.written_strides.classes + i * grad_apart, count - i, grad_apart,
              select(read_vector<T>(counts + i) != 0, grads, V(0)));
      }
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t label = own_label(row + i);
      if (label >= 0) differentiate_label(row + i, label, picked[i]);
    }
  }

  const SoftmaxPass& pass_;
  const T* smoothing_;
  const bool is_detailed_;  // A copy, which no store to the gradient could change.
};

void softmax_measure(const SoftmaxPass& pass, int64_t begin, int64_t end) {
  with_stored_type(pass.dtype,
                   [&](auto stored) { Softmax<decltype(stored)>(pass).measure(begin, end); });
}

void softmax_differentiate(const SoftmaxPass& pass, int64_t begin, int64_t end) {
  with_stored_type(pass.dtype,
                   [&](auto stored) { Softmax<decltype(stored)>(pass).differentiate(begin, end); });
}

}  // namespace
}  // namespace postops::cpu
