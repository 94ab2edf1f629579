// Shows a rectangle of an image to the depthwise kernels as float32 pixels in channels-last.
#pragma once

#include <memory>

#include "kernels/cpu/norm/lines.h"
#include "kernels/cpu/product/product_pass.h"
#include "kernels/cpu/product/turn.h"

namespace postops::cpu {
namespace {

struct Group {
  alignas(64) float values[kChannelGroup];
};

struct Rectangle {
  Range rows, columns;

  int64_t area() const { return rows.size() * columns.size(); }
};

struct Pixels {
  float* corner;
  Rectangle rectangle;
  int64_t row_stride, pixel_stride;

  float* at(int64_t row, int64_t column) const {
    return corner + (row - rectangle.rows.begin) * row_stride +
           (column - rectangle.columns.begin) * pixel_stride;
  }
};

template <class From, class To>
POSTOPS_INLINE void convert_line(To* to, const From* from, int64_t count) {
  for_each_vector<float>(count, [=](const auto& v) { v.store(to, v.load(from)); });
}

// One tensor of a depthwise convolution. Whole groups of float32 in channels-last are used where
// they lie. Any other tensor goes through a buffer.
class Images {
 public:
  // No rectangle has more pixels than `area`.
  Images(const Depthwise& convolution, const void* data, int64_t height, int64_t width,
         int64_t area)
      : convolution_(convolution), data_(const_cast<void*>(data)), height_(height), width_(width) {
    if (is_direct()) return;
    // Lanes past the last channel are computed too, and garbage there could be slow.
    memory_.reset(new Group[area]());
    if (convolution.dtype != DType::f32 && convolution.is_planar) widened_.reset(new Group[area]);
  }

  bool is_direct() const {
    return convolution_.dtype == DType::f32 && convolution_.has_whole_groups();
  }

  Pixels direct(int64_t image, const Rectangle& rectangle) const {
    const int64_t channels = convolution_.channels;
    const int64_t pixel =
        (image * height_ + rectangle.rows.begin) * width_ + rectangle.columns.begin;
    return {static_cast<float*>(data_) + pixel * channels, rectangle, width_ * channels, channels};
  }

  Pixels buffered(const Rectangle& rectangle) const {
    return {memory_[0].values, rectangle, rectangle.columns.size() * kChannelGroup, kChannelGroup};
  }

  // Between the tensor and `buffered(rectangle)`.
  template <bool kReads>
  void copy(int64_t image, int64_t group, const Rectangle& rectangle) const {
    if (rectangle.area() == 0) return;
    const Pixels pixels = buffered(rectangle);
    // Whole rows follow each other in the tensor too.
    const int64_t rows_at_once = rectangle.columns.size() == width_ ? rectangle.rows.size() : 1;
    for (int64_t row = rectangle.rows.begin; row < rectangle.rows.end; row += rows_at_once) {
      const auto copy_as = [&](auto* data) {
        copy_run<kReads>(data, image, group, row * width_ + rectangle.columns.begin,
                         rows_at_once * rectangle.columns.size(),
                         pixels.at(row, rectangle.columns.begin));
      };
      if (convolution_.dtype == DType::f32) copy_as(static_cast<float*>(data_));
      if (convolution_.dtype == DType::bf16) copy_as(static_cast<c10::BFloat16*>(data_));
      if (convolution_.dtype == DType::f16) copy_as(static_cast<c10::Half*>(data_));
    }
  }

 private:
  template <bool kReads, class S>
  [[gnu::flatten]] void copy_run(S* data, int64_t image, int64_t group, int64_t first,
                                 int64_t count, float* buffer) const {
    const int64_t all = convolution_.channels, channel = convolution_.first_channel(group);
    const int64_t channels = smaller(kChannelGroup, all - channel), plane = height_ * width_;
    const auto copy_line = [](float* ours, S* theirs, int64_t length) {
      kReads ? convert_line(ours, theirs, length) : convert_line(theirs, ours, length);
    };
    if (!convolution_.is_planar) {
      S* pixel = data + (image * plane + first) * all + channel;
      for (int64_t i = 0; i < count; ++i)
        copy_line(buffer + i * kChannelGroup, pixel + i * all, channels);
      return;
    }
    S* planes = data + (image * all + channel) * plane + first;
    const auto turn_planes = [&](float* lines, int64_t stride) {
      kReads ? turn<true>(buffer, kChannelGroup, lines, stride, channels, count)
             : turn<false>(lines, stride, buffer, kChannelGroup, count, channels);
    };
    if constexpr (std::is_same_v<S, float>) {
      turn_planes(planes, plane);
    } else {
      float* lines = widened_[0].values;
      if (!kReads) turn_planes(lines, count);
      for (int64_t c = 0; c < channels; ++c)
        copy_line(lines + c * count, planes + c * plane, count);
      if (kReads) turn_planes(lines, count);
    }
  }

  const Depthwise& convolution_;
  void* data_;
  int64_t height_, width_;
  std::unique_ptr<Group[]> memory_, widened_;
};

}  // namespace
}  // namespace postops::cpu
