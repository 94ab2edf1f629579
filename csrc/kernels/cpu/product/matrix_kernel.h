// The matrix product, with float32 sums.
//
// A block of the right matrix is packed into panels, and stays in the L2 cache. Slivers of six rows
// of the left one pass over it, with a patch of the result in the registers.
#pragma once

#include <memory>

#include "kernels/cpu/product/follower.h"
#include "kernels/cpu/product/staging.h"
#include "kernels/cpu/product/turn.h"

namespace postops::cpu {
namespace {

// With 32 registers, or with 16.
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif
constexpr int kPanelWidth = kPanelVectors * kLanes<float>;
constexpr int kSliversPackedAtOnce = 8;

struct Sliver {
  const float* rows[kSliverRows];  // Past the last row, they repeat it.
  int64_t step, depth, count;
  float* result;
  int64_t result_stride;
  bool adds;
  const float *row_bias, *column_bias;
};

// The patch that starts at `column`, and is `width` wide.
template <int kVectors>
POSTOPS_INLINE void multiply_patch(const Sliver& sliver, const float* panel, int64_t column,
                                   int64_t width, int64_t panel_stride = kPanelWidth) {
  constexpr int kStep = kLanes<float>;
  float* const result = sliver.result + column;
  const int64_t stride = sliver.result_stride;
  Floats sums[kSliverRows][kVectors];
  const float* rows[kSliverRows];
  unrolled<kSliverRows>([&](int r) {
    rows[r] = sliver.rows[r];
    unrolled<kVectors>([&](int v) {
      sums[r][v] = 0;
      // For the next sliver, since a short sum is over before its own lines could arrive.
      if (v * kVectorBytes % kLineBytes != 0) return;
      __builtin_prefetch(result + (kSliverRows + r) * stride + v * kStep, 1, 2);
    });
  });
  const int64_t step = sliver.step, end = sliver.depth * step;
#pragma GCC unroll 4
  for (int64_t k = 0; k < end; k += step, panel += panel_stride) {
    Floats right[kVectors];
    unrolled<kVectors>([&](int v) { right[v] = read_vector<float>(panel + v * kStep); });
    unrolled<kSliverRows>([&](int r) {
      const Floats left = rows[r][k];
      unrolled<kVectors>([&](int v) { sums[r][v] = fma(left, right[v], sums[r][v]); });
    });
  }

  const float* column_bias = sliver.column_bias ? sliver.column_bias + column : nullptr;
  if (width == kVectors * kStep && sliver.count == kSliverRows) {
    const auto store = [&](auto added) {
      unrolled<kSliverRows>([&](int r) {
        unrolled<kVectors>([&](int v) {
          write(result + r * stride + v * kStep, added(sums[r][v], r, v * kStep).native);
        });
      });
    };
    if (sliver.adds) {
      store(
          [&](Floats x, int r, int c) { return x + read_vector<float>(result + r * stride + c); });
    } else if (column_bias) {
      store([&](Floats x, int, int c) { return x + read_vector<float>(column_bias + c); });
    } else if (const float* row_bias = sliver.row_bias) {
      store([&](Floats x, int r, int) { return x + row_bias[r]; });
    } else {
      store([](Floats x, int, int) { return x; });
    }
    return;
  }
  float patch[kSliverRows][kVectors * kStep];
  unrolled<kSliverRows>([&](int r) {
    unrolled<kVectors>([&](int v) { write(&patch[r][v * kStep], sums[r][v].native); });
  });
  for (int64_t r = 0; r < sliver.count; ++r) {
    float* row = result + r * stride;
    const float* added = sliver.adds ? row : column_bias;
    const float same = sliver.row_bias && !added ? sliver.row_bias[r] : 0;
    for (int64_t c = 0; c < width; ++c) row[c] = patch[r][c] + (added ? added[c] : same);
  }
}

template <int kVectors = kPanelVectors>
[[gnu::noinline, gnu::flatten]] void multiply_edge(const Sliver& sliver, const float* panel,
                                                   int64_t column, int64_t width) {
  if constexpr (kVectors > 1) {
    if (width <= (kVectors - 1) * kLanes<float>) {
      return multiply_edge<kVectors - 1>(sliver, panel, column, width);
    }
  }
  multiply_patch<kVectors>(sliver, panel, column, width);
}

// `ahead` is where the next sliver's rows begin, if they have yet to be fetched.
[[gnu::noinline, gnu::flatten]] void multiply_sliver(const Sliver& sliver, const float* panels,
                                                     int64_t columns, const float* ahead,
                                                     int64_t ahead_stride) {
  constexpr int kLine = kLineBytes / sizeof(float);
  const int64_t each = sliver.depth * kPanelWidth / larger(columns, kPanelWidth) + kLine;
  int64_t column = 0, fetched = ahead ? 0 : sliver.depth;
  for (; column + kPanelWidth <= columns; column += kPanelWidth) {
    for (const int64_t stop = smaller(fetched + each, sliver.depth); fetched < stop;
         fetched += kLine) {
      unrolled<kSliverRows>(
          [&](int r) { __builtin_prefetch(ahead + r * ahead_stride + fetched, 0, 2); });
    }
    multiply_patch<kPanelVectors>(sliver, panels + column * sliver.depth, column, kPanelWidth);
  }
  if (column < columns) {
    multiply_edge(sliver, panels + column * sliver.depth, column, columns - column);
  }
}

// For small blocks that are in the cache, and need no packing. `right` and `result` have rows of
// one `pitch`, and `columns` are whole vectors. The result has room for whole slivers.
template <int kVectors = kPanelVectors>
[[gnu::noinline, gnu::flatten]] void multiply_block(const Matrix& left, int64_t rows, int64_t depth,
                                                    const float* right, int64_t pitch,
                                                    int64_t columns, float* result, bool adds) {
  constexpr int64_t kWidth = kVectors * kLanes<float>;
  Sliver sliver{{}, left.column_stride, depth, kSliverRows, nullptr, pitch, adds, nullptr, nullptr};
  for (; columns >= kWidth; columns -= kWidth, right += kWidth, result += kWidth) {
    for (int64_t row = 0; row < rows; row += kSliverRows) {
      unrolled<kSliverRows>([&](int r) {
        sliver.rows[r] =
            static_cast<const float*>(left.data) + smaller(row + r, rows - 1) * left.row_stride;
      });
      sliver.result = result + row * pitch;
      multiply_patch<kVectors>(sliver, right, 0, kWidth, pitch);
    }
  }
  if constexpr (kVectors > 1) {
    if (columns > 0)
      multiply_block<kVectors - 1>(left, rows, depth, right, pitch, columns, result, adds);
  }
}

[[gnu::flatten]] void pack_panels(float* panels, const Matrix& right, int64_t depth,
                                  int64_t columns) {
  const float* corner = static_cast<const float*>(right.data);
  const int64_t whole = columns - columns % kPanelWidth, rest = columns - whole;
  if (rest > 0) std::memset(panels + whole * depth, 0, depth * kPanelWidth * sizeof(float));
  if (right.column_stride != 1) {
    for (int64_t c = 0; c < columns; c += kPanelWidth) {
      turn</*kToBuffer=*/true>(panels + c * depth, kPanelWidth, corner + c * right.column_stride,
                               right.column_stride, smaller(kPanelWidth, columns - c), depth);
    }
    return;
  }
  // Several rows at a time, so that each panel gets a stretch that is longer than a cache line.
  constexpr int64_t kRows = 8;
  for (int64_t first = 0; first < depth; first += kRows) {
    const int64_t last = smaller(first + kRows, depth);
    for (int64_t c = 0; c < whole; c += kPanelWidth) {
      for (int64_t k = first; k < last; ++k) {
        const float* from = corner + k * right.row_stride + c;
        __builtin_prefetch(from + kRows * right.row_stride, 0, 2);
        unrolled<kPanelVectors>([&](int v) {
          write(panels + c * depth + k * kPanelWidth + v * kLanes<float>,
                read<NativeVector<float>>(from + v * kLanes<float>));
        });
      }
    }
    for (int64_t k = first; k < last && rest > 0; ++k) {
      std::memcpy(panels + whole * depth + k * kPanelWidth, corner + k * right.row_stride + whole,
                  rest * sizeof(float));
    }
  }
}

// For a left matrix whose columns are contiguous.
void pack_slivers(float* slivers, const float* corner, int64_t stride, int64_t rows,
                  int64_t depth) {
  for (int64_t k = 0; k < depth; ++k, corner += stride, slivers += kSliverRows) {
    int64_t r = 0;
    for (; r + kSliverRows <= rows; r += kSliverRows) {
      __builtin_prefetch(corner + 16 * stride + r);
      std::memcpy(slivers + r * depth, corner + r, kSliverRows * sizeof(float));
    }
    for (int64_t i = 0; r + i < rows; ++i) slivers[r * depth + i] = corner[r + i];
  }
}

// The size of the fewest equal pieces of at most `most`, as a multiple of `unit`.
int64_t evenly(int64_t total, int64_t most, int64_t unit) {
  const int64_t pieces = (total + most - 1) / most;
  return ((total + pieces - 1) / pieces + unit - 1) / unit * unit;
}

int64_t widest_block(int64_t depth) { return kPackedFloats / depth / kPanelWidth * kPanelWidth; }

// So many rows of a result stay in the cache for whatever reads them next.
int64_t hot_rows(int64_t columns) { return (kHotFloats / columns / kSliverRows + 1) * kSliverRows; }

class Multiplier {
 public:
  explicit Multiplier(const MatrixProduct& product)
      : product_(product),
        // The cut of the depth decides the order of the sums, so it depends on nothing else.
        block_depth_(evenly(product.depth, kBlockDepth, 1)),
        memory_(own_memory()) {}

