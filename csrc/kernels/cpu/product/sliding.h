// Depthwise convolution without dilation, and with a stride of 1 or in forward 2. Neighbouring
// pixels then read the same sources, so one load serves a whole row of the kernel.
#pragma once

#include "kernels/cpu/product/stencil.h"

namespace postops::cpu {
namespace {

// Lists the source pixels of a rectangle, with its margin. Padding points at zeros.
class SlidingStencil {
 public:
  static constexpr int kPixelsAtOnce = 8;

  struct Phase {
    Pixels target;
    const float* const* sources;  // [row][column], from the first target's top left tap
    int64_t pitch, kernel_height, kernel_width, stride;
    bool is_backward;
  };

  static bool suits(const Depthwise& convolution, bool is_backward) {
    const Axis &height = convolution.height, &width = convolution.width;
    return height.dilation == 1 && width.dilation == 1 && width.stride <= (is_backward ? 1 : 2) &&
           (height.stride == width.stride) &&
           (width.kernel == 3 || width.kernel == 5 || width.kernel == 7);
  }
  static int64_t most_pixels(const Depthwise&) { return kMostStencilPixels / 2; }

  SlidingStencil(Direction height, Direction width, int64_t rows, int64_t columns,
                 const float* zeros)
      : height_(height),
        width_(width),
        zeros_(zeros),
        pitch_((columns + kPixelsAtOnce) * width.axis.stride + width.reach()),
        sources_(new const float*[(rows * height.axis.stride + height.reach()) * pitch_]) {}

  const Phase* begin() const { return &phase_; }
  const Phase* end() const { return &phase_ + 1; }

  void aim(const Pixels& source, const Pixels& target) {
    const auto [rows, columns] = target.rectangle;
    const int64_t top = height_.first_source_of(rows.begin);
    const int64_t left = width_.first_source_of(columns.begin);
    const Range across = source.rectangle.columns, down = source.rectangle.rows;
    for (int64_t r = 0; r < rows.size() * height_.axis.stride + height_.reach(); ++r) {
      const float** list = sources_.get() + r * pitch_;
      for (int64_t c = 0; c < pitch_; ++c) list[c] = zeros_;
      if (top + r < down.begin || top + r >= down.end) continue;
      for (int64_t x = across.begin; x < across.end; ++x) list[x - left] = source.at(top + r, x);
    }
    phase_ = {target,
              sources_.get(),
              pitch_,
              height_.axis.kernel,
              width_.axis.kernel,
              width_.axis.stride,
              width_.is_backward};
  }

 private:
  Direction height_, width_;
  const float* zeros_;
  int64_t pitch_;
  std::unique_ptr<const float*[]> sources_;
  Phase phase_;
};

template <int kWidthValue, int kStrideValue>
struct Slide {
  static constexpr int kWidth = kWidthValue, kStride = kStrideValue;

  // Calls function(pixel, tap, source) for a row of the kernel over neighbouring pixels.
  template <int kPixels, class Function>
  static POSTOPS_INLINE void over(const float* const* sources, int64_t channel, Function function) {
    unrolled<(kPixels - 1) * kStride + kWidth>([&](int column) {
      Floats source = read_vector<float>(sources[column] + channel);
      keep_in_register(source);
      unrolled<kWidth>([&](int tap) {
        const int first = column - tap;
        if (first >= 0 && first % kStride == 0 && first / kStride < kPixels)
          function(first / kStride, tap, source);
      });
    });
  }
};

template <int kStride = 1, class Function>
POSTOPS_INLINE void with_slide(const SlidingStencil::Phase& phase, Function function) {
  if constexpr (kStride == 1) {
    if (phase.stride == 2) return with_slide<2>(phase, function);
  }
  if (phase.kernel_width == 3) return function(Slide<3, kStride>{});
  if (phase.kernel_width == 5) return function(Slide<5, kStride>{});
  function(Slide<7, kStride>{});
}

template <class Slide>
[[gnu::noinline, gnu::flatten]] void filter_sliding(const Depthwise& convolution,
                                                    const SlidingStencil::Phase phase, Range groups,
                                                    const float* bias, Lookahead& lookahead) {
  constexpr int kPixels = SlidingStencil::kPixelsAtOnce, kWidth = Slide::kWidth;
  Lookahead ahead = lookahead;
  const auto [rows, columns] = phase.target.rectangle;
  // Backward turns the kernel round.
  const int64_t taps = convolution.taps(),
                step = phase.is_backward ? -kChannelGroup : kChannelGroup;
  const float* weights = convolution.weight + (phase.is_backward ? taps - 1 : 0) * kChannelGroup;
  for (int64_t y = 0; y < rows.size(); ++y) {
    for (int64_t x = 0; x < columns.size(); x += kPixels) {
      const int64_t count = smaller(kPixels, columns.size() - x);
      float* target = phase.target.at(rows.begin + y, columns.begin + x);
      for (int64_t place = 0; place < groups.size() * kChannelGroup; place += kLanes<float>) {
        const int64_t g = groups.begin + place / kChannelGroup, lane = place % kChannelGroup;
        const int64_t channel = offset_of(convolution, groups, g) + lane;
        for (int64_t i = 0; ahead.target && lane == 0 && i < count; ++i) ahead.advance();
        const Floats start = bias ? read_vector<float>(bias + g * kChannelGroup + lane) : 0;
        Floats sums[kPixels], row[kWidth];
        unrolled<kPixels>([&](int p) { sums[p] = start; });
        const float* weight = weights + g * taps * kChannelGroup + lane;
        for (int64_t i = 0; i < phase.kernel_height; ++i) {
          unrolled<kWidth>([&](int j) { row[j] = read_vector<float>(weight), weight += step; });
          Slide::template over<kPixels>(
              phase.sources + (y * Slide::kStride + i) * phase.pitch + x * Slide::kStride, channel,
              [&](int p, int j, Floats source) { sums[p] = fma(row[j], source, sums[p]); });
        }
        unrolled<kPixels>([&](int p) {
          if (p < count) write(target + p * phase.target.pixel_stride + channel, sums[p].native);
        });
      }
    }
  }
  lookahead = ahead;
}

// For one row of the kernel, and one vector of channels.
template <class Slide>
struct RowSums {
  static constexpr int kWidth = Slide::kWidth;
  // Three sums alone would wait for each other.
  static constexpr int kSets = kWidth == 3 ? 2 : 1;
  Floats sums[kSets][kWidth];

