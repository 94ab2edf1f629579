// What a GPU computes between the passes of a normalisation, with one thread for each cell.
//
// A cell is what shares a statistic and a weight: a channel of a batch norm, a channel of one image
// of a group norm, or else a row. The cells of one statistic are neighbours.
#pragma once

#include "engine/dtype.h"

namespace postops {

// The rows of a table with a column for each cell. RMS norm has one, and layer norm two.
enum CellRow { kInverseDeviation, kCellMean, kCellScale, kCellRows };

struct NormCells {
  DType computed, parameter_dtype;  // The second is that of the running statistics too.
  int64_t count, per_statistic;
  int64_t parameters;  // the weight's length
  double terms;        // the elements that share a statistic
  int rows;
  void* table;
};

// Fills the table, copies the parameters and moves the running statistics. Absent ones are null.
struct NormStart {
  NormCells cells;
  // For each statistic. Without a mean, `spread` is the row's length and not its variance.
  const void *mean, *spread;
  const void *weight, *bias;
  void *weight_copy, *bias_copy, *running_mean, *running_variance;
  double eps, momentum;
};

// With g the gradient of a group norm's result and d the distance from the mean, the input's
// gradient is g * scale + d * slope + offset.
struct GroupNormEnd {
  NormCells cells;
  const void* sums;  // a row with each cell's sum of g * d, and one with that of g
  void* slopes;      // a row with each cell's slope, and one with its offset
  void *weight_grad, *bias_grad;
};

}  // namespace postops
