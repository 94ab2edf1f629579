// Reads and writes the pixels of tiles, with the channels along the lanes in either layout.
#pragma once

#include "kernels/cpu/product/matrix_kernel.h"
#include "kernels/cpu/product/scratch.h"
#include "kernels/cpu/product/winograd/transforms.h"

namespace postops::cpu {
namespace {
namespace winograd {

constexpr int kStep = kLanes<float>;
// Channels are transformed and multiplied in groups of this size.
constexpr int64_t kGroup = kWinogradChannels;

POSTOPS_INLINE Range group_at(int64_t first, int64_t end) {
  return {first, smaller(first + kGroup, end)};
}
// The place of a column in the matrix kernel's panels of this depth.
POSTOPS_INLINE int64_t in_panels(int64_t column, int64_t depth) {
  return column / kPanelWidth * kPanelWidth * depth + column % kPanelWidth;
}

struct WholeVector {
  POSTOPS_INLINE Floats load(const float* from) const { return read_vector<float>(from); }
  POSTOPS_INLINE void store(float* to, Floats x) const { write(to, x.native); }
};

// The lanes past `count` read as zeros.
struct PartOfVector {
  int64_t count;

  POSTOPS_INLINE Floats load(const float* from) const {
    Floats x;
    at::vec::Vectorized<float>::loadu(from, count).store(&x.native, kStep);
    return x;
  }
  POSTOPS_INLINE void store(float* to, Floats x) const {
    at::vec::Vectorized<float>::loadu(&x.native, kStep).store(to, count);
  }
};

// Calls function(offset, one of the two above) for each vector of `count` floats.
template <class Function>
POSTOPS_INLINE void for_each_vector(int64_t count, Function function) {
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) function(i, WholeVector{});
  if (i < count) function(i, PartOfVector{count - i});
}

// The pixels of a run's tiles, for one group of channels. Planes go through a buffer.
class Pixels {
 public:
  static constexpr int64_t kBufferFloats = kSide * (4 * kLongestTileRun + 2) * kGroup;

  // Each tile is a square of this `side`, and the first one starts at (top, left).
  Pixels(const DenseImages& images, const TileRun& run, int side, int64_t top, int64_t left,
         Range channels, float* buffer)
      : images_(images),
        top_(top),
        left_(left),
        channel_count_(channels.size()),
        buffer_(buffer),
        rows_{larger(top, 0), smaller(top + side, images.height)},
        columns_{larger(left, 0), smaller(left + 4 * (run.count - 1) + side, images.width)},
        corner_(images.at(run.image, rows_.begin, columns_.begin, channels.begin)) {}

  void fetch() const {
    for_each_stretch([&](float* in_planes, float* in_buffer, int64_t length) {
      turn</*kToBuffer=*/true>(in_buffer, kGroup, in_planes, images_.channel_stride(),
                               channel_count_, length);
    });
  }
  void put_back() const {
    for_each_stretch([&](float* in_planes, float* in_buffer, int64_t length) {
      turn</*kToBuffer=*/false>(in_planes, images_.channel_stride(), in_buffer, kGroup, length,
                                channel_count_);
    });
  }

  // Lists a tile's pixels in reading order, with `outside` for those beyond the image.
  template <int kCount>
  POSTOPS_INLINE void list(int64_t tile, float* outside, float* (&pixels)[kCount * kCount]) const {
    const int64_t apart = images_.is_planar ? kGroup : images_.channels;
    const int64_t row_stride = (images_.is_planar ? columns_.size() : images_.width) * apart;
    const int64_t top = top_ - rows_.begin, left = left_ + 4 * tile - columns_.begin;
    float* const first = images_.is_planar ? buffer_ : corner_;
    if (top == 0 && left >= 0 && kCount <= rows_.size() && left + kCount <= columns_.size()) {
      unrolled<kCount * kCount>([&](int i) {
        pixels[i] = first + i / kCount * row_stride + (left + i % kCount) * apart;
      });
      return;
    }
    for (int i = 0; i < kCount * kCount; ++i) {
      const int64_t y = top + i / kCount, x = left + i % kCount;
      const bool is_inside = 0 <= y && y < rows_.size() && 0 <= x && x < columns_.size();
      pixels[i] = is_inside ? first + y * row_stride + x * apart : outside;
    }
  }

 private:
  template <class Function>
  void for_each_stretch(Function function) const {
    if (!images_.is_planar || rows_.size() <= 0 || columns_.size() <= 0) return;
    if (columns_.size() == images_.width)
      return function(corner_, buffer_, rows_.size() * images_.width);
    for (int64_t y = 0; y < rows_.size(); ++y) {
      function(corner_ + y * images_.width, buffer_ + y * columns_.size() * kGroup,
               columns_.size());
    }
  }

  const DenseImages& images_;
  int64_t top_, left_, channel_count_;
  float* buffer_;
  Range rows_, columns_;
  float* corner_;
};

Pixels input_pixels(const Dense3x3& convolution, const TileRun& run, Range channels,
                    float* buffer) {
  const Pixels pixels(convolution.input, run, kSide, run.y - convolution.top_padding,
                      run.x - convolution.left_padding, channels, buffer);
  pixels.fetch();
  return pixels;
}

Pixels output_pixels(const Dense3x3& convolution, const TileRun& run, Range channels,
                     float* buffer) {
  return Pixels(convolution.output, run, 4, run.y, run.x, channels, buffer);
}

alignas(64) float zeros[kGroup];  // Padding reads these, and nothing writes them.

// Transforms a tile's pixels. Channel c at point p goes to to[p * point_stride + place(c)]. Returns
// the lanes' sums of squares, if those are wanted.
template <class Transform, bool kMeasures, class Place>
[[gnu::noinline, gnu::flatten]] Floats transform_pixels(const Pixels& pixels, int64_t tile,
                                                        int64_t channels, float* to,
                                                        int64_t point_stride, Place place) {
  float* from[Transform::kFrom * Transform::kFrom];
  pixels.list<Transform::kFrom>(tile, zeros, from);
  Floats squares[2] = {0, 0};
  for_each_vector(channels, [&](int64_t c, auto lanes) {
    float* const column = to + place(c);
    transform<Transform>(
        [&](int i) {
          const Floats x = lanes.load(from[i] + c);
          if constexpr (kMeasures) squares[i % 2] = fma(x, x, squares[i % 2]);
          return x;
        },
        [&](int point, Floats x) { write(column + point * point_stride, x.native); });
  });
  return squares[0] + squares[1];
}

// result (+)= left times the panels, where left[r * row_stride + k * step] is row r's k-th factor.
// The result has kGroup columns, and room for whole slivers.
void multiply_rows(const float* left, int64_t rows, int64_t row_stride, int64_t step, int64_t depth,
                   const float* panels, int64_t columns, float* result, bool adds) {
  Sliver sliver{{}, step, depth, kSliverRows, nullptr, kGroup, adds, nullptr, nullptr};
  for (int64_t row = 0; row < rows; row += kSliverRows) {
    for (int r = 0; r < kSliverRows; ++r)
      sliver.rows[r] = left + smaller(row + r, rows - 1) * row_stride;
    sliver.result = result + row * kGroup;
    const float* ahead = step == 1 ? left + (row + kSliverRows) * row_stride : nullptr;
    multiply_sliver(sliver, panels, rounded_up(columns, kStep), ahead, row_stride);
  }
}

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
