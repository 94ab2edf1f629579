// Vector loops over contiguous lines of any length and floating dtype, for the normalisations.
#pragma once

#include <memory>

#include "kernels/cpu/chain/runs.h"
#include "kernels/cpu/chain/stream.h"
#include "kernels/cpu/norm/norm_pass.h"

namespace postops::cpu {
namespace {

// S is the stored type, here and in the normalisations.
template <class S>
using ComputedFor = std::conditional_t<std::is_same_v<S, double>, double, float>;

template <class Function>
POSTOPS_INLINE void with_stored_type(DType dtype, Function function) {
  if (dtype == DType::f32) return function(float{});
  if (dtype == DType::f64) return function(double{});
  if (dtype == DType::bf16) return function(c10::BFloat16{});
  function(c10::Half{});
}

template <class S>
POSTOPS_INLINE Vec<ComputedFor<S>> load_vector(const S* address) {
  if constexpr (std::is_same_v<S, c10::BFloat16>) {
    return read_bfloat16(address);
  } else if constexpr (std::is_same_v<S, c10::Half>) {
    return read_float16(address);
  } else {
    return read_vector<S>(address);
  }
}

template <class S>
POSTOPS_INLINE void store_vector(S* address, Vec<ComputedFor<S>> values) {
  if constexpr (sizeof(S) == 2) {
    const Words twice =
        (std::is_same_v<S, c10::Half> ? pack_float16 : pack_bfloat16)(values, values);
    std::memcpy(static_cast<void*>(address), &twice, kVectorBytes / 2);
  } else {
    write(address, values.native);
  }
}

// A loop's body sees its line through one of these three. `own` zeroes the lanes that it must not
// count, and `turn` picks one of kTurns accumulators, so that additions overlap.
constexpr int kTurns = 4;

template <class T>
struct WholeVector {
  int64_t offset;
  int turn;

  template <class S>
  POSTOPS_INLINE Vec<T> load(const S* line) const {
    return load_vector(line + offset);
  }
  // The same from a whole tensor, which may not be in the cache.
  template <class S>
  POSTOPS_INLINE Vec<T> fetch(const S* line) const {
    expect(line);
    return load(line);
  }
  // Asks for a later part of a tensor. Loops ask for what other loops will need too, so that memory
  // is never idle.
  template <class S>
  POSTOPS_INLINE void expect(const S* line, int64_t ahead = kPrefetchBytes / sizeof(S)) const {
    __builtin_prefetch(line + offset + ahead);
  }
  template <class S>
  POSTOPS_INLINE void store(S* line, Vec<T> values) const {
    store_vector(line + offset, values);
  }
  POSTOPS_INLINE Vec<T> own(Vec<T> values) const { return values; }
};

// It ends with the line, and so overlaps the vector before it.
template <class T>
struct LastVector : WholeVector<T> {
  typename Vec<T>::Mask is_new;

  template <class S>
  POSTOPS_INLINE void store(S* line, Vec<T> values) const {
    WholeVector<T>::store(line, select(is_new, values, this->load(line)));
  }
  POSTOPS_INLINE Vec<T> own(Vec<T> values) const { return select(is_new, values, Vec<T>(0)); }
};

template <class T>
struct ShortLine {
  int64_t count;
  static constexpr int turn = 0;

  template <class S>
  [[gnu::noinline]] Vec<T> load(const S* line) const {
    S padded[kLanes<T>] = {};
    std::memcpy(static_cast<void*>(padded), line, count * sizeof(S));
    return load_vector(padded);
  }
  template <class S>
  POSTOPS_INLINE Vec<T> fetch(const S* line) const {
    return load(line);
  }
  POSTOPS_INLINE void expect(const void*, int64_t = 0) const {}
  template <class S>
  [[gnu::noinline]] void store(S* line, Vec<T> values) const {
    S padded[kLanes<T>];
    store_vector(padded, values);
    std::memcpy(static_cast<void*>(line), padded, count * sizeof(S));
  }
  POSTOPS_INLINE Vec<T> own(Vec<T> values) const {
    return select(mask_of<T>((1u << count) - 1), values, Vec<T>(0));
  }
};

template <class T, int kUnrolled = 1, class Body>
POSTOPS_INLINE void for_each_vector(int64_t count, Body body) {
  constexpr int kStep = kLanes<T>;
  if (count < kStep) return body(ShortLine<T>{count});
  int64_t i = 0;
  if constexpr (kUnrolled > 1) {
    for (; i + kUnrolled * kStep <= count; i += kUnrolled * kStep) {
      unrolled<kUnrolled>([&](int turn) { body(WholeVector<T>{i + turn * kStep, turn}); });
    }
  }
  for (; i + kStep <= count; i += kStep) body(WholeVector<T>{i, 0});
  if (i < count) body(LastVector<T>{{count - kStep, 0}, mask_of<T>(~0u << (i + kStep - count))});
}

struct TwoSums {
  double first = 0, second = 0;
};

// `terms(vector, offset, first, second)` gives both terms, for a line that starts at `offset`.
template <class T, class Terms>
POSTOPS_INLINE TwoSums sum_line(int64_t count, Terms terms) {
  TwoSums totals;
  for (int64_t offset = 0; offset < count; offset += kNormBlock) {
    Vec<T> firsts[kTurns] = {0, 0, 0, 0}, seconds[kTurns] = {0, 0, 0, 0};
    for_each_vector<T, kTurns>(smaller(kNormBlock, count - offset), [&](const auto& vector) {
      Vec<T> first, second;
      terms(vector, offset, first, second);
      firsts[vector.turn] = firsts[vector.turn] + vector.own(first);
      seconds[vector.turn] = seconds[vector.turn] + vector.own(second);
    });
    const auto total = [](const Vec<T>(&sums)[kTurns]) {
      return horizontal_sum<T, kVectorBytes>(((sums[0] + sums[1]) + (sums[2] + sums[3])).native);
    };
    totals.first += total(firsts), totals.second += total(seconds);
  }
  return totals;
}

// Two sums for each column. They run in the computed type, and go to the slots before they grow
// long.
template <class T>
class ColumnSums {
 public:
  explicit ColumnSums(int64_t width) : width_(width), sums_(new T[2 * width]()) {}

  T* first() const { return sums_.get(); }
  T* second() const { return sums_.get() + width_; }

  // Call it before each line is added.
  POSTOPS_INLINE void aim_at(Slot* slots) {
    if (slots != slots_ || lines_ == kMaxLinesInComputedType) flush();
    slots_ = slots, ++lines_;
  }

  [[gnu::noinline]] void flush() {
    for (int64_t i = 0; lines_ > 0 && i < width_; ++i) {
      slots_[i].first += first()[i], slots_[i].second += second()[i];
      first()[i] = second()[i] = 0;
    }
    lines_ = 0;
  }

 private:
  int64_t width_, lines_ = 0;
  std::unique_ptr<T[]> sums_;
  Slot* slots_ = nullptr;
};

}  // namespace
}  // namespace postops::cpu
