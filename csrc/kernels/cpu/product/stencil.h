// Lists the pixel that each tap of a convolution reads for each pixel that it writes. Padding
// points at zeros. So one loop serves every kernel size, stride, padding and dilation, in both
// directions.
#pragma once

#include "kernels/cpu/product/pixels.h"

namespace postops::cpu {
namespace {

// How many channels lie between the first of some groups and another of them.
POSTOPS_INLINE int64_t offset_of(const Depthwise& convolution, Range groups, int64_t group) {
  return convolution.first_channel(group) - convolution.first_channel(groups.begin);
}

// An axis, in the direction in which it is being convolved.
struct Direction {
  Axis axis;
  bool is_backward;

  int64_t sources() const { return is_backward ? axis.output : axis.input; }
  int64_t targets() const { return is_backward ? axis.input : axis.output; }
  // Backward, only targets that are a stride apart have the same taps. They form a phase.
  int64_t target_step() const { return is_backward ? axis.stride : 1; }
  int64_t source_step() const { return is_backward ? 1 : axis.stride; }
  int64_t reach() const { return (axis.kernel - 1) * axis.dilation; }

  bool has_tap(int64_t target, int64_t tap) const {
    return !is_backward || (target + axis.padding - tap * axis.dilation) % axis.stride == 0;
  }
  int64_t source_of(int64_t target, int64_t tap) const {
    return is_backward ? (target + axis.padding - tap * axis.dilation) / axis.stride
                       : target * axis.stride - axis.padding + tap * axis.dilation;
  }

  int64_t first_source_of(int64_t target) const {
    return source_of(target, is_backward ? axis.kernel - 1 : 0);
  }

  // What these targets read, padding apart.
  Range sources_of(Range targets) const {
    const int64_t first = first_source_of(targets.begin);
    const int64_t last = source_of(targets.end - 1, is_backward ? 0 : axis.kernel - 1);
    const int64_t begin = smaller(larger(first, 0), sources());
    return {begin, larger(begin, smaller(last + 1, sources()))};
  }
  int64_t most_sources_of(int64_t count) const {
    return smaller(sources(), (count * source_step() + reach()) / target_step() + 2);
  }
};

// The processor does not foresee these loops' loads. So as they work on one rectangle, they ask for
// the next, at one cache line for each group of a target pixel.
struct Lookahead {
  const char *source = nullptr, *target = nullptr;

  POSTOPS_INLINE void advance() {
    __builtin_prefetch(target, 0, 2), target += kLineBytes;
    __builtin_prefetch(source, 0, 2), source += kLineBytes;
  }
};

class Stencil {
 public:
  // A kernel may read this many addresses past a tap's last.
  static constexpr int kOverrun = 12;

  struct Phase {
    int64_t pixels, taps;
    const float* const* sources;  // [tap][pixel]
    float* const* targets;
    const int64_t* weights;  // each tap's offset among a group's
  };

  static int64_t most_pixels(const Depthwise& convolution) {
    return kStencilAddresses / convolution.taps();
  }

  // No target has more `rows` or `columns`. `zeros` are as many as a pixel's channels.
  Stencil(Direction height, Direction width, int64_t rows, int64_t columns, const float* zeros)
      : height_(height), width_(width), zeros_(zeros) {
    const int64_t area = rows * columns;
    const int64_t taps = height.axis.kernel * width.axis.kernel;
    sources_.reset(new const float*[taps * area + kOverrun]);
    targets_.reset(new float*[area]);
    weights_.reset(new int64_t[taps]);
    phases_.reset(new Phase[smaller(area, height.target_step() * width.target_step())]);
  }

  const Phase* begin() const { return phases_.get(); }
  const Phase* end() const { return end_; }

