// Products of 16-bit matrices, for processors without instructions for those. Blocks of the factors
// are widened to float32, and a block of the result is rounded once, after its whole sum.
#pragma once

#include "kernels/cpu/product/matrix_kernel.h"
#include "kernels/cpu/product/pixels.h"
#include "kernels/cpu/product/scratch.h"

namespace postops::cpu {
namespace {

constexpr int64_t kLongestWidenedSide = 768;
// Lines in a buffer lie this much further apart than they are long, and so in other cache sets.
constexpr int64_t kWidenedGap = kLineBytes / sizeof(float);
constexpr int64_t kWidenedFloats = (kLongestWidenedSide + kWidenedGap) * kLongestWidenedSide;
static_assert(3 * kWidenedFloats <= kScratchFloats);

// Between lines of a tensor, which start at the element `first`, and lines of a buffer.
template <bool kReads>
[[gnu::flatten]] void convert_lines(DType dtype, const void* data, int64_t first, int64_t stride,
                                    float* buffer, int64_t pitch, int64_t lines, int64_t length) {
  if (stride == length && pitch == length) length *= std::exchange(lines, 1);
  const auto convert_as = [&](auto* line) {
    line += first;
    for (int64_t i = 0; i < lines; ++i, line += stride, buffer += pitch) {
      kReads ? convert_line(buffer, line, length) : convert_line(line, buffer, length);
    }
  };
  void* tensor = const_cast<void*>(data);
  if (dtype == DType::f32) convert_as(static_cast<float*>(tensor));
  if (dtype == DType::bf16) convert_as(static_cast<c10::BFloat16*>(tensor));
  if (dtype == DType::f16) convert_as(static_cast<c10::Half*>(tensor));
}

// The block keeps the matrix's orientation.
Matrix widened(DType dtype, const Matrix& matrix, int64_t pair, Range rows, Range columns,
               float* buffer) {
  const bool is_by_rows = matrix.column_stride == 1;
  const int64_t lines = (is_by_rows ? rows : columns).size(),
                length = (is_by_rows ? columns : rows).size();
  const int64_t pitch = length + (length % 256 == 0) * kWidenedGap;
  convert_lines</*kReads=*/true>(
      dtype, matrix.data, matrix.index_of(pair, rows.begin, columns.begin),
      is_by_rows ? matrix.row_stride : matrix.column_stride, buffer, pitch, lines, length);
  return is_by_rows ? Matrix{buffer, pitch, 1, 0} : Matrix{buffer, 1, pitch, 0};
}

void multiply_widened(const MatrixProduct& product, Range rows, Range columns) {
  float *const left = own_scratch(), *const right = left + kWidenedFloats,
               *const sums = right + kWidenedFloats;
  const int64_t width = evenly(columns.size(), kLongestWidenedSide, kPanelWidth),
                depth = evenly(product.depth, kBlockDepth, 1);
  // With a small right matrix, the other two blocks stay in the L2 cache.
  const int64_t tallest = width * depth > kPackedFloats
                              ? kLongestWidenedSide
                              : smaller(kLongestWidenedSide, 2 * kPackedFloats / (width + depth) /
                                                                 kSliverRows * kSliverRows);
  while (rows.begin < rows.end) {
    const int64_t pair = rows.begin / product.rows, first = rows.begin % product.rows;
    const int64_t rest = smaller(rows.size(), product.rows - first);
    const Range down{first, first + smaller(rest, evenly(rest, tallest, kSliverRows))};
    for (int64_t c = columns.begin; c < columns.end; c += width) {
      const Range across{c, smaller(c + width, columns.end)};
      const auto convert_result = [&](auto reads) {
        convert_lines<reads.value>(product.result_dtype, product.result,
                                   rows.begin * product.columns + c, product.columns, sums,
                                   across.size(), down.size(), across.size());
      };
      if (product.adds_to_result) convert_result(std::true_type{});
      for (int64_t k = 0; k < product.depth; k += depth) {
        const Range terms{k, smaller(k + depth, product.depth)};
        const float* bias =
            product.bias && k == 0 ? product.bias + (product.bias_is_by_row ? first : c) : nullptr;
        const MatrixProduct block{widened(product.dtype, product.left, pair, down, terms, left),
                                  widened(product.dtype, product.right, pair, terms, across, right),
                                  1,
                                  down.size(),
                                  across.size(),
                                  terms.size(),
                                  sums,
                                  bias,
                                  product.bias_is_by_row,
                                  k > 0 || product.adds_to_result};
        Multiplier(block).run({0, block.rows}, {0, block.columns}, nullptr);
      }
      convert_result(std::false_type{});
    }
    rows.begin += down.size();
  }
}

void multiply(const MatrixProduct& product, Range rows, Range columns, const Pass* chain) {
  if (product.dtype != DType::f32) return multiply_widened(product, rows, columns);
  Multiplier(product).run(rows, columns, chain);
}

}  // namespace
}  // namespace postops::cpu