  // In ever shorter blocks, since a padded one could meet a NaN that no tap does.
  template <int kPixels = SlidingStencil::kPixelsAtOnce>
  POSTOPS_INLINE void add(const float* const* sources, int64_t channel, const float* grad,
                          int64_t stride, int64_t count) {
    for (; count >= kPixels;
         count -= kPixels, sources += kPixels * Slide::kStride, grad += kPixels * stride) {
      Floats grads[kPixels];
      unrolled<kPixels>([&](int p) { grads[p] = read_vector<float>(grad + p * stride); });
      Slide::template over<kPixels>(sources, channel, [&](int p, int j, Floats source) {
        sums[p % kSets][j] = fma(grads[p], source, sums[p % kSets][j]);
      });
    }
    if constexpr (kPixels > 1) add<kPixels / 2>(sources, channel, grad, stride, count);
  }
};

// The stencil's targets are the output's gradient.
template <class Slide>
[[gnu::noinline, gnu::flatten]] void correlate_sliding(const Depthwise& convolution,
                                                       const SlidingStencil::Phase phase,
                                                       Range groups, float* all, Lookahead ahead) {
  const auto [rows, columns] = phase.target.rectangle;
  constexpr int kWidth = Slide::kWidth;
  for (int64_t place = 0; place < groups.size() * kChannelGroup; place += kLanes<float>) {
    const int64_t g = groups.begin + place / kChannelGroup, lane = place % kChannelGroup;
    const int64_t channel = offset_of(convolution, groups, g) + lane;
    float* total = all + g * phase.kernel_height * kWidth * kChannelGroup + lane;
    for (int64_t i = 0; i < phase.kernel_height; ++i) {
      RowSums<Slide> row;
      unrolled<kWidth * row.kSets>([&](int j) { row.sums[j / kWidth][j % kWidth] = 0; });
      for (int64_t y = 0; y < rows.size(); ++y) {
        const bool fetches = ahead.target && lane == 0 && (y + i) % phase.kernel_height == 0;
        for (int64_t x = 0; fetches && x < columns.size(); ++x) ahead.advance();
        row.add(phase.sources + (y * Slide::kStride + i) * phase.pitch, channel,
                phase.target.at(rows.begin + y, columns.begin) + channel, phase.target.pixel_stride,
                columns.size());
      }
      unrolled<kWidth>([&](int j) {
        const Floats sum =
            row.kSets > 1 ? row.sums[0][j] + row.sums[row.kSets - 1][j] : row.sums[0][j];
        write(total, (read_vector<float>(total) + sum).native), total += kChannelGroup;
      });
    }
  }
}

void filter(const Depthwise& convolution, const SlidingStencil::Phase& phase, Range groups,
            const float* bias, Lookahead& ahead) {
  with_slide(phase, [&](auto slide) {
    filter_sliding<decltype(slide)>(convolution, phase, groups, bias, ahead);
  });
}

void correlate(const Depthwise& convolution, const SlidingStencil::Phase& phase, Range groups,
               float* all, Lookahead ahead) {
  with_slide(phase, [&](auto slide) {
    correlate_sliding<decltype(slide)>(convolution, phase, groups, all, ahead);
  });
}

}  // namespace
}  // namespace postops::cpu