  void aim(const Pixels& source, const Pixels& target) {
    // Through buffers, most rectangles are alike, and so have the same addresses.
    const auto [rows, columns] = target.rectangle;
    const Key key{source.corner, target.corner, view_of(height_, rows, source.rectangle.rows),
                  view_of(width_, columns, source.rectangle.columns)};
    if (std::memcmp(&key, &key_, sizeof(key)) == 0) return;
    key_ = key, end_ = phases_.get();
    Cursor next{sources_.get(), targets_.get(), weights_.get()};
    for (int64_t y = rows.begin; y < smaller(rows.end, rows.begin + height_.target_step()); ++y) {
      const int64_t stop = smaller(columns.end, columns.begin + width_.target_step());
      for (int64_t x = columns.begin; x < stop; ++x) add_phase(source, target, y, x, next);
    }
    for (int i = 0; i < kOverrun; ++i) next.source[i] = zeros_;
  }

 private:
  struct Side {
    int64_t targets, sources, offset;
  };
  struct Key {
    const float *source, *target;
    Side height, width;
  };
  struct Cursor {
    const float** source;
    float** target;
    int64_t* weight;
  };

  static Side view_of(const Direction& direction, Range targets, Range sources) {
    return {targets.size(), sources.size(),
            targets.begin * direction.source_step() - sources.begin * direction.target_step()};
  }

  // How many of `first`, `first + step` and so on lie before `limit`, up to `count`.
  static int64_t count_before(int64_t limit, int64_t first, int64_t step, int64_t count) {
    return limit <= first ? 0 : smaller(count, (limit - first + step - 1) / step);
  }

  // The one whose first target is (y, x).
  void add_phase(const Pixels& source, const Pixels& target, int64_t y, int64_t x, Cursor& next) {
    const int64_t y_step = height_.target_step(), x_step = width_.target_step();
    const int64_t rows = count_before(target.rectangle.rows.end, y, y_step, INT64_MAX);
    const int64_t columns = count_before(target.rectangle.columns.end, x, x_step, INT64_MAX);
    Phase& phase = *end_++ = {rows * columns, 0, next.source, next.target, next.weight};
    for (int64_t r = 0; r < rows; ++r, next.target += columns) {
      float* pixel = target.at(y + r * y_step, x);
      for (int64_t c = 0; c < columns; ++c, pixel += x_step * target.pixel_stride)
        next.target[c] = pixel;
    }
    for (int64_t j = 0; j < width_.axis.kernel; ++j) {
      if (!width_.has_tap(x, j)) continue;
      const int64_t first = width_.source_of(x, j), step = width_.source_step();
      const Range inside{count_before(source.rectangle.columns.begin, first, step, columns),
                         count_before(source.rectangle.columns.end, first, step, columns)};
      for (int64_t i = 0; i < height_.axis.kernel; ++i) {
        if (!height_.has_tap(y, i)) continue;
        ++phase.taps;
        *next.weight++ = (i * width_.axis.kernel + j) * kChannelGroup;
        int64_t row = height_.source_of(y, i);
        for (int64_t r = 0; r < rows; ++r, row += height_.source_step(), next.source += columns) {
          list_row(next.source, columns, source, row, first, inside);
        }
      }
    }
  }

  POSTOPS_INLINE void list_row(const float** list, int64_t count, const Pixels& source, int64_t row,
                               int64_t first, Range inside) const {
    const float* const zeros = zeros_;
    const Range rows = source.rectangle.rows;
    if (row < rows.begin || row >= rows.end || inside.size() == 0) inside = {0, 0};
    for (int64_t c = 0; c < inside.begin; ++c) list[c] = zeros;
    if (inside.size() > 0) {
      const int64_t stride = width_.source_step() * source.pixel_stride;
      const float* pixel = source.at(row, first + inside.begin * width_.source_step());
      for (int64_t c = inside.begin; c < inside.end; ++c, pixel += stride) list[c] = pixel;
    }
    for (int64_t c = inside.end; c < count; ++c) list[c] = zeros;
  }

  Direction height_, width_;
  const float* zeros_;
  std::unique_ptr<const float*[]> sources_;
  std::unique_ptr<float*[]> targets_;
  std::unique_ptr<int64_t[]> weights_;
  std::unique_ptr<Phase[]> phases_;
  Phase* end_ = nullptr;
  Key key_{};
};

}  // namespace
}  // namespace postops::cpu
