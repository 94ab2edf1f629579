// What a loss computes for each row around the softmax, written once for both engines.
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

// What a row can give in the place of its cross-entropy. A set of them has a bit for each.
enum Statistic {
  kLogProb,  // of the label
  kLogSumExp,
  kEntropy,
  kMeanLogProb,  // over the classes
  kLabelLogit,
  // As kTopGroup and kTopPlace, but the place is counted from 1, so that an ignored row has zeros.
  kArgmaxGroup,
  kArgmaxPlace,
  kStatistics
};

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
  int64_t statistics;         // the set that is wanted, which is empty for cross-entropy
};

template <class T>
struct MeasuredRow {
  POSTOPS_INLINE MeasuredRow(const MeasuredRows& all, int64_t rows, int64_t row)
      : all(all), rows(rows), row(row), target(all.listed ? all.listed[row] : all.first + row) {}

  POSTOPS_INLINE bool is_ignored() const { return all.labels[target] < 0; }
  POSTOPS_INLINE bool wants(int statistic) const { return all.statistics >> statistic & 1; }
  POSTOPS_INLINE T moment(Moment line) const {
    return static_cast<const T*>(all.moments)[line * rows + row];
  }
  POSTOPS_INLINE T label_weight() const {
    return static_cast<const T*>(all.weights)[target] * T(all.label_share);
  }
  POSTOPS_INLINE T smoothing_sum() const { return *static_cast<const T*>(all.smoothing_sum); }
  POSTOPS_INLINE T log_sum() const { return ::log(moment(kSum)); }
  POSTOPS_INLINE T surprise() const { return moment(kLargest) - moment(kPicked) + log_sum(); }

  POSTOPS_INLINE T cross_entropy() const {
    const T loss = surprise() * label_weight();
    return all.smoothing_sum ? loss + log_sum() * smoothing_sum() - moment(kSmoothed) : loss;
  }

  POSTOPS_INLINE T statistic(int which) const {
    const T sum = moment(kSum);
    switch (which) {
      case kLogProb:
        return 0 - surprise();
      case kLogSumExp:  // A logit of +inf makes the sum NaN too.
        return sum != sum ? moment(kTop) : moment(kLargest) + log_sum();
      case kEntropy:
        return log_sum() - moment(kTilted) / sum;
      case kMeanLogProb:
        return moment(kSmoothed) - log_sum();
      case kLabelLogit:
        return moment(kPicked);
      case kArgmaxGroup:
        return moment(kTopGroup);
      default:
        return moment(kTopPlace) + 1;
    }
  }

  const MeasuredRows& all;
  const int64_t rows, row, target;
};

struct RowLosses {
  DType computed;
  int64_t rows;
  MeasuredRows measured;
  void* losses;  // for all targets: one line, or one for each statistic that is wanted
  int64_t line_stride;
};

template <class T>
POSTOPS_INLINE bool run_row(const RowLosses& work, int64_t index) {
  const MeasuredRow<T> row(work.measured, work.rows, index);
  T* result = static_cast<T*>(work.losses) + row.target;
  if (!work.measured.statistics) *result = row.is_ignored() ? 0 : row.cross_entropy();
  for (int which = 0, line = 0; which < kStatistics; ++which) {
    if (!row.wants(which)) continue;
    result[line++ * work.line_stride] = row.is_ignored() ? 0 : row.statistic(which);
  }
  return true;
}

// For cross-entropy, it reads only the first two moments.
struct RowSlopes {
  DType computed;
  int64_t rows;
  MeasuredRows measured;
  const void* grad;  // of RowLosses' results, or with strides of 0 of the reduced loss
  int64_t grad_stride, line_stride;
  const void* divisor;  // one number, or null
  void* slopes;
};

template <class T>
POSTOPS_INLINE bool run_row(const RowSlopes& work, int64_t index) {
  const MeasuredRow<T> row(work.measured, work.rows, index);
  const T* grad = static_cast<const T*>(work.grad) + row.target * work.grad_stride;
  const auto put = [&](SlopeLine line, T value) {
    static_cast<T*>(work.slopes)[line * work.rows + index] = value;
  };
  const T sum = row.moment(kSum);
  put(kShift, row.moment(kLargest));
  if (!work.measured.statistics) {
    const T incoming = work.divisor ? *grad / *static_cast<const T*>(work.divisor) : *grad;
    const T weight = row.label_weight();
    const T total = work.measured.smoothing_sum ? weight + row.smoothing_sum() : weight;
    put(kSoftmaxScale, total / sum * incoming);
    put(kHit, weight * incoming);
    put(kSmoothingScale, incoming);
    return true;
  }
  T of[kArgmaxGroup];
  int line = 0;
  POSTOPS_UNROLL
  for (int which = 0; which < kArgmaxGroup; ++which) {
    of[which] = row.wants(which) ? grad[line++ * work.line_stride] : 0;
  }
  T total = of[kLogSumExp] - of[kLogProb] - of[kMeanLogProb];
  if (row.wants(kEntropy)) {
    total += of[kEntropy] * row.moment(kTilted) / sum;
    put(kTilt, -of[kEntropy] / sum);
  }
  put(kSoftmaxScale, total / sum);
  put(kHit, -of[kLogProb] - of[kLabelLogit]);
  put(kSmoothingScale, -of[kMeanLogProb]);
  return true;
}

}  // namespace postops
