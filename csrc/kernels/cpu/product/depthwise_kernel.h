// Depthwise convolution, a rectangle of pixels and a group of channels at a time.
#pragma once

#include "kernels/cpu/product/follower.h"
#include "kernels/cpu/product/sliding.h"

namespace postops::cpu {
namespace {

constexpr int kGroupVectors = kChannelGroup / kLanes<float>;

// So many groups of sums fit the registers. They are pixels, or taps of the weight's gradient.
constexpr int kPixelsAtOnce = Stencil::kOverrun / kGroupVectors;
constexpr int kTapsAtOnce = kGroupVectors > 2 ? 3 : 10 / kGroupVectors;

template <int kSlots>
struct GroupSums {
  Floats sums[kSlots][kGroupVectors];

  // Calls function(slot, offset in the group, its sums).
  template <class Function>
  POSTOPS_INLINE void for_each(Function function) {
    unrolled<kSlots>([&](int s) {
      unrolled<kGroupVectors>([&](int v) { function(s, v * kLanes<float>, sums[s][v]); });
    });
  }

  // Adds `shared` times `pixel_of(slot)` to each slot.
  template <class Function>
  POSTOPS_INLINE void add(const float* shared, Function pixel_of) {
    Floats factors[kGroupVectors];
    unrolled<kGroupVectors>(
        [&](int v) { factors[v] = read_vector<float>(shared + v * kLanes<float>); });
    for_each([&](int s, int at, Floats& sum) {
      sum = fma(factors[at / kLanes<float>], read_vector<float>(pixel_of(s) + at), sum);
    });
  }
};

// The stencil points at the first of `groups`, and the others lie beside that one.
[[gnu::noinline, gnu::flatten]] void filter(const Depthwise& convolution,
                                            const Stencil::Phase phase, Range groups,
                                            const float* bias, Lookahead& lookahead) {
  Lookahead ahead = lookahead;
  const int64_t weights_in_group = convolution.taps() * kChannelGroup;
  for (int64_t first = 0; first < phase.pixels; first += kPixelsAtOnce) {
    const int64_t count = phase.pixels - first;
    for (int64_t g = groups.begin; g < groups.end; ++g) {
      const int64_t channel = offset_of(convolution, groups, g);
      if (ahead.target) unrolled<kPixelsAtOnce>([&](int) { ahead.advance(); });
      GroupSums<kPixelsAtOnce> pixels;
      pixels.for_each([&](int, int at, Floats& sum) {
        sum = bias ? read_vector<float>(bias + g * kChannelGroup + at) : 0;
      });
      const float* weight = convolution.weight + g * weights_in_group;
      const float* const* sources = phase.sources + first;
      for (int64_t tap = 0; tap < phase.taps; ++tap, sources += phase.pixels) {
        pixels.add(weight + phase.weights[tap], [&](int s) { return sources[s] + channel; });
      }
      pixels.for_each([&](int s, int at, Floats& sum) {
        if (s < count) write(phase.targets[first + s] + channel + at, sum.native);
      });
    }
  }
  lookahead = ahead;
}

// The stencil's targets are the output's gradient.
[[gnu::noinline, gnu::flatten]] void correlate(const Depthwise& convolution,
                                               const Stencil::Phase phase, Range groups, float* all,
                                               Lookahead ahead) {
  for (int64_t g = groups.begin; g < groups.end; ++g) {
    const int64_t channel = offset_of(convolution, groups, g);
    float* sums = all + g * phase.taps * kChannelGroup;
    for (int64_t first = 0; first < phase.taps; first += kTapsAtOnce) {
      GroupSums<kTapsAtOnce> taps;
      taps.for_each([](int, int, Floats& sum) { sum = 0; });
      const float* const* sources[kTapsAtOnce];
      unrolled<kTapsAtOnce>([&](int s) {
        sources[s] = phase.sources + smaller(first + s, phase.taps - 1) * phase.pixels;
      });
      for (int64_t p = 0; p < phase.pixels; ++p) {
        if (first == 0 && ahead.target) ahead.advance();
        taps.add(phase.targets[p] + channel, [&](int s) { return sources[s][p] + channel; });
      }
      taps.for_each([&](int s, int at, Floats& sum) {
        if (first + s >= phase.taps) return;
        float* total = sums + phase.weights[first + s] + at;
        write(total, (read_vector<float>(total) + sum).native);
      });
    }
  }
}

// Walks the targets of a convolution rectangle by rectangle.
template <class AnyStencil>
class Walk {
 public:
  Walk(const Depthwise& convolution, bool is_backward, const void* from, const void* to)
      : convolution_(convolution),
        height_{convolution.height, is_backward},
        width_{convolution.width, is_backward},
        columns_(smaller(width_.targets(), most_pixels(convolution))),
        rows_(smaller(height_.targets(), most_pixels(convolution) / columns_)),
        is_large_(convolution.images * convolution.channels * height() * width() *
                      int64_t(sizeof(float)) >
                  kCachedBytes),
        zeros_(new Group[convolution.groups()]()),
        source_(convolution, from, height_.sources(), width_.sources(),
                height_.most_sources_of(rows_) * width_.most_sources_of(columns_)),
        target_(convolution, to, height_.targets(), width_.targets(), rows_ * columns_),
        stencil_(height_, width_, rows_, columns_, zeros_[0].values) {}

  int64_t height() const { return height_.targets(); }
  int64_t width() const { return width_.targets(); }

