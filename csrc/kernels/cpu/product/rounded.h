// Products with a 16-bit result. A block of it is rounded once, after its whole sum.
#pragma once

#include "kernels/cpu/product/matrix_kernel.h"
#include "kernels/cpu/product/scratch.h"

namespace postops::cpu {
namespace {

void multiply_and_round(const MatrixProduct& product, Range rows, Range columns) {
  float* const sums = own_scratch();
  const int64_t depth = evenly(product.depth, kBlockDepth, 1);
  const int64_t width = evenly(columns.size(), widest_block(depth), kPanelWidth);
  // Each block packs its part of the right matrix again, unless that is the same part.
  const bool packs_once = depth == product.depth && width >= columns.size();
  const int64_t tallest =
      packs_once ? hot_rows(width)
                 : smaller(kTallestBand, kScratchFloats / 4 / width / kSliverRows * kSliverRows);
  MatrixProduct block = product;
  block.batch = 1, block.result = sums;
  Multiplier multiplier(block);
  while (rows.begin < rows.end) {
    const int64_t pair = rows.begin / product.rows, first = rows.begin % product.rows;
    const int64_t rest = smaller(rows.size(), product.rows - first);
    block.rows = smaller(rest, evenly(rest, tallest, kSliverRows));
    block.left.first = product.left.index_of(pair, first, 0);
    for (int64_t c = columns.begin; c < columns.end; c += width) {
      block.columns = smaller(width, columns.end - c);
      block.right.first = product.right.index_of(pair, 0, c);
      if (product.bias) block.bias = product.bias + (product.bias_is_by_row ? first : c);
      const auto convert_result = [&](auto reads) {
        convert_lines<reads.value>(product.result_dtype, product.result,
                                   rows.begin * product.columns + c, product.columns, sums,
                                   block.columns, block.rows, block.columns);
      };
      if (product.adds_to_result) convert_result(std::true_type{});
      multiplier.run({0, block.rows}, {0, block.columns}, nullptr);
      convert_result(std::false_type{});
    }
    rows.begin += block.rows;
  }
}

void multiply(const MatrixProduct& product, Range rows, Range columns, const Pass* chain) {
  if (product.result_dtype != DType::f32) return multiply_and_round(product, rows, columns);
  Multiplier(product).run(rows, columns, chain);
}

}  // namespace
}  // namespace postops::cpu