  void run(Range rows, Range columns, const Pass* chain) {
    const int64_t block_width = evenly(columns.size(), widest_block(block_depth_), kPanelWidth);
    // A band must be tall where each has to pack the right matrix again.
    const bool packs_once = block_depth_ == product_.depth && block_width >= columns.size();
    const int64_t tallest = packs_once ? hot_rows(columns.size()) : kTallestBand;
    Follower follower(chain, {rows.begin * product_.columns, rows.end * product_.columns});
    while (rows.begin < rows.end) {
      const int64_t pair = rows.begin / product_.rows, first = rows.begin % product_.rows;
      const int64_t left = smaller(rows.size(), product_.rows - first);
      const int64_t height = smaller(left, evenly(left, tallest, kSliverRows));
      for (int64_t c = columns.begin; c < columns.end; c += block_width) {
        for (int64_t k = 0; k < product_.depth; k += block_depth_) {
          run_block(pair, {first, first + height}, {c, smaller(c + block_width, columns.end)},
                    {k, smaller(k + block_depth_, product_.depth)});
        }
      }
      rows.begin += height;
      follower.catch_up(rows.begin * product_.columns);
    }
  }

 private:
  struct Memory {
    alignas(64) float panels[kPackedFloats];
    alignas(64) float slivers[kSliversPackedAtOnce * kSliverRows * kBlockDepth];
    alignas(64) float staged[kPackedFloats + kBlockDepth * kStagedGap];
  };

