#include "ops/product/dense.h"

#include <cmath>
#include <numeric>
#include <vector>

#include "base/switches.h"
#include "ops/product/parts.h"

namespace postops::cpu {
namespace {

// In tests, an output's rounding error stays below the first, times its tile's largest input and
// the root of its filter's squares. The manual promises kPromisedError of its window's, times the
// filter's magnitudes.
constexpr float kTileError = 1.2e-5, kPromisedError = 1e-5, kLargestRatio = 20;
// Below this ratio, so many tiles would be uneven that PyTorch is faster.
constexpr float kLeastRatio = 4;
// A smaller filter would lose bits to underflow as it is transformed.
constexpr float kLeastFilter = 0x1p-100;
// A weight's gradient is off by less than the first, times the root of the squares that the kernel
// returns.
constexpr double kGradientError = 6e-7, kPromisedRelativeError = 4e-6;

Range whole_groups(int64_t channels, int64_t index, int64_t count) {
  return part_of(channels, index, count, kWinogradChannels);
}

// Into how many parts to cut the outputs. Each part transforms its tiles again, and each thread
// transforms its own filters.
int64_t parts_across(const Dense3x3& convolution, int64_t threads) {
  constexpr double kTile = 24, kFilter = 16;  // the transforms' costs, in outputs and in tiles
  const Tiling tiling = convolution.tiling();
  const int64_t groups = at::ceil_div(convolution.output.channels, kWinogradChannels);
  int64_t best = 1;
  double least = INFINITY;
  for (int64_t across = 1; across <= std::min(threads, groups); ++across) {
    const double tiles = at::ceil_div(tiling.runs(), threads / across) * tiling.longest_run();
    const double cost =
        (tiles + kFilter) * (at::ceil_div(groups, across) * kWinogradChannels + kTile);
    if (cost < least) least = cost, best = across;
  }
  return best;
}

int64_t threads_of(const Dense3x3& c) {
  return threads_for(36.0 * c.tiling().tiles() * c.input.channels * c.output.channels);
}

double sum_of_squares(const float* data, int64_t count) {
  constexpr int64_t kStretch = 4096;
  std::vector<double> sums(at::ceil_div(count, kStretch));
  in_parallel(sums.size(), threads_for(double(count) * kMultiplicationsPerElement), [&](int64_t i) {
    const int64_t end = std::min(count, (i + 1) * kStretch);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t k = i * kStretch; k < end; ++k) sum += data[k] * data[k];
    sums[i] = sum;
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

// Whether some filter's weight at this tap passes the test. Usually the first one does.
template <class Test>
bool any_at_tap(const Filters& filters, int64_t inputs, int64_t outputs, int tap, Test test) {
  for (int64_t o = 0; o < outputs; ++o) {
    for (int64_t i = 0; i < inputs; ++i) {
      if (test(filters.at(o, i)[tap * filters.tap_stride])) return true;
    }
  }
  return false;
}

}  // namespace

float largest_ratio_for(const Filters& filters, int64_t inputs, int64_t outputs) {
  const auto is_fraction = [](float w) { return std::abs(w) < 0x1p23f && w != int32_t(w); };
  bool has_fractions = false;
  for (int tap = 0; tap < 9; ++tap) {
    if (!any_at_tap(filters, inputs, outputs, tap, [](float w) { return w != 0; })) return 0;
    has_fractions = has_fractions || any_at_tap(filters, inputs, outputs, tap, is_fraction);
  }
  if (!has_fractions) return 0;

  std::vector<FilterSums> sums(outputs);
  const int64_t parts = threads_for(9.0 * inputs * outputs * kMultiplicationsPerElement);
  in_parallel(parts, parts, [&](int64_t i) {
    best_kernel().dense.sum_filters(filters, inputs, part_of(outputs, i, parts), sums.data());
  });
  float ratio = kLargestRatio;
  for (const auto [magnitudes, squares] : sums) {
    if (magnitudes == 0) continue;
    const float root = std::sqrt(squares) / FilterSums::kScale;
    if (!(magnitudes >= kLeastFilter && std::isfinite(root))) return 0;
    ratio = std::min(ratio, kPromisedError / kTileError * magnitudes / root);
  }
  return ratio < kLeastRatio ? 0 : ratio;
}

void convolve(const Dense3x3& convolution, const Pass* chain) {
  const Tiling tiling = convolution.tiling();
  const int64_t threads = threads_of(convolution), across = parts_across(convolution, threads);
  const int64_t down = std::min(threads / across, tiling.runs());
  // A chain can follow a thread that writes whole stretches, if those divide evenly enough.
  const int64_t stretches = tiling.runs() / tiling.runs_in_a_stretch();
  const bool follows = chain && across == 1 && at::round_up(stretches, down) <= stretches * 1.04;
  const auto runs_of = [&](int64_t part) {
    return part_of(tiling.runs(), part, down, follows ? tiling.runs_in_a_stretch() : 1);
  };
  in_parallel(down * across, threads, [&](int64_t i) {
    const Range outputs = whole_groups(convolution.output.channels, i % across, across);
    const int64_t direct = best_kernel().dense.convolve(convolution, runs_of(i / across), outputs,
                                                        follows ? chain : nullptr);
    if (i % across == 0 && direct > 0) tile_counts.direct += direct;
  });
  tile_counts.all += tiling.tiles();
  if (follows) {
    run_seams(*chain, down, [&](int64_t i) { return tiling.elements_before(runs_of(i).begin); });
  } else if (chain) {
    run_afterwards(*chain);
  }
}

bool weight_grad(const Dense3x3& convolution) {
  const Tiling tiling = convolution.tiling();
  const int64_t inputs = convolution.input.channels, outputs = convolution.output.channels;
  const int64_t size = 9 * inputs * outputs;
  const auto pieces = [](int64_t channels, int64_t most) { return at::ceil_div(channels, most); };
  const int64_t pairs = pieces(inputs, kGradientChannels) * pieces(outputs, kGradientChannels);
  const int64_t wanted =
      std::max(std::min(tiling.tiles() / kFewestTilesInAPart, kUsualGradientParts / pairs),
               std::min(tiling.tiles() / kTilesInALongPart, kMostPartialProducts / pairs));
  // The parts are freed before the input's gradient is made, and take less memory than that.
  const DenseImages& input = convolution.input;
  const int64_t affordable = input.count * input.height * input.width * inputs / size;
  const PartialTotals totals(convolution.filters.data, size,
                             std::min({wanted, affordable, tiling.runs()}));

  // How the channels are divided changes no sum.
  const int64_t threads = threads_of(convolution);
  const int64_t most = totals.parts() * pairs >= threads ? kGradientChannels : kWinogradChannels;
  const int64_t down = pieces(inputs, most), across = pieces(outputs, most);
  const int64_t groups = pieces(inputs, kWinogradChannels) * pieces(outputs, kWinogradChannels);
  std::vector<double> squares(totals.parts() * groups);
  take_turns(totals.parts() * down * across, threads, [&](int64_t task) {
    const int64_t part = task / (down * across), pair = task % (down * across);
    Dense3x3 own = convolution;
    own.filters.data = totals.of(part);
    best_kernel().dense.weight_grad(
        own, part_of(tiling.runs(), part, totals.parts()), whole_groups(inputs, pair % down, down),
        whole_groups(outputs, pair / down, across), &squares[part * groups]);
  });
  totals.add_up();
  // A huge input whose own gradients are zeros, for example, drowns the rest of its tiles.
  const double error =
      kGradientError * std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
  const double norm = std::sqrt(sum_of_squares(convolution.filters.data, size));
  return std::isfinite(norm) && error <= kPromisedRelativeError * norm;
}

}  // namespace postops::cpu
