// The gradient of a 3x3 weight by Winograd's method: 36 matrix products, summed over the tiles.
#pragma once

#include "kernels/cpu/product/winograd/filters.h"

namespace postops::cpu {
namespace {
namespace winograd {

class WeightGrad {
 public:
  // The convolution's output holds that output's gradient, and its filters are written.
  // `squares` is a matrix of all the groups of inputs by those of outputs. To each of its own
  // pairs, this adds each tile's sum of squared inputs times its sum of squared gradients.
  WeightGrad(const Dense3x3& convolution, Range inputs, Range outputs, double* squares)
      : convolution_(convolution), inputs_(inputs), outputs_(outputs), squares_(squares) {}

  void run(Range runs) {
    const Tiling tiling = convolution_.tiling();
    const int64_t most = kTilesInABlock / tiling.longest_run();
    for (int64_t next = runs.begin, left = rounded_up(runs.size(), most) / most; left > 0; --left) {
      const Range own{next, next + (runs.end - next) / left};
      int64_t tiles = 0;
      for (int64_t i = own.begin; i < own.end; ++i) tiles += tiling.run(i).count;
      for (int64_t i = own.begin, row = 0; i < own.end; row += tiling.run(i++).count) {
        transform_run(tiling.run(i), row, tiles);
      }
      multiply(tiles, /*adds=*/next > runs.begin);
      next = own.end;
    }
    for_each_pair_of_groups([&](Range inputs, Range outputs, int64_t, int64_t, float* sums) {
      write_filters(inputs, outputs, sums);
    });
  }

 private:
  static constexpr int64_t kGroups = kGradientChannels / kGroup;
  static constexpr int64_t kPointStride = kTilesInABlock * kGroup + kLineBytes / sizeof(float);
  static constexpr int64_t kGroupFloats = kPoints * kPointStride;
  static_assert(Pixels::kBufferFloats + 2 * kGroups * kGroupFloats +
                    kGroups * kGroups * kFilterGroupFloats <=
                kScratchFloats);

  void transform_run(const TileRun& run, int64_t first_row, int64_t depth) const {
    float of_inputs[kGroups][kLongestTileRun], of_grads[kGroups][kLongestTileRun];
    float* to = of_inputs_ + first_row * kGroup;
    for (int64_t first = inputs_.begin; first < inputs_.end; first += kGroup, to += kGroupFloats) {
      const Range channels = group_at(first, inputs_.end);
      const Pixels pixels = input_pixels(convolution_, run, channels, buffer_);
      for (int64_t tile = 0; tile < run.count; ++tile) {
        of_inputs[(first - inputs_.begin) / kGroup][tile] = total_of(
            transform_pixels<OfInput, true>(pixels, tile, channels.size(), to + tile * kGroup,
                                            kPointStride, [](int64_t c) { return c; }));
      }
    }
    to = of_grads_ + first_row * kPanelWidth;
    for (int64_t first = outputs_.begin; first < outputs_.end;
         first += kGroup, to += kGroupFloats) {
      const Range channels = group_at(first, outputs_.end);
      const Pixels pixels = output_pixels(convolution_, run, channels, buffer_);
      pixels.fetch();
      for (int64_t tile = 0; tile < run.count; ++tile) {
        of_grads[(first - outputs_.begin) / kGroup][tile] =
            total_of(transform_pixels<OfOutputGrad, true>(
                pixels, tile, channels.size(), to + tile * kPanelWidth, kPointStride,
                [depth](int64_t c) { return in_panels(c, depth); }));
      }
    }
    const int64_t across = rounded_up(convolution_.output.channels, kGroup) / kGroup;
    for_each_pair_of_groups([&](Range inputs, Range outputs, int64_t i, int64_t o, float*) {
      double& total = squares_[inputs.begin / kGroup * across + outputs.begin / kGroup];
      for (int64_t tile = 0; tile < run.count; ++tile)
        total += double(of_inputs[i][tile]) * of_grads[o][tile];
    });
  }

  // Calls function(inputs, outputs, the numbers of those two groups, their sums).
  template <class Function>
  void for_each_pair_of_groups(Function function) const {
    float* sums = sums_;
    for (int64_t i = 0; i * kGroup < inputs_.size(); ++i) {
      for (int64_t o = 0; o * kGroup < outputs_.size(); ++o, sums += kFilterGroupFloats) {
        function(group_at(inputs_.begin + i * kGroup, inputs_.end),
                 group_at(outputs_.begin + o * kGroup, outputs_.end), i, o, sums);
      }
    }
  }

  void multiply(int64_t tiles, bool adds) const {
    for (int point = 0; point < kPoints; ++point) {
      for_each_pair_of_groups([&](Range inputs, Range outputs, int64_t i, int64_t o, float* sums) {
        multiply_rows(of_inputs_ + i * kGroupFloats + point * kPointStride, inputs.size(), 1,
                      kGroup, tiles, of_grads_ + o * kGroupFloats + point * kPointStride,
                      outputs.size(), sums + point * kFilterPointStride, adds);
      });
    }
  }

  [[gnu::noinline, gnu::flatten]] void write_filters(Range inputs, Range outputs,
                                                     const float* sums) const {
    TapPanel taps;
    for_each_panel(inputs, outputs, [&](Range own_inputs, Range own_outputs) {
      const float* row =
          sums + (own_inputs.begin - inputs.begin) * kGroup + (own_outputs.begin - outputs.begin);
      for (int64_t i = 0; i < own_inputs.size(); ++i, row += kGroup) {
        for (int64_t c = 0; c < own_outputs.size(); c += kStep) {
          transform<ToFilterGrad>(
              [&](int point) { return read_vector<float>(row + point * kFilterPointStride + c); },
              [&](int tap, Floats x) { write(taps.at(i, tap, c), x.native); });
        }
      }
      unpack_taps(taps.floats, convolution_.filters, own_inputs, own_outputs);
    });
  }

  const Dense3x3& convolution_;
  Range inputs_, outputs_;
  double* squares_;
  float* const buffer_ = own_scratch();
  float* const of_inputs_ = buffer_ + Pixels::kBufferFloats;
  float* const of_grads_ = of_inputs_ + kGroups * kGroupFloats;
  float* const sums_ = of_grads_ + kGroups * kGroupFloats;
};

void write_weight_grad(const Dense3x3& convolution, Range runs, Range inputs, Range outputs,
                       double* squares) {
  WeightGrad(convolution, inputs, outputs, squares).run(runs);
}

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