  static Memory& own_memory() {
    thread_local const std::unique_ptr<Memory> memory(new Memory);
    return *memory;
  }

  void run_block(int64_t pair, Range rows, Range columns, Range depths) {
    const DType dtype = product_.dtype;
    if (const int64_t corner = product_.right.index_of(pair, depths.begin, columns.begin);
        corner != std::exchange(packed_, corner)) {
      pack_panels(memory_.panels,
                  staged(dtype, product_.right, pair, depths, columns, memory_.staged),
                  depths.size(), columns.size());
    }
    const bool packs_left = product_.left.column_stride != 1;
    const bool reads_in_place = !packs_left && !needs_staging(dtype, product_.left);
    const float* bias = depths.begin == 0 ? product_.bias : nullptr;
    Sliver sliver;
    sliver.step = packs_left ? kSliverRows : 1, sliver.depth = depths.size();
    sliver.result_stride = product_.columns;
    sliver.adds = depths.begin > 0 || product_.adds_to_result;
    sliver.column_bias = bias && !product_.bias_is_by_row ? bias + columns.begin : nullptr;
    for (int64_t row = rows.begin; row < rows.end;) {
      const Range some{row, smaller(row + kSliversPackedAtOnce * kSliverRows, rows.end)};
      const Matrix left = staged(dtype, product_.left, pair, some, depths, memory_.staged);
      const float* first = static_cast<const float*>(left.data);
      if (packs_left) {
        pack_slivers(memory_.slivers, first, left.column_stride, some.size(), sliver.depth);
        first = memory_.slivers;
      }
      const int64_t onward = kSliverRows * (packs_left ? sliver.depth : left.row_stride);
      for (; row < some.end; row += kSliverRows, first += onward) {
        sliver.count = smaller(kSliverRows, rows.end - row);
        for (int r = 0; r < kSliverRows; ++r)
          sliver.rows[r] =
              first + smaller(r, sliver.count - 1) * (packs_left ? 1 : left.row_stride);
        sliver.result = static_cast<float*>(product_.result) +
                        (pair * product_.rows + row) * product_.columns + columns.begin;
        sliver.row_bias = bias && product_.bias_is_by_row ? bias + row : nullptr;
        multiply_sliver(sliver, memory_.panels, columns.size(),
                        reads_in_place ? first + onward : nullptr, left.row_stride);
      }
    }
  }

  const MatrixProduct& product_;
  int64_t block_depth_;
  Memory& memory_;
  int64_t packed_ = -1;  // the index of the corner of the block that the panels hold
};

}  // namespace
}  // namespace postops::cpu
