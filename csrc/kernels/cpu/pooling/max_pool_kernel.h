// Max pooling with PyTorch's choices: the first largest element of a window, or its last NaN.
#pragma once

#include <memory>

#include "kernels/cpu/norm/lines.h"
#include "kernels/cpu/pooling/pool_pass.h"

namespace postops::cpu {
namespace {

// The taps of this output's window that lie inside the input.
POSTOPS_INLINE Range taps_inside(const Axis& axis, int64_t output) {
  const int64_t first = output * axis.stride - axis.padding;
  return {larger(-first, 0), smaller(axis.kernel, axis.input - first)};
}

// A line of windows, in which each tap reads a contiguous line of the type `Source`.
template <class Source>
class WindowLine {
  using T = ComputedFor<Source>;

 public:
  explicit WindowLine(int64_t length) : length_(length), chosen_(new T[length]()) {}

  void add(int64_t tap, const Source* line) { taps_[count_] = tap, lines_[count_++] = line; }

  // A window of -inf chooses the tap `first(v)`. `choices` may be null.
  template <class S, class First>
  POSTOPS_INLINE void pool(S* largest, uint8_t* choices, First first) {
    const int count = std::exchange(count_, 0);
    T* const chosen = chosen_.get();
    for_each_vector<T>(length_, [&](const auto& v) {
      Vec<T> best = -INFINITY, tap = first(v);
      for (int i = 0; i < count; ++i) {
        const Vec<T> x = v.load(lines_[i]);
        const auto wins = (x > best) | (x != x);
        best = select(wins, x, best), tap = select(wins, Vec<T>(taps_[i]), tap);
      }
      v.store(largest, best), v.store(chosen, tap);
    });
    for (int64_t i = 0, end = choices ? length_ : 0; i < end; ++i) choices[i] = int32_t(chosen[i]);
  }

 private:
  int64_t length_;
  std::unique_ptr<T[]> chosen_;
  T taps_[256];
  const Source* lines_[256];
  int count_ = 0;
};

template <class S>
[[gnu::flatten]] void pool_pixels(const MaxPool& pool, const S* input, S* output, uint8_t* choices,
                                  Range rows) {
  const auto [dtype, is_planar, images, channels, height, width] = pool;
  WindowLine<S> line(channels);
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t y = row % height.output,
                  top = row / height.output * height.input + y * height.stride - height.padding;
    for (int64_t x = 0; x < width.output; ++x) {
      const Range down = taps_inside(height, y), across = taps_inside(width, x);
      for (int64_t i = down.begin; i < down.end; ++i) {
        for (int64_t j = across.begin; j < across.end; ++j) {
          line.add(
              i * width.kernel + j,
              input + ((top + i) * width.input + x * width.stride - width.padding + j) * channels);
        }
      }
      const Vec<ComputedFor<S>> first = down.begin * width.kernel + across.begin;
      const int64_t place = (row * width.output + x) * channels;
      line.pool(output + place, choices ? choices + place : nullptr,
                [&](const auto&) { return first; });
    }
  }
}

// Each row of a plane is padded with -inf, and dealt out to one line for each phase of the stride.
template <class S>
[[gnu::flatten]] void pool_planes(const MaxPool& pool, const S* input, S* output, uint8_t* choices,
                                  Range planes) {
  using T = ComputedFor<S>;
  const Axis height = pool.height, width = pool.width;
  const int64_t pitch = (width.padding + width.input + width.kernel) / width.stride + 1,
                row_pitch = pitch * width.stride;
  const std::unique_ptr<T[]> padded(new T[row_pitch]), phases(new T[height.kernel * row_pitch]),
      first_taps(new T[width.output]);
  for (int64_t x = 0; x < row_pitch; ++x) padded[x] = -INFINITY;
  for (int64_t x = 0; x < width.output; ++x) first_taps[x] = taps_inside(width, x).begin;
  int64_t of_tap[256];
  for (int64_t j = 0; j < width.kernel; ++j)
    of_tap[j] = j % width.stride * pitch + j / width.stride;
  const auto deal_out = [&](const S* row, T* __restrict to) {
    T* __restrict const from = padded.get();
    for_each_vector<T>(width.input,
                       [&](const auto& v) { v.store(from + width.padding, v.fetch(row)); });
    if (width.stride == 2) {
      for (int64_t x = 0; x < pitch; ++x) to[x] = from[2 * x], to[pitch + x] = from[2 * x + 1];
      return;
    }
    for (int64_t phase = 0; phase < width.stride; ++phase) {
      for (int64_t x = 0; x < pitch; ++x) to[phase * pitch + x] = from[x * width.stride + phase];
    }
  };

  WindowLine<T> line(width.output);
  for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
    for (int64_t y = 0, dealt = 0; y < height.output; ++y) {
      const Range down = taps_inside(height, y);
      for (int64_t i = down.begin; i < down.end; ++i) {
        const int64_t row = y * height.stride - height.padding + i;
        T* const own = phases.get() + uint32_t(row) % uint32_t(height.kernel) * row_pitch;
        if (row >= dealt)
          deal_out(input + (plane * height.input + row) * width.input, own), dealt = row + 1;
        for (int64_t j = 0; j < width.kernel; ++j) line.add(i * width.kernel + j, own + of_tap[j]);
      }
      const int64_t place = (plane * height.output + y) * width.output;
      line.pool(output + place, choices ? choices + place : nullptr, [&](const auto& v) {
        return v.load(first_taps.get()) + down.begin * width.kernel;
      });
    }
  }
}

void max_pool(const MaxPool& pool, const void* input, void* output, uint8_t* choices, Range units) {
  with_stored_type(pool.dtype, [&](auto stored) {
    using S = decltype(stored);
    (pool.is_planar ? pool_planes<S> : pool_pixels<S>)(pool, static_cast<const S*>(input),
                                                       static_cast<S*>(output), choices, units);
  });
}

}  // namespace
}  // namespace postops::cpu
