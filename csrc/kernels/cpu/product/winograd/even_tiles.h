// Tells which tiles Winograd's method may compute.
//
// It mixes a tile's 36 pixels. So it would spread a NaN, and let a huge value drown small ones. A
// tile is even if it is of an ordinary size, and no output's window is far smaller than the whole
// tile. A window of zeros does not count, since its output is known: it is exactly the bias.
#pragma once

#include "kernels/cpu/product/winograd/tiles.h"

namespace postops::cpu {
namespace {
namespace winograd {

// Within these magnitudes, the transforms neither overflow nor lose bits to underflow.
constexpr float kLeastTile = 0x1p-80, kLargestTile = 0x1p80;

// As integers, magnitudes are in order with NaN above all others.
using Magnitudes = NativeVector<int32_t>;

POSTOPS_INLINE Magnitudes larger_of(Magnitudes x, Magnitudes y) { return x < y ? y : x; }
POSTOPS_INLINE Magnitudes magnitudes_of(Floats x) { return Magnitudes(x.native) & 0x7fffffff; }

// Lane i of the result is the largest lane of vectors[i].
template <int kCount = kStep>
POSTOPS_INLINE Magnitudes largest_lanes(Magnitudes* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    Magnitudes even{};
    unrolled<kStep>([&](int i) { even[i] = 2 * i; });
    unrolled<kCount / 2>([&](int i) {
      const Magnitudes x = vectors[2 * i], y = vectors[2 * i + 1];
      vectors[i] = larger_of(shuffled(x, y, even), shuffled(x, y, even + 1));
    });
    return largest_lanes<kCount / 2>(vectors);
  }
}

// Writes each pixel's largest magnitude over the channels, and zeros up to a whole vector.
POSTOPS_INLINE void measure_pixels(const DenseImages& images, const float* first, int64_t count,
                                   int32_t* sizes) {
  if (images.is_planar) {
    return for_each_vector(count, [&](int64_t x, auto lanes) {
      Magnitudes largest{};
      for (int64_t c = 0; c < images.channels; ++c) {
        largest =
            larger_of(largest, magnitudes_of(lanes.load(first + c * images.channel_stride() + x)));
      }
      write(sizes + x, largest);
    });
  }
  for (int64_t x = 0; x < count; x += kStep) {
    Magnitudes of_pixel[kStep] = {};
    for (int64_t i = 0; i < smaller(kStep, count - x); ++i) {
      const float* pixel = first + (x + i) * images.channels;
      Magnitudes largest{};
      for_each_vector(images.channels, [&](int64_t c, auto lanes) {
        largest = larger_of(largest, magnitudes_of(lanes.load(pixel + c)));
      });
      of_pixel[i] = largest;
    }
    write(sizes + x, largest_lanes(of_pixel));
  }
}

struct CheckedRun : TileRun {
  uint32_t even;  // a bit for each tile
  uint16_t
      empty[kLongestTileRun];  // for each tile, a bit for each output whose window has only zeros
};

[[gnu::noinline, gnu::flatten]] CheckedRun checked(const Dense3x3& convolution,
                                                   const TileRun& run) {
  const DenseImages &input = convolution.input, &output = convolution.output;
  const int64_t top = run.y - convolution.top_padding, left = run.x - convolution.left_padding;
  const int64_t width = 4 * run.count + 2;
  const Range columns{larger(left, 0), smaller(left + width, input.width)};
  int32_t sizes[kSide][4 * kLongestTileRun + 2 + 2 * kStep] = {};
  for (int64_t y = larger(top, 0); y < smaller(top + kSide, input.height) && columns.size() > 0;
       ++y) {
    measure_pixels(input, input.at(run.image, y, columns.begin, 0), columns.size(),
                   sizes[y - top] + (columns.begin - left));
  }

  // For each column of outputs, its smallest window and its largest. The largest counts those
  // past the output too, since a cropped input has pixels there.
  int32_t least[4 * kLongestTileRun + kStep], most[4 * kLongestTileRun + kStep],
      empty[4 * kLongestTileRun + kStep];
  const int64_t rows = smaller(4, output.height - run.y);
  for (int64_t x = 0; x < 4 * run.count; x += kStep) {
    Magnitudes of_row[kSide], low = Magnitudes{} + INT32_MAX, high{}, zeros{};
    unrolled<kSide>([&](int y) {
      const auto at = [&](int i) { return read<Magnitudes>(sizes[y] + x + i); };
      of_row[y] = larger_of(larger_of(at(0), at(1)), at(2));
    });
    for (int64_t y = 0; y < 4; ++y) {
      const Magnitudes window = larger_of(larger_of(of_row[y], of_row[y + 1]), of_row[y + 2]);
      if (y < rows) low = ((window < low) & (window > 0)) ? window : low;
      zeros |= (window == 0) & (1 << 4 * int(y));
      high = larger_of(high, window);
    }
    write(least + x, low), write(most + x, high), write(empty + x, zeros);
  }

  CheckedRun result{run, 0, {}};
  for (int64_t tile = 0; tile < run.count; ++tile) {
    int32_t low = INT32_MAX, high = 0;
    for (int64_t x = 4 * tile; x < 4 * tile + 4; ++x) {
      if (run.x + x < output.width) low = smaller(low, least[x]);
      high = larger(high, most[x]);
      result.empty[tile] |= empty[x] << x % 4;
    }
    const float window = read<float>(&low), whole = read<float>(&high);
    const bool is_ordinary = kLeastTile <= whole && whole <= kLargestTile;
    const bool is_even = low == INT32_MAX || whole <= convolution.largest_ratio * window;
    result.even |= uint32_t(high == 0 || (is_ordinary && is_even)) << tile;
  }
  return result;
}

}  // namespace winograd
}  // namespace
}  // namespace postops::cpu
