// Reads a 3x3 weight with its outputs along the lanes, to inspect it or to transform it.
#pragma once

#include "kernels/cpu/product/winograd/tiles.h"

namespace postops::cpu {
namespace {
namespace winograd {

constexpr int kTaps = 9;
// So many inputs' taps are moved at a time.
constexpr int64_t kInputsAtOnce = 16;

// Fills one panel, which has a row for each tap of each input. Spare columns get zeros.
void pack_taps(float* panel, const Filters& filters, Range inputs, Range outputs) {
  const float* corner = filters.at(outputs.begin, inputs.begin);
  const int64_t columns = outputs.size(), apart = filters.output_stride;
  if (columns < kPanelWidth)
    std::memset(panel, 0, inputs.size() * kTaps * kPanelWidth * sizeof(float));
  if (apart == 1) {
    for (int64_t row = 0; row < inputs.size() * kTaps; ++row) {
      const float* from =
          corner + row / kTaps * filters.input_stride + row % kTaps * filters.tap_stride;
      for_each_vector(columns, [&](int64_t c, auto lanes) {
        write(panel + row * kPanelWidth + c, lanes.load(from + c).native);
      });
    }
  } else if (filters.tap_stride != 1) {
    for (int tap = 0; tap < kTaps; ++tap) {
      turn<true>(panel + tap * kPanelWidth, kTaps * kPanelWidth, corner + tap * filters.tap_stride,
                 apart, columns, inputs.size());
    }
  } else if (filters.input_stride == kTaps) {
    turn<true>(panel, kPanelWidth, corner, apart, columns, inputs.size() * kTaps);
  } else {
    for (int64_t i = 0; i < inputs.size(); ++i) {
      turn<true>(panel + i * kTaps * kPanelWidth, kPanelWidth, corner + i * filters.input_stride,
                 apart, columns, kTaps);
    }
  }
}

// The reverse, for a weight that is contiguous or channels-last.
void unpack_taps(const float* panel, const Filters& filters, Range inputs, Range outputs) {
  float* corner = filters.at(outputs.begin, inputs.begin);
  if (filters.tap_stride == 1) {
    return turn<false>(corner, filters.output_stride, panel, kPanelWidth, inputs.size() * kTaps,
                       outputs.size());
  }
  for (int tap = 0; tap < kTaps; ++tap) {
    turn<false>(corner + tap * filters.tap_stride, filters.output_stride, panel + tap * kPanelWidth,
                kTaps * kPanelWidth, inputs.size(), outputs.size());
  }
}

// Calls function(inputs, outputs) for each part of these that fits one panel of taps.
template <class Function>
POSTOPS_INLINE void for_each_panel(Range inputs, Range outputs, Function function) {
  for (int64_t o = outputs.begin; o < outputs.end; o += kPanelWidth) {
    for (int64_t i = inputs.begin; i < inputs.end; i += kInputsAtOnce) {
      function(Range{i, smaller(i + kInputsAtOnce, inputs.end)},
               Range{o, smaller(o + kPanelWidth, outputs.end)});
    }
  }
}

struct alignas(64) TapPanel {
  float floats[kInputsAtOnce * kTaps * kPanelWidth];

  POSTOPS_INLINE float* at(int64_t input, int tap, int64_t column) {
    return floats + (input * kTaps + tap) * kPanelWidth + column;
  }
};

// One point's transformed filters of one group, or their gradients. The gap after them keeps the
// 36 points of a filter out of one set of the cache.
constexpr int64_t kFilterPointStride = (kGroup + kSliverRows) * kGroup + kLineBytes / sizeof(float);
constexpr int64_t kFilterGroupFloats = kPoints * kFilterPointStride;

// For a group of inputs and one of outputs, it writes the panels of each point.
[[gnu::noinline, gnu::flatten]] void transform_filters(float* to, const Filters& filters,
                                                       Range inputs, Range outputs) {
  TapPanel taps;
  const int first = filters.is_turned ? kTaps - 1 : 0, onward = filters.is_turned ? -1 : 1;
  for_each_panel(inputs, outputs, [&](Range own_inputs, Range own_outputs) {
    pack_taps(taps.floats, filters, own_inputs, own_outputs);
    float* row = to + (own_outputs.begin - outputs.begin) * inputs.size() +
                 (own_inputs.begin - inputs.begin) * kPanelWidth;
    for (int64_t i = 0; i < own_inputs.size(); ++i, row += kPanelWidth) {
      for (int64_t c = 0; c < own_outputs.size(); c += kStep) {
        transform<OfFilter>(
            [&](int tap) { return read_vector<float>(taps.at(i, first + tap * onward, c)); },
            [&](int point, Floats x) { write(row + point * kFilterPointStride + c, x.native); });
      }
    }
  });
}

POSTOPS_INLINE float total_of(Floats x) {
  float total = 0;
  unrolled<kStep>([&](int i) { total += x.native[i]; });
  return total;
}

// It reads the weight once, in the order of its memory.
[[gnu::flatten]] void sum_filters(const Filters& filters, int64_t input_count, Range outputs,
                                  FilterSums* sums) {
  const auto add = [](Floats x, Floats& magnitudes, Floats& squares) {
    const Floats scaled = x * FilterSums::kScale;
    magnitudes = magnitudes + Floats::of(Floats::Native(Words(x.native) & 0x7fffffffu));
    squares = fma(scaled, scaled, squares);
  };
  if (!filters.is_turned) {
    for (int64_t o = outputs.begin; o < outputs.end; ++o) {
      Floats magnitudes = 0, squares = 0;
      const float* filter = filters.at(o, 0);
      for_each_vector(input_count * kTaps, [&](int64_t i, auto lanes) {
        __builtin_prefetch(filter + i + kPrefetchBytes / sizeof(float));
        add(lanes.load(filter + i), magnitudes, squares);
      });
      sums[o] = {total_of(magnitudes), total_of(squares)};
    }
    return;
  }
  // Each input has a stretch of these outputs' taps, or in channels-last one for each tap.
  const int64_t stretches = filters.tap_stride == 1 ? 1 : kTaps,
                length = outputs.size() * kTaps / stretches;
  float* const totals[] = {own_scratch(), own_scratch() + rounded_up(length, kStep)};
  std::memset(totals[0], 0, 2 * rounded_up(length, kStep) * sizeof(float));
  for (int64_t row = 0; row < input_count * stretches; ++row) {
    const float* from = filters.at(outputs.begin, 0) + row * (filters.input_stride / stretches);
    for_each_vector(length, [&](int64_t i, auto lanes) {
      Floats magnitudes = read_vector<float>(totals[0] + i),
             squares = read_vector<float>(totals[1] + i);
      add(lanes.load(from + i), magnitudes, squares);
      write(totals[0] + i, magnitudes.native), write(totals[1] + i, squares.native);
    });
  }
  for (int64_t o = 0, each = kTaps / stretches; o < outputs.size(); ++o) {
    FilterSums& own = sums[outputs.begin + o] = {0, 0};
    for (int64_t i = o * each; i < (o + 1) * each; ++i)
      own.magnitudes += totals[0][i], own.squares += totals[1][i];
  }
}

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
