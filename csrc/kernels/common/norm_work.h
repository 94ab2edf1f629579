// The normalisations, as they are handed to a GPU's kernels. Plain data, free of ATen.
//
// A cell is what shares a statistic and a weight: a channel of a batch norm, a channel of one image
// of a group norm, or else a row. The cells of one statistic are neighbours.
#pragma once

#include "kernels/common/pass.h"

namespace postops {

// A dense floating tensor, or an absent one. The arrays of one work have one computed type.
struct Array {
  void* data = nullptr;
  DType dtype = DType::f32;
};

// The rows of a table with a column for each cell. RMS norm has one, and layer norm two.
enum CellRow { kInverseDeviation, kCellMean, kCellScale, kCellRows };

// Layer or RMS norm.
struct RowNorm {
  int64_t rows, width;
  bool subtracts_mean;
  Rounding rounding;  // of the value that meets the weight, and of its gradient; none with a bias
  Array input, weight;
  void* table;
};

// Without a `result`, it only fills the table and the copies.
struct RowForward {
  RowNorm norm;
  bool measures;  // If not, it reads the table.
  double eps;
  Array bias, result, weight_copy, bias_copy;
};

// `input_grad` may be `grad`.
struct RowBackward {
  RowNorm norm;
  Array grad, input_grad, weight_grad, bias_grad;
};

// Batch or group norm. The input has the shape [images, rows, channels, plane], and a cell is one
// channel of one image. So a whole batch counts as one image, and channels-last has planes of 1.
struct CellNorm {
  int64_t images, rows, channels, plane;
  int64_t per_statistic;  // the number of cells
  Array input, weight, bias;
  void* table;

  // Whether a thread follows one plane. Otherwise it goes down columns of channels * plane
  // elements.
  bool is_walked_along_planes() const {
    // Columns leave partial sums for each element of a plane, which only many rows outweigh.
    constexpr int64_t kLongPlane = 512, kFewRows = 16;
    return plane >= kLongPlane || plane > (rows < kFewRows ? rows : 4 * rows);
  }
  // The run of elements that packs must fill.
  int64_t line() const { return is_walked_along_planes() ? plane : channels * plane; }
};

// One activation that runs on a batch or group norm's kernels.
struct CellActivation {
  bool exists = false;
  Instruction step = {};
  uint8_t* mask = nullptr;  // its plane of mask bits, if it has one
};

// Fills the table and the copies, and moves the running statistics.
struct CellForward {
  CellNorm norm;
  double eps, momentum;
  Array weight_copy, bias_copy, running_mean, running_variance;
};

// Normalises by the table, adds the residual, and runs the activation. It is not for float64.
struct CellResult {
  // So a thread writes whole bytes of mask bits. The line and every array must be aligned to this.
  static constexpr int kPack = 8;

  CellNorm norm;
  CellActivation activation;
  Array residual, result;
};

// `input_grad` may be `grad`.
struct CellBackward {
  CellNorm norm;
  CellActivation activation;
  Array grad, input_grad, weight_grad, bias_grad;
  Array activation_grad;  // the gradient of the activation's input, for a residual
};

// Whether a step can be a CellActivation. Each one adds to the kernels' size.
constexpr bool suits_cell_kernels(bool is_binary, bool takes_halves, bool is_from_output,
                                  int mask_bits, Role role) {
  return !is_binary && takes_halves && !is_from_output && mask_bits <= 1 && role == Role::none;
}

}  // namespace postops
