// The arithmetic of a normalisation, on any range of its elements.
#pragma once

#include "kernels/cpu/norm/lines.h"

namespace postops::cpu {
namespace {

// Contiguous elements within one plane, one line of `width` columns, or one row.
struct Segment {
  int64_t begin, count, column;
  int64_t set, coefficient;  // the index of its first element's coefficients
};

template <class Function>
POSTOPS_INLINE void for_each_segment(const NormPass& norm, int64_t begin, int64_t end,
                                     Function function) {
  const bool in_planes = norm.sets == Sets::kPlanes;
  const int64_t line = in_planes ? norm.set_length : norm.width;
  int64_t set = begin / norm.set_length, distinct = set % norm.distinct_sets;
  int64_t left = (set + 1) * norm.set_length - begin, column = (norm.set_length - left) % line;
  while (begin < end) {
    const int64_t count = smaller(smaller(end - begin, left), line - column);
    function(Segment{begin, count, column, set, in_planes ? distinct : distinct * line + column});
    begin += count, left -= count, column = 0;
    if (left > 0) continue;
    left = norm.set_length, ++set;
    if (++distinct == norm.distinct_sets) distinct = 0;
  }
}

template <class S>
class NormLines {
  using T = ComputedFor<S>;
  using V = Vec<T>;

 public:
  explicit NormLines(const NormPass& norm) : norm_(norm), x_(static_cast<const S*>(norm.input)) {}

  void measure(int64_t begin, int64_t end, Slot* slots) const {
    if (norm_.sets == Sets::kPlanes) {
      return for_each_segment(norm_, begin, end, [&](const Segment& plane) {
        *slots++ = moments_of(x_ + plane.begin, plane.count);
      });
    }
    for (int64_t stop; begin < end; begin = stop, slots += norm_.width) {
      stop = smaller(end, (begin / norm_.set_length + 1) * norm_.set_length);
      measure_columns(begin, stop, slots);
    }
  }

  void measure_row(int64_t row) const {
    const Slot moments = moments_of(x_ + row * norm_.width, norm_.width);
    norm_.mean[row] = moments.first;
    norm_.inverse_deviation[row] = 1 / __builtin_sqrt(moments.second / moments.count + norm_.eps);
  }

  // Element `begin` goes to result[0]. The same elements of `written_next` are prefetched.
  template <class Result>
  [[gnu::noinline, gnu::flatten]] void normalise(int64_t begin, int64_t end, Result* result,
                                                 const S* written_next) const {
    if (norm_.sets == Sets::kRows) {
      return for_each_segment(norm_, begin, end, [&](const Segment& s) {
        const Row row = row_at(s.set);
        const S* x = x_ + s.begin;
        const T* weight = array(norm_.coefficients.scale) + s.column;
        const T* bias = array(norm_.coefficients.shift) + s.column;
        Result* y = result + (s.begin - begin);
        for_each_vector<T>(s.count, [=](const auto& v) {
          v.expect(written_next + s.begin), v.expect(x, kNormBlock);
          v.store(y, fma(row.normalised(v.load(x)), v.load(weight), v.load(bias)));
        });
      });
    }
    for_each_affine_segment(begin, end, [&](const Segment& s, auto, auto affine) {
      const S* x = x_ + s.begin;
      Result* y = result + (s.begin - begin);
      for_each_vector<T>(s.count, [=](const auto& v) {
        v.expect(written_next + s.begin);
        v.store(y, affine(v, v.fetch(x)));
      });
    });
  }

  // `slots` begin with those of `first_set`. It prefetches so many elements `ahead`.
  [[gnu::flatten]] void add_gradient_sums(const S* grad, int64_t begin, int64_t end, Slot* slots,
                                          int64_t first_set, int64_t ahead,
                                          ColumnSums<T>& columns) const {
    for_each_segment(norm_, begin, end, [&](const Segment& s) {
      const S *x = x_ + s.begin, *g = grad + s.begin;
      const T* center = array(norm_.coefficients.center) + s.coefficient;
      Slot* own = slots + (s.set - first_set) * norm_.width;
      if (norm_.sets == Sets::kPlanes) {
        const V middle = *center;
        const TwoSums sums = sum_line<T>(s.count, [=](auto& v, int64_t at, V& first, V& second) {
          v.expect(g + at, ahead), v.expect(x + at, ahead);
          first = v.load(g + at), second = first * (v.load(x + at) - middle);
        });
        own->first += sums.first, own->second += sums.second;
        return;
      }
      columns.aim_at(own);
      T *first = columns.first() + s.column, *second = columns.second() + s.column;
      for_each_vector<T>(s.count, [=](const auto& v) {
        v.expect(g, ahead), v.expect(x, ahead);
        const V incoming = v.load(g), centred = v.load(x) - v.load(center);
        v.store(first, v.load(first) + incoming);
        v.store(second, fma(incoming, centred, v.load(second)));
      });
    });
  }

  [[gnu::flatten]] void finish_backward(const void* factors, const S* grad, S* input_grad,
                                        int64_t begin, int64_t end) const {
    for_each_affine_segment(begin, end, [&](const Segment& s, auto reader_of, auto affine) {
      const S *x = x_ + s.begin, *g = grad + s.begin;
      S* result = input_grad + s.begin;
      const auto factor = reader_of(factors);
      for_each_vector<T>(s.count, [=](const auto& v) {
        v.store(result, fma(v.fetch(g), factor(v), affine(v, v.fetch(x))));
      });
    });
  }

