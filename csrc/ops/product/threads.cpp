#include "ops/product/threads.h"

#include <cmath>

#include "ops/product/parts.h"

namespace postops::cpu {
namespace {

const ProductKernels& kernels() { return best_kernel().product; }

// A result, cut along both sides.
class Grid {
 public:
  // Each part packs its columns of the right matrix, and reads its rows of the left one. A chain
  // can follow only whole rows.
  Grid(const MatrixProduct& product, int64_t parts, bool has_chain)
      : rows_(product.batch * product.rows), columns_(product.columns) {
    constexpr double kPacking = 12, kReading = 4, kColdChain = 8;  // in multiplications
    double least = INFINITY;
    for (int64_t across = 1; across <= parts; ++across) {
      if (parts % across != 0) continue;
      const double rows = at::round_up<int64_t>(at::ceil_div(rows_, parts / across), kSliverRows);
      const double columns = at::round_up(at::ceil_div(columns_, across), kColumnUnit);
      const double chain = has_chain && across > 1 ? kColdChain / product.depth : 0;
      const double cost = rows * columns * (1 + chain) + kReading * rows +
                          kPacking * columns * std::ceil(rows / (product.rows + kSliverRows));
      if (cost < least) least = cost, across_ = across, down_ = parts / across;
    }
    // Each pair's rows start a sliver anew.
    row_unit_ = product.batch % down_ == 0 ? product.rows : kSliverRows;
  }

  int64_t parts() const { return down_ * across_; }
  bool has_whole_rows() const { return across_ == 1; }
  Range rows(int64_t part) const { return part_of(rows_, part / across_, down_, row_unit_); }

  void run(const MatrixProduct& product, int64_t part, const Pass* chain = nullptr) const {
    const Range columns = part_of(columns_, part % across_, across_, kColumnUnit);
    if (rows(part).size() > 0 && columns.size() > 0) {
      kernels().multiply(product, rows(part), columns, chain);
    }
  }

 private:
  static constexpr int64_t kColumnUnit = 16;

  int64_t rows_, columns_, down_ = 1, across_ = 1, row_unit_;
};

double multiplications_in(const MatrixProduct& p) {
  return double(p.batch) * p.rows * p.columns * (p.depth + kMultiplicationsPerElement);
}

double multiplications_in(const Depthwise& c) {
  return double(c.images) * c.channels * c.height.output * c.width.output *
         (2 * c.taps() + kMultiplicationsPerElement);
}

void convolve(const Depthwise& convolution, bool is_backward, const void* from, void* to,
              const Pass* chain) {
  const int64_t height = is_backward ? convolution.height.input : convolution.height.output;
  const int64_t units =
      convolution.images * (convolution.is_planar ? convolution.groups() : height);
  const int64_t parts = std::min(threads_for(multiplications_in(convolution)), units);
  in_parallel(parts, parts, [&](int64_t i) {
    kernels().convolve(convolution, is_backward, from, to, part_of(units, i, parts), chain);
  });
  if (!chain) return;
  run_seams(*chain, parts, [&](int64_t i) {
    return elements_before(convolution, part_of(units, i, parts).begin);
  });
}

void multiply_in_parts(const MatrixProduct& product, int64_t most_parts) {
  const int64_t terms = product.batch * product.depth, size = product.rows * product.columns;
  // The partial totals stay below an eighth of the operands.
  const int64_t affordable = terms * (product.rows + product.columns) / size / 8;
  const PartialTotals totals(static_cast<float*>(product.result), size,
                             std::min({terms / (2 * kBlockDepth), affordable, most_parts}));
  MatrixProduct one = product;
  one.batch = 1;
  const int64_t threads = threads_for(multiplications_in(product));
  const Grid grid(one, at::ceil_div(threads, totals.parts()), /*has_chain=*/false);
  in_parallel(totals.parts() * grid.parts(), threads, [&](int64_t i) {
    MatrixProduct piece = one;
    piece.result = totals.of(i / grid.parts());
    const Range own = part_of(terms, i / grid.parts(), totals.parts());
    for (int64_t term = own.begin; term < own.end; term += piece.depth) {
      const int64_t pair = term / product.depth, k = term % product.depth;
      piece.left.first = product.left.index_of(pair, 0, k);
      piece.right.first = product.right.index_of(pair, k, 0);
      piece.depth = std::min(own.end - term, product.depth - k);
      piece.bias = term == 0 ? product.bias : nullptr;
      piece.adds_to_result = term > own.begin;
      grid.run(piece, i % grid.parts());
    }
  });
  totals.add_up();
}

}  // namespace

void multiply(const MatrixProduct& product, const Pass* chain) {
  const Grid grid(product, threads_for(multiplications_in(product)), chain);
  const bool is_float32 = product.dtype == DType::f32;
  const bool is_long = is_float32 && product.batch == 1 && product.depth > kLongestPlainSum;
  const Pass* follower = is_float32 && grid.has_whole_rows() && !is_long ? chain : nullptr;
  if (is_long) {
    // Beyond what accuracy needs, more parts only serve the threads of a small result.
    multiply_in_parts(product, std::max(product.depth / kLongestPlainSum,
                                        kSmallPartialFloats / (product.rows * product.columns)));
  } else {
    in_parallel(grid.parts(), grid.parts(), [&](int64_t i) { grid.run(product, i, follower); });
  }
  if (follower) {
    run_seams(*chain, grid.parts(),
              [&](int64_t i) { return grid.rows(i).begin * product.columns; });
  } else if (chain) {
    run_afterwards(*chain);
  }
}

void multiply_and_sum(const MatrixProduct& product) {
  multiply_in_parts(product, kMostPartialProducts);
}

void convolve(const Depthwise& convolution, const void* input, void* output, const Pass* chain) {
  convolve(convolution, /*is_backward=*/false, input, output, chain);
}

void convolve_backward(const Depthwise& convolution, const void* grad, void* input_grad) {
  convolve(convolution, /*is_backward=*/true, grad, input_grad, nullptr);
}

void weight_grad(const Depthwise& convolution, const void* input, const void* grad, float* sums) {
  const int64_t rows = convolution.images * convolution.height.output;
  const int64_t groups = convolution.groups(), in_group = convolution.taps() * kChannelGroup;
  const int64_t affordable = rows * convolution.width.output / convolution.taps() / 8;
  const PartialTotals totals(sums, groups * in_group, std::min(rows / 8, affordable));
  const int64_t threads = threads_for(multiplications_in(convolution));
  const int64_t across = std::min(at::ceil_div(threads, totals.parts()), groups);
  in_parallel(totals.parts() * across, threads, [&](int64_t i) {
    const Range own = part_of(groups, i % across, across);
    float* total = totals.of(i / across);
    std::fill(total + own.begin * in_group, total + own.end * in_group, 0.f);
    kernels().add_weight_grad(convolution, input, grad, part_of(rows, i / across, totals.parts()),
                              own, total);
  });
  totals.add_up();
}

}  // namespace postops::cpu
