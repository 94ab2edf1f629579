// A 3x3 convolution by Winograd's method. The input's gradient is the same with the filters turned.
//
// A block of tiles goes through the input's transform, 36 matrix products and the output's
// transform while it is in the cache. The chain then follows.
#pragma once

#include "kernels/cpu/product/winograd/direct_tiles.h"

namespace postops::cpu {
namespace {
namespace winograd {

class Convolver {
 public:
  Convolver(const Dense3x3& convolution, Range outputs)
      : convolution_(convolution),
        outputs_(outputs),
        inputs_(convolution.input.channels),
        input_groups_(rounded_up(inputs_, kGroup) / kGroup) {
    const int64_t filter_groups = input_groups_ * (rounded_up(outputs.size(), kGroup) / kGroup);
    keeps_filters_ = filter_groups <= kMostKeptFilterGroups;
    buffer_ = own_scratch();
    filters_ = buffer_ + Pixels::kBufferFloats;
    products_ = filters_ + (keeps_filters_ ? filter_groups : 1) * kFilterGroupFloats;
    const int64_t room =
        (buffer_ + kScratchFloats - products_) / (kPoints * (input_groups_ + 1) * kGroup) - 1;
    capacity_ = smaller(kTilesInABlock, room / kSliverRows * kSliverRows);
    point_stride_ = capacity_ * kGroup + kLineBytes / sizeof(float);
    transformed_ = products_ + kPoints * point_stride_;
  }

  // Returns how many tiles were computed directly.
  int64_t run(Range runs, const Pass* chain) {
    const Tiling tiling = convolution_.tiling();
    Follower follower(chain,
                      {tiling.elements_before(runs.begin), tiling.elements_before(runs.end)});
    const int64_t most = capacity_ / tiling.longest_run();
    const int64_t blocks = rounded_up(runs.size(), most) / most;
    int64_t direct = 0;
    for (int64_t next = runs.begin, left = blocks; left > 0; --left) {
      const int64_t count = (runs.end - next) / left;
      for (int64_t i = 0; i < count; ++i) runs_[i] = {tiling.run(next + i), 0, {}};
      run_count_ = count, next += count;
      run_block();
      // The windows of uneven tiles take the place of the transformed ones.
      direct += DirectTiles(convolution_, outputs_, capacity_ * kPoints / kTaps, buffer_,
                            transformed_, products_)
                    .run(runs_, run_count_);
      follower.catch_up(tiling.elements_before(next));
    }
    return direct;
  }

 private:
  void run_block() {
    int64_t tiles = 0;
    for (int64_t i = 0; i < run_count_; ++i) {
      runs_[i] = checked(convolution_, runs_[i]);
      transform_inputs(runs_[i], tiles);
      tiles += __builtin_popcount(runs_[i].even);
    }
    if (tiles == 0) return;
    float* filters = filters_;
    for (int64_t first = outputs_.begin; first < outputs_.end; first += kGroup) {
      const Range outputs = group_at(first, outputs_.end);
      for (int64_t group = 0; group < input_groups_; ++group) {
        const Range inputs = group_at(group * kGroup, inputs_);
        if (!has_filters_) transform_filters(filters, convolution_.filters, inputs, outputs);
        for (int point = 0; point < kPoints; ++point) {
          multiply_rows(transformed_ + (group * kPoints + point) * point_stride_, tiles, kGroup, 1,
                        inputs.size(), filters + point * kFilterPointStride, outputs.size(),
                        products_ + point * point_stride_, group > 0);
        }
        if (keeps_filters_) filters += kFilterGroupFloats;
      }
      const float* products = products_;
      for (int64_t i = 0; i < run_count_; ++i) write_outputs(runs_[i], outputs, products);
    }
    has_filters_ = keeps_filters_;
  }

  void transform_inputs(const CheckedRun& run, int64_t first_row) const {
    for (int64_t group = 0; group < input_groups_ && run.even; ++group) {
      const Range channels = group_at(group * kGroup, inputs_);
      const Pixels pixels = input_pixels(convolution_, run, channels, buffer_);
      float* row = transformed_ + group * kPoints * point_stride_ + first_row * kGroup;
      for (uint32_t rest = run.even; rest != 0; rest &= rest - 1, row += kGroup) {
        transform_pixels<OfInput, false>(pixels, __builtin_ctz(rest), channels.size(), row,
                                         point_stride_, [](int64_t c) { return c; });
      }
    }
  }

  // It moves `products` on by a row for each even tile. The others' pixels get any values.
  [[gnu::noinline, gnu::flatten]] void write_outputs(const CheckedRun& run, Range channels,
                                                     const float*& products) const {
    const Pixels pixels = output_pixels(convolution_, run, channels, buffer_);
    const float* bias = convolution_.bias ? convolution_.bias + channels.begin : zeros;
    const int64_t point_stride = point_stride_;
    float unused[kGroup], *to[16];
    for (uint32_t rest = run.even; rest != 0; rest &= rest - 1, products += kGroup) {
      pixels.list<4>(__builtin_ctz(rest), unused, to);
      for_each_vector(channels.size(), [&, row = products](int64_t c, auto lanes) {
        const Floats added = lanes.load(bias + c);
        transform<ToOutput>(
            [&](int point) { return read_vector<float>(row + point * point_stride + c); },
            [&](int i, Floats y) { lanes.store(to[i] + c, y + added); });
        for (uint32_t empty = run.empty[__builtin_ctz(rest)]; empty != 0; empty &= empty - 1)
          lanes.store(to[__builtin_ctz(empty)] + c, added);
      });
    }
    pixels.put_back();
  }

  const Dense3x3& convolution_;
  Range outputs_;
  int64_t inputs_, input_groups_;
  int64_t capacity_, point_stride_;  // the tiles in a block, and the floats in one point's matrix
  bool keeps_filters_, has_filters_ = false;
  float *buffer_, *filters_, *products_, *transformed_;
  CheckedRun runs_[kTilesInABlock];
  int64_t run_count_ = 0;
};

int64_t convolve(const Dense3x3& convolution, Range runs, Range outputs, const Pass* chain) {
  return Convolver(convolution, outputs).run(runs, chain);
}

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
