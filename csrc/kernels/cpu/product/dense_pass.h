// A dense 3x3 convolution of float32, with a stride of 1, as the CPU kernels see it.
#pragma once

#include "kernels/cpu/product/product_pass.h"
#include "kernels/cpu/thresholds.h"

namespace postops::cpu {

// A dense batch: NCHW if `is_planar`, and otherwise channels-last.
struct DenseImages {
  float* data;
  bool is_planar;
  int64_t count, channels, height, width;

  constexpr int64_t channel_stride() const { return is_planar ? height * width : 1; }
  constexpr float* at(int64_t image, int64_t y, int64_t x, int64_t channel) const {
    return data + image * channels * height * width + channel * channel_stride() +
           (y * width + x) * (is_planar ? 1 : channels);
  }
};

// A contiguous or channels-last weight. For the input's gradient, its inputs and outputs swap roles
// and each filter is turned by 180 degrees.
struct Filters {
  float* data;
  int64_t output_stride, input_stride, tap_stride;
  bool is_turned = false;

  constexpr float* at(int64_t output, int64_t input) const {
    return data + output * output_stride + input * input_stride;
  }
};

// Of all the weights of one output.
struct FilterSums {
  // Weight decay leaves filters whose squares would underflow, so they are scaled first.
  static constexpr float kScale = 0x1p44;

  float magnitudes, squares;
};

// Some tiles of 4 x 4 outputs, side by side. The first output is at (y, x).
struct TileRun {
  int64_t image, y, x, count;
};

// Numbers the runs of an output in reading order.
struct Tiling {
  DenseImages output;
  int64_t down, across, runs_in_a_row;

  constexpr int64_t runs() const { return output.count * runs_in_an_image(); }
  constexpr int64_t runs_in_an_image() const { return down * runs_in_a_row; }
  constexpr int64_t tiles() const { return output.count * down * across; }
  constexpr int64_t longest_run() const { return (across + runs_in_a_row - 1) / runs_in_a_row; }

  constexpr TileRun run(int64_t index) const {
    const int64_t row = index / runs_in_a_row, part = index % runs_in_a_row;
    const int64_t first = across * part / runs_in_a_row, end = across * (part + 1) / runs_in_a_row;
    return {row / down, row % down * 4, first * 4, end - first};
  }

  // So many runs together write a stretch of the output's memory.
  constexpr int64_t runs_in_a_stretch() const {
    return output.is_planar ? runs_in_an_image() : runs_in_a_row;
  }
  // The runs before this one write all elements before the result.
  constexpr int64_t elements_before(int64_t index) const {
    const TileRun first = run(index - index % runs_in_a_stretch());
    return (first.image * output.height + first.y) * output.width * output.channels;
  }
};

struct Dense3x3 {
  DenseImages input, output;
  int64_t top_padding, left_padding;  // Negative ones crop the input.
  Filters filters;
  const float* bias = nullptr;
  // Winograd's method takes a tile whose largest magnitude is at most this many times each
  // window's.
  float largest_ratio = 0;

  constexpr Tiling tiling() const {
    const int64_t across = (output.width + 3) / 4;
    return {output, (output.height + 3) / 4, across,
            (across + kLongestTileRun - 1) / kLongestTileRun};
  }
};

// Each function runs on the calling thread.
struct DenseKernels {
  void (*sum_filters)(const Filters& filters, int64_t input_count, Range outputs, FilterSums* sums);
  // With a chain, `runs` are whole stretches and `outputs` are all of them. It returns how many
  // tiles were not even.
  int64_t (*convolve)(const Dense3x3& convolution, Range runs, Range outputs, const Pass* chain);
  // It takes up to kGradientChannels inputs and outputs. WeightGrad explains the rest.
  void (*weight_grad)(const Dense3x3& convolution, Range runs, Range inputs, Range outputs,
                      double* squares);
};

}  // namespace postops::cpu