  // Calls kernel(phase, groups) for everything, and done(row) whenever all before a row is done.
  // `rows` count through the images.
  template <bool kReadsTarget, class Kernel, class Done>
  void run(Range rows, Range groups, Kernel kernel, Done done) {
    while (rows.begin < rows.end) {
      const int64_t image = rows.begin / height(), top = rows.begin % height();
      const int64_t count = smaller(smaller(rows_, rows.size()), height() - top);
      for (int64_t left = 0; left < width(); left += columns_) {
        const Rectangle to{{top, top + count}, {left, smaller(left + columns_, width())}};
        run_rectangle<kReadsTarget>(image, to, groups, kernel);
      }
      done(rows.begin += count);
    }
  }

 private:
  static int64_t most_pixels(const Depthwise& convolution) {
    const int64_t listed = AnyStencil::most_pixels(convolution);
    const int64_t hot = convolution.is_planar ? listed : 2 * kHotFloats / convolution.channels;
    const int64_t strided =
        kMostStridedPixels / convolution.height.stride / convolution.width.stride;
    return larger(smaller(smaller(listed, hot), smaller(strided, kMostStencilPixels)),
                  kFewestStencilPixels);
  }

  template <bool kReadsTarget, class Kernel>
  void run_rectangle(int64_t image, const Rectangle& to, Range groups, Kernel kernel) {
    const Rectangle from{height_.sources_of(to.rows), width_.sources_of(to.columns)};
    if (source_.is_direct()) {
      Pixels source = source_.direct(image, from), target = target_.direct(image, to);
      const int64_t first = convolution_.first_channel(groups.begin);
      source.corner += first, target.corner += first;
      stencil_.aim(source, target);
      const auto after = [](const Pixels& pixels) {
        const auto [rows, columns] = pixels.rectangle;
        return reinterpret_cast<const char*>(pixels.at(rows.end - 1, columns.end));
      };
      // Of a small tensor, or of a part of the channels, little would be fetched that is wanted.
      // With a stride, the loops are too short to hide the fetching.
      const bool fetches = is_large_ && 2 * groups.size() >= convolution_.groups() &&
                           height_.source_step() * width_.source_step() == 1;
      Lookahead ahead = fetches ? Lookahead{after(source), after(target)} : Lookahead{};
      for (const auto& phase : stencil_) kernel(phase, groups, ahead);
      return;
    }
    for (int64_t g = groups.begin; g < groups.end; ++g) {
      source_.copy</*kReads=*/true>(image, g, from);
      if (kReadsTarget) target_.copy</*kReads=*/true>(image, g, to);
      stencil_.aim(source_.buffered(from), target_.buffered(to));
      Lookahead none;
      for (const auto& phase : stencil_) kernel(phase, Range{g, g + 1}, none);
      if (!kReadsTarget) target_.copy</*kReads=*/false>(image, g, to);
    }
  }

  const Depthwise& convolution_;
  Direction height_, width_;
  int64_t columns_, rows_;  // of a rectangle
  bool is_large_;
  std::unique_ptr<Group[]> zeros_;
  Images source_, target_;
  AnyStencil stencil_;
};

template <class AnyStencil>
void convolve_with(const Depthwise& convolution, bool is_backward, const void* from, void* to,
                   Range units, const Pass* chain) {
  Walk<AnyStencil> walk(convolution, is_backward, from, to);
  const int64_t groups = convolution.groups(), height = walk.height();
  const auto kernel = [&](const auto& phase, Range some, Lookahead& ahead) {
    filter(convolution, phase, some, is_backward ? nullptr : convolution.bias, ahead);
  };
  const auto before = [&](int64_t unit) { return elements_before(convolution, unit); };
  Follower follower(chain, {before(units.begin), before(units.end)});
  if (!convolution.is_planar) {
    return walk.template run<false>(units, {0, groups}, kernel,
                                    [&](int64_t row) { follower.catch_up(before(row)); });
  }
  for (int64_t unit = units.begin; unit < units.end; ++unit) {
    const int64_t image = unit / groups, group = unit % groups;
    walk.template run<false>({image * height, (image + 1) * height}, {group, group + 1}, kernel,
                             [](int64_t) {});
    follower.catch_up(before(unit + 1));
  }
}

template <class AnyStencil>
void add_weight_grad_with(const Depthwise& convolution, const void* input, const void* grad,
                          Range rows, Range groups, float* sums) {
  const auto kernel = [&](const auto& phase, Range some, Lookahead& ahead) {
    correlate(convolution, phase, some, sums, ahead);
  };
  Walk<AnyStencil> walk(convolution, /*is_backward=*/false, input, grad);
  if (!convolution.is_planar) return walk.template run<true>(rows, groups, kernel, [](int64_t) {});
  for (int64_t g = groups.begin; g < groups.end; ++g) {
    walk.template run<true>(rows, {g, g + 1}, kernel, [](int64_t) {});
  }
}

void convolve(const Depthwise& convolution, bool is_backward, const void* from, void* to,
              Range units, const Pass* chain) {
  (SlidingStencil::suits(convolution, is_backward)
       ? convolve_with<SlidingStencil>
       : convolve_with<Stencil>)(convolution, is_backward, from, to, units, chain);
}

void add_weight_grad(const Depthwise& convolution, const void* input, const void* grad, Range rows,
                     Range groups, float* sums) {
  (SlidingStencil::suits(convolution, /*is_backward=*/false)
       ? add_weight_grad_with<SlidingStencil>
       : add_weight_grad_with<Stencil>)(convolution, input, grad, rows, groups, sums);
}

}  // namespace
}  // namespace postops::cpu
