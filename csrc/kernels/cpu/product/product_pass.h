// Products, as the CPU kernels see them. Plain data, free of ATen.
#pragma once

#include "kernels/common/pass.h"

namespace postops::cpu {

struct Range {
  int64_t begin, end;

  constexpr int64_t size() const { return end - begin; }
};

// The height or the width of a convolution.
struct Axis {
  int64_t input, output, kernel, stride, padding, dilation;
};

// Presents a dense convolution's images as a dense matrix, which has each output pixel's window. In
// channels-last, a line of it is one window. In NCHW, a line is one tap of one channel over an
// image's outputs. Either way, a window is in the order of a weight with that layout.
struct Windows {
  bool is_planar;
  int64_t channels;
  Axis height, width;

  constexpr int64_t size() const { return channels * height.kernel * width.kernel; }
};

// One of its first two strides is 1.
struct Matrix {
  const void* data;
  int64_t row_stride, column_stride, batch_stride;
  int64_t first = 0;                 // the element of `data` where it starts
  const Windows* windows = nullptr;  // With these, `data` holds the images and not the matrix.

  constexpr int64_t index_of(int64_t pair, int64_t row, int64_t column) const {
    return first + pair * batch_stride + row * row_stride + column * column_stride;
  }
};

// For each of `batch` pairs: left (rows x depth) times right (depth x columns).
struct MatrixProduct {
  Matrix left, right;
  int64_t batch, rows, columns, depth;
  void* result;  // dense
  const float* bias = nullptr;
  bool bias_is_by_row = false;
  bool adds_to_result = false;
  DType dtype = DType::f32, result_dtype = dtype;  // The result may be wider than the factors.
};

// Depthwise kernels take this many channels at a time.
constexpr int64_t kChannelGroup = 16;

// Its tensors are dense: NCHW if `is_planar`, and otherwise channels-last.
struct Depthwise {
  DType dtype;
  bool is_planar;
  int64_t images, channels;
  Axis height, width;
  // As [group][tap][channel of the group], and padded with zeros. The bias is padded too, or null.
  const float *weight, *bias;

  constexpr int64_t groups() const { return (channels + kChannelGroup - 1) / kChannelGroup; }
  // In channels-last, the last group overlaps the one before it, so that it is whole too.
  constexpr bool has_whole_groups() const { return !is_planar && channels >= kChannelGroup; }
  constexpr int64_t first_channel(int64_t group) const {
    const int64_t first = group * kChannelGroup;
    return has_whole_groups() && first + kChannelGroup > channels ? channels - kChannelGroup
                                                                  : first;
  }
  constexpr int64_t taps() const { return height.kernel * width.kernel; }
};

// Of the output, before one of the units that ProductKernels::convolve takes.
static inline int64_t elements_before(const Depthwise& convolution, int64_t unit) {
  const int64_t width = convolution.width.output, channels = convolution.channels;
  if (!convolution.is_planar) return unit * width * channels;
  const int64_t image = unit / convolution.groups(), group = unit % convolution.groups();
  return (image * channels + group * kChannelGroup) * convolution.height.output * width;
}

// Each function runs on the calling thread. A `chain` reads what the function writes, and follows
// it over the whole multiples of kLongestTile among those elements.
struct ProductKernels {
  // `rows` count through the batch. With a chain, `columns` are all of them, and all is float32.
  void (*multiply)(const MatrixProduct& product, Range rows, Range columns, const Pass* chain);

  // From the input to the output, or else from the output's gradient to the input's. A unit of what
  // is written is a group of an image's planes, or else a row of an image.
  void (*convolve)(const Depthwise& convolution, bool is_backward, const void* from, void* to,
                   Range units, const Pass* chain);

  // `rows` of the output count through the images. `sums` are laid out like the weight.
  void (*add_weight_grad)(const Depthwise& convolution, const void* input, const void* grad,
                          Range rows, Range groups, float* sums);
};

}  // namespace postops::cpu
