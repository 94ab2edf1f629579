// Brings a block of a matrix into a buffer, if it is not float32 or is a convolution's windows.
#pragma once

#include "kernels/cpu/product/pixels.h"

namespace postops::cpu {
namespace {

// Lines in a buffer may lie this much further apart than they are long, and so in other cache sets.
constexpr int64_t kStagedGap = kLineBytes / sizeof(float);

template <class Function>
POSTOPS_INLINE void with_elements(DType dtype, const void* data, Function function) {
  void* tensor = const_cast<void*>(data);
  if (dtype == DType::f32) function(static_cast<float*>(tensor));
  if (dtype == DType::bf16) function(static_cast<c10::BFloat16*>(tensor));
  if (dtype == DType::f16) function(static_cast<c10::Half*>(tensor));
}

// Between lines of a tensor, which start at the element `first`, and lines of a buffer.
template <bool kReads>
[[gnu::flatten]] void convert_lines(DType dtype, const void* data, int64_t first, int64_t stride,
                                    float* buffer, int64_t pitch, int64_t lines, int64_t length) {
  if (stride == length && pitch == length) length *= std::exchange(lines, 1);
  with_elements(dtype, data, [&](auto* line) {
    line += first;
    for (int64_t i = 0; i < lines; ++i, line += stride, buffer += pitch) {
      kReads ? convert_line(buffer, line, length) : convert_line(line, buffer, length);
    }
  });
}

// Copies `count` elements that are `step` apart from `first` on, in a row of this `length`. Those
// outside the row are the padding's zeros.
template <class T>
POSTOPS_INLINE void copy_padded(float* to, const T* row, int64_t length, int64_t first,
                                int64_t step, int64_t count) {
  if (first < 0 || first + (count - 1) * step >= length) {
    std::memset(to, 0, count * sizeof(float));
    const int64_t before = first < 0 ? (step - 1 - first) / step : 0;
    to += before, first += before * step;
    count = smaller(count - before, (length - first + step - 1) / step);
    if (count <= 0) return;
  }
  if (step == 1) return convert_line(to, row + first, count);
  if (step == 2) {
    for (int64_t i = 0; i < count; ++i) to[i] = row[first + 2 * i];
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = row[first + i * step];
  }
}

// Each line is a window. Without dilation, a row of a window is one stretch of the image.
template <class T>
[[gnu::noinline, gnu::flatten]] void gather_pixels(const Windows& windows, const T* images,
                                                   Range pixels, Range terms, float* buffer,
                                                   int64_t pitch) {
  const Axis height = windows.height, width = windows.width;
  const int64_t channels = windows.channels, length = width.input * channels;
  const int64_t stretch = (width.dilation == 1 ? width.kernel : 1) * channels;
  for (int64_t term = terms.begin, count; term < terms.end; term += count) {
    count = smaller(stretch - term % stretch, terms.end - term);
    const int64_t tap = term / channels;
    const int64_t down = tap / width.kernel * height.dilation - height.padding;
    const int64_t across =
        (tap % width.kernel * width.dilation - width.padding) * channels + term % channels;
    float* to = buffer + (term - terms.begin);
    for (int64_t pixel = pixels.begin; pixel < pixels.end;) {
      const int64_t row = pixel / width.output, y = row % height.output * height.stride + down;
      const bool is_inside = 0 <= y && y < height.input;
      const T* from = images + (is_inside ? (row / height.output * height.input + y) * length : 0);
      for (int64_t x = pixel % width.output; x < width.output && pixel < pixels.end;
           ++x, ++pixel, to += pitch) {
        copy_padded(to, from, length * is_inside, x * width.stride * channels + across, 1, count);
      }
    }
  }
}

// Each line is a tap of a channel, and the lines count through the images.
template <class T>
[[gnu::noinline, gnu::flatten]] void gather_planes(const Windows& windows, const T* images,
                                                   Range lines, Range pixels, float* buffer,
                                                   int64_t pitch) {
  const Axis height = windows.height, width = windows.width;
  const int64_t taps = height.kernel * width.kernel;
  for (int64_t line = lines.begin; line < lines.end; ++line, buffer += pitch) {
    const T* plane = images + line / taps * height.input * width.input;
    const int64_t across = line % width.kernel * width.dilation - width.padding;
    int64_t y = pixels.begin / width.output * height.stride +
                line % taps / width.kernel * height.dilation - height.padding;
    for (int64_t done = 0, x = pixels.begin % width.output; done < pixels.size();
         x = 0, y += height.stride) {
      const int64_t count = smaller(width.output - x, pixels.size() - done);
      const bool is_inside = 0 <= y && y < height.input;
      copy_padded(buffer + done, plane + y * width.input * is_inside, width.input * is_inside,
                  x * width.stride + across, width.stride, count);
      done += count;
    }
  }
}

POSTOPS_INLINE bool needs_staging(DType dtype, const Matrix& matrix) {
  return dtype != DType::f32 || matrix.windows;
}

// The block as float32, with the matrix's orientation. Its `data` is its first element.
Matrix staged(DType dtype, const Matrix& matrix, int64_t pair, Range rows, Range columns,
              float* buffer) {
  const int64_t first = matrix.index_of(pair, rows.begin, columns.begin);
  if (!needs_staging(dtype, matrix)) {
    return {static_cast<const float*>(matrix.data) + first, matrix.row_stride, matrix.column_stride,
            0};
  }
  const bool is_by_rows = matrix.column_stride == 1;
  const int64_t lines = (is_by_rows ? rows : columns).size(),
                length = (is_by_rows ? columns : rows).size();
  const int64_t stride = is_by_rows ? matrix.row_stride : matrix.column_stride;
  const int64_t pitch = length + (length % 256 == 0) * kStagedGap;
  if (const Windows* windows = matrix.windows) {
    const Range down{first / stride, first / stride + lines},
        along{first % stride, first % stride + length};
    with_elements(dtype, matrix.data, [&](const auto* images) {
      windows->is_planar ? gather_planes(*windows, images, down, along, buffer, pitch)
                         : gather_pixels(*windows, images, down, along, buffer, pitch);
    });
  } else {
    convert_lines</*kReads=*/true>(dtype, matrix.data, first, stride, buffer, pitch, lines, length);
  }
  return is_by_rows ? Matrix{buffer, pitch, 1, 0} : Matrix{buffer, 1, pitch, 0};
}

}  // namespace
}  // namespace postops::cpu