  // Adds the bias's and the weight's terms to `columns`, unless `slots` is null.
  [[gnu::flatten]] void row_backward(int64_t index, const S* grad, S* input_grad, Slot* slots,
                                     ColumnSums<T>& columns) const {
    const int64_t width = norm_.width;
    const Row row = row_at(index);
    const S *x = x_ + index * width, *g = grad + index * width;
    S* result = input_grad + index * width;
    const T* weight = array(norm_.coefficients.scale);
    const TwoSums sums = sum_line<T>(width, [=](auto& v, int64_t at, V& first, V& second) {
      v.expect(result + at);
      first = v.load(g + at) * v.load(weight + at);
      second = first * row.normalised(v.load(x + at));
    });
    const double factor = -norm_.inverse_deviation[index] / width;
    const V slope = factor * sums.second, shift = norm_.is_centred ? factor * sums.first : 0;
    if (slots) columns.aim_at(slots);
    T *first = columns.first(), *second = columns.second();
    for_each_vector<T>(width, [=](const auto& v) {
      v.expect(g + width), v.expect(x + width);
      const V incoming = v.load(g), normalised = row.normalised(v.load(x));
      v.store(result, fma(incoming * v.load(weight), row.scale, fma(normalised, slope, shift)));
      if (!slots) return;
      v.store(first, v.load(first) + incoming);
      v.store(second, fma(incoming, normalised, v.load(second)));
    });
  }

 private:
  // Deviations are taken from the mean of the first eighth. That is within three standard
  // deviations of the true mean, so their squares hardly cancel.
  static constexpr int64_t kPivotFraction = 8;

  static const T* array(const void* data) { return static_cast<const T*>(data); }

  static Slot moments_from(double count, double pivot, TwoSums sums) {
    if (count == 0) return {};
    const double drift = sums.first / count, squares = sums.second - sums.first * drift;
    return {count, pivot + drift, squares < 0 ? 0 : squares};
  }

  [[gnu::flatten]] Slot moments_of(const S* x, int64_t count) const {
    const auto sums_about = [=](V pivot, int64_t length) {
      return sum_line<T>(length, [=](auto& v, int64_t at, V& first, V& second) {
        first = v.fetch(x + at) - pivot, second = first * first;
      });
    };
    if (!norm_.is_centred) return {double(count), 0, sums_about(0, count).second};
    // Of so few, no element is further than eight standard deviations from the mean.
    if (count <= 64) return moments_from(count, T(*x), sums_about(T(*x), count));
    const int64_t some = smaller(count, larger(count / kPivotFraction, kLanes<T>));
    const T pivot = sums_about(0, some).first / some;
    return moments_from(count, pivot, sums_about(pivot, count));
  }

  // The range lies within one set.
  [[gnu::flatten]] void measure_columns(int64_t begin, int64_t end, Slot* slots) const {
    const int64_t width = norm_.width, first_column = begin % norm_.set_length % width;
    const std::unique_ptr<T[]> pivots(new T[width]());
    ColumnSums<T> columns(width);
    // Leaves the count and the two sums about the pivots in each slot.
    const auto add_up = [&](int64_t length) {
      const int64_t lines = length / width, more = length % width;
      for (int64_t i = 0; i < width; ++i) {
        const int64_t place = i - first_column + (i < first_column ? width : 0);
        slots[i] = {double(lines + (place < more)), 0, 0};
      }
      for_each_segment(norm_, begin, begin + length, [&](const Segment& s) {
        columns.aim_at(slots);
        const S* x = x_ + s.begin;
        const T* pivot = pivots.get() + s.column;
        T *first = columns.first() + s.column, *second = columns.second() + s.column;
        for_each_vector<T>(s.count, [=](const auto& v) {
          const V deviation = v.fetch(x) - v.load(pivot);
          v.store(first, v.load(first) + deviation);
          v.store(second, fma(deviation, deviation, v.load(second)));
        });
      });
      columns.flush();
    };
    add_up(smaller(end - begin, larger((end - begin) / kPivotFraction, width)));
    for (int64_t i = 0; i < width; ++i) pivots[i] = slots[i].first / slots[i].count;
    add_up(end - begin);
    for (int64_t i = 0; i < width; ++i) {
      slots[i] = moments_from(slots[i].count, pivots[i], {slots[i].first, slots[i].second});
    }
  }

  struct Row {
    V center, scale, shift;

    POSTOPS_INLINE V normalised(V x) const { return fma(x - center, scale, shift); }
  };

  // The shift makes up for what rounding took from the mean.
  POSTOPS_INLINE Row row_at(int64_t row) const {
    const double mean = norm_.mean[row], scale = norm_.inverse_deviation[row];
    return {T(mean), scale, T(mean) == mean ? -0.0 : (T(mean) - mean) * scale};
  }

  // Calls function(segment, reader_of, affine). `reader_of(array)(vector)` gives the coefficients
  // for a vector of the segment, and `affine(vector, x)` is (x - center) * scale + shift.
  template <class Function>
  POSTOPS_INLINE void for_each_affine_segment(int64_t begin, int64_t end, Function function) const {
    const auto with_readers = [&](const Segment& s, auto reader_of) {
      const auto center = reader_of(norm_.coefficients.center);
      const auto scale = reader_of(norm_.coefficients.scale);
      const auto shift = reader_of(norm_.coefficients.shift);
      function(s, reader_of,
               [=](const auto& v, V x) { return fma(x - center(v), scale(v), shift(v)); });
    };
    for_each_segment(norm_, begin, end, [&](const Segment& s) {
      if (norm_.sets == Sets::kPlanes) {
        with_readers(s, [&](const void* all) {
          return [value = V(array(all)[s.coefficient])](const auto&) { return value; };
        });
      } else {
        with_readers(s, [&](const void* all) {
          return [line = array(all) + s.coefficient](const auto& v) { return v.load(line); };
        });
      }
    });
  }

  const NormPass& norm_;
  const S* x_;
};

}  // namespace
}  // namespace postops::cpu
