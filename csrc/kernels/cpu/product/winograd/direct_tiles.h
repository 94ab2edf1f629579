// Computes uneven tiles by the definition, as a product of their outputs' windows and the filters.
#pragma once

#include "kernels/cpu/product/winograd/even_tiles.h"
#include "kernels/cpu/product/winograd/filters.h"

namespace postops::cpu {
namespace {
namespace winograd {

class DirectTiles {
 public:
  // `windows` and `sums` have room for `capacity` output pixels, and `buffer` is for Pixels.
  DirectTiles(const Dense3x3& convolution, Range outputs, int64_t capacity, float* buffer,
              float* windows, float* sums)
      : convolution_(convolution),
        inputs_{0, convolution.input.channels},
        outputs_(outputs),
        capacity_(capacity),
        buffer_(buffer),
        windows_(windows),
        sums_(sums) {}

  // Returns how many tiles were uneven.
  int64_t run(const CheckedRun* runs, int64_t run_count) {
    int64_t tiles = 0;
    for (const CheckedRun* run = runs; run < runs + run_count; ++run) {
      uint32_t rest = ~run->even & ((1u << run->count) - 1);
      tiles += __builtin_popcount(rest);
      while (rest != 0) {
        uint32_t taken = 0;
        for (int64_t room = capacity_ - count_; rest != 0 && room >= 16; room -= 16)
          taken |= rest & -rest, rest &= rest - 1;
        if (taken != 0) gather_windows(*run, taken);
        if (rest != 0) multiply();
      }
    }
    if (count_ > 0) multiply();
    return tiles;
  }

 private:
  // The windows are matrices for kInputsAtOnce inputs each, with a row for each output pixel. A row
  // has all those inputs at one tap, and then at the next.
  float* windows_of(Range inputs) const { return windows_ + inputs.begin * kTaps * capacity_; }

  // Calls function(y, x) for those of a tile's outputs that are inside the image.
  template <class Function>
  POSTOPS_INLINE void for_each_output(const TileRun& run, int64_t tile, Function function) const {
    const int64_t height = smaller(4, convolution_.output.height - run.y),
                  width = smaller(4, convolution_.output.width - run.x - 4 * tile);
    for (int64_t y = 0; y < height; ++y) {
      for (int64_t x = 0; x < width; ++x) function(y, x);
    }
  }

  [[gnu::noinline, gnu::flatten]] void gather_windows(const TileRun& run, uint32_t tiles) {
    for (int64_t first = 0; first < inputs_.end; first += kGroup) {
      const Range group = group_at(first, inputs_.end);
      const Pixels pixels = input_pixels(convolution_, run, group, buffer_);
      int64_t row = count_;
      for (uint32_t rest = tiles; rest != 0; rest &= rest - 1) {
        float* from[kPoints];
        pixels.list<kSide>(__builtin_ctz(rest), zeros, from);
        for_each_output(run, __builtin_ctz(rest), [&](int64_t y, int64_t x) {
          copy_window(from + y * kSide + x, group, row++);
        });
      }
    }
    for (; tiles != 0; tiles &= tiles - 1) {
      const int64_t tile = __builtin_ctz(tiles);
      for_each_output(run, tile, [&](int64_t y, int64_t x) {
        targets_[count_++] = convolution_.output.at(run.image, run.y + y, run.x + 4 * tile + x, 0);
      });
    }
  }

  POSTOPS_INLINE void copy_window(float* const* corner, Range group, int64_t row) const {
    for (int64_t first = group.begin; first < group.end; first += kInputsAtOnce) {
      const Range inputs{first, smaller(first + kInputsAtOnce, group.end)};
      float* const to = windows_of(inputs) + row * kTaps * inputs.size();
      for_each_vector(inputs.size(), [&](int64_t c, auto lanes) {
        unrolled<kTaps>([&](int tap) {
          const float* from = corner[tap / 3 * kSide + tap % 3] + (first - group.begin);
          lanes.store(to + tap * inputs.size() + c, lanes.load(from + c));
        });
      });
    }
  }

  [[gnu::noinline]] void multiply() {
    const Filters& filters = convolution_.filters;
    TapPanel by_input, by_tap;
    for_each_panel(inputs_, outputs_, [&](Range inputs, Range outputs) {
      pack_taps(by_input.floats, filters, inputs, outputs);
      float* to = by_tap.floats;
      for (int tap = 0; tap < kTaps; ++tap) {
        for (int64_t i = 0; i < inputs.size(); ++i, to += kPanelWidth) {
          std::memcpy(to, by_input.at(i, filters.is_turned ? kTaps - 1 - tap : tap, 0),
                      kPanelWidth * sizeof(float));
        }
      }
      const int64_t depth = inputs.size() * kTaps;
      multiply_rows(windows_of(inputs), count_, depth, 1, depth, by_tap.floats, outputs.size(),
                    sums_, inputs.begin > 0);
      if (inputs.end == inputs_.end) write_outputs(outputs);
    });
    count_ = 0;
  }

  void write_outputs(Range outputs) const {
    const float* bias = convolution_.bias ? convolution_.bias + outputs.begin : zeros;
    const int64_t apart = convolution_.output.channel_stride();
    if (apart == 1) {
      for (int64_t i = 0; i < count_; ++i) {
        for_each_vector(outputs.size(), [&](int64_t o, auto lanes) {
          lanes.store(targets_[i] + outputs.begin + o,
                      lanes.load(sums_ + i * kGroup + o) + lanes.load(bias + o));
        });
      }
      return;
    }
    // These few rows of sums stay in the L1 cache while each plane takes its column.
    constexpr int64_t kRows = 64;
    for (int64_t first = 0; first < count_; first += kRows) {
      for (int64_t o = 0; o < outputs.size(); ++o) {
        const float added = bias[o];
        for (int64_t i = first, end = smaller(first + kRows, count_); i < end; ++i)
          targets_[i][(outputs.begin + o) * apart] = sums_[i * kGroup + o] + added;
      }
    }
  }

  const Dense3x3& convolution_;
  Range inputs_, outputs_;
  int64_t capacity_, count_ = 0;
  float *buffer_, *windows_, *sums_;
  float* targets_[kTilesInABlock * kPoints / kTaps];  // each pixel's first channel
};

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
