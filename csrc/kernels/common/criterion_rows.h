// What cross-entropy computes for each row around the softmax, written once for both engines.
//
// The untyped pointers have the computed type. Each function returns whether its row was valid.
#pragma once

#include <math.h>

#include "kernels/common/lanes.h"
#include "kernels/common/softmax_pass.h"

namespace postops {

struct RowLabels {
  DType computed;
  int64_t rows;
  const int64_t* target;
  int64_t ignore_index, classes;
  const void* class_weight;  // or null
  int64_t* labels;           // -1 for an ignored row
  void* weights;             // 0 for an ignored row
};

template <class T>
POSTOPS_INLINE bool run_row(const RowLabels& work, int64_t row) {
  const int64_t label = work.target[row];
  const bool is_ignored = label == work.ignore_index;
  const bool counts = !is_ignored && 0 <= label && label < work.classes;
  const T* class_weight = static_cast<const T*>(work.class_weight);
  work.labels[row] = counts ? label : -1;
  static_cast<T*>(work.weights)[row] = !counts ? 0 : class_weight ? class_weight[label] : 1;
  return counts || is_ignored;
}

// Some of the rows, with their moments.
struct MeasuredRows {
  const void* moments;
  // The targets that they belong to: those that are listed, or else a range.
  const int64_t* listed;
  int64_t first;
  // These two are RowLabels' results, for all targets.
  const int64_t* labels;
  const void* weights;
  double label_share;         // 1 less the label smoothing
  const void* smoothing_sum;  // one number, or null
};

struct RowLosses {
  DType computed;
  int64_t rows;
  MeasuredRows measured;
  void* losses;  // for all targets
};

template <class T>
POSTOPS_INLINE bool run_row(const RowLosses& work, int64_t row) {
  const MeasuredRows& of = work.measured;
  const int64_t target = of.listed ? of.listed[row] : of.first + row;
  const auto moment = [&](Moment line) {
    return static_cast<const T*>(of.moments)[line * work.rows + row];
  };
  const T hit = static_cast<const T*>(of.weights)[target] * T(of.label_share);
  const T log_sum = ::log(moment(kSum));
  T loss = (moment(kLargest) - moment(kPicked) + log_sum) * hit;
  if (const T* smoothing_sum = static_cast<const T*>(of.smoothing_sum)) {
    loss = loss + log_sum * *smoothing_sum - moment(kSmoothed);
  }
  static_cast<T*>(work.losses)[target] = of.labels[target] < 0 ? 0 : loss;
  return true;
}

// It reads the first two moments.
struct RowSlopes {
  DType computed;
  int64_t rows;
  MeasuredRows measured;
  const void* grad;  // of each target's loss, or with a stride of 0 of the reduced one
  int64_t grad_stride;
  const void* divisor;  // one number, or null
  void* slopes;
};

template <class T>
POSTOPS_INLINE bool run_row(const RowSlopes& work, int64_t row) {
  const MeasuredRows& of = work.measured;
  const int64_t target = of.listed ? of.listed[row] : of.first + row;
  const T* moments = static_cast<const T*>(of.moments) + row;
  const T hit = static_cast<const T*>(of.weights)[target] * T(of.label_share);
  const T total = of.smoothing_sum ? hit + *static_cast<const T*>(of.smoothing_sum) : hit;
  T incoming = static_cast<const T*>(work.grad)[target * work.grad_stride];
  if (work.divisor) incoming /= *static_cast<const T*>(work.divisor);
  T* slopes = static_cast<T*>(work.slopes) + row;
  slopes[kShift * work.rows] = moments[kLargest * work.rows];
  slopes[kSoftmaxScale * work.rows] = total / moments[kSum * work.rows];
  slopes[kHit * work.rows] = hit;
  slopes[kIncoming * work.rows] = of.labels[target] < 0 ? 0 : incoming;
  return true;
}

}  // namespace postops
