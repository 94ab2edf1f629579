// The part of cross-entropy that has a number for each row: targets, weights and the reduction.
#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>

#include "kernels/common/criterion_rows.h"

namespace postops {

inline constexpr const char* kLossOp = "linear_cross_entropy";  // for messages

// The arguments of `F.cross_entropy` besides the logits.
struct Criterion {
  at::Tensor target;        // int64, with one dimension
  at::Tensor class_weight;  // or undefined
  int64_t reduction, ignore_index;
  double label_smoothing;

  // By PyTorch's operators, for logits of the shape [rows, classes].
  // An ignored row may stand for one that a slice dropped, whose NaN must not reach a gradient.
  at::Tensor plain(const at::Tensor& logits, bool clears_ignored) const;

  // An autograd node keeps the numbers as one list, and the tensors among its others.
  std::vector<int64_t> pack() const;
  static Criterion unpack(const c10::IValue& packed, at::Tensor target, at::Tensor class_weight);
};

class Targets {
 public:
  // Refuses a target outside the classes as PyTorch does: on a GPU, by a kernel's assertion.
  Targets(const Criterion& criterion, int64_t classes, at::ScalarType computed);

  const at::Tensor& labels() const { return labels_; }        // -1 for an ignored row
  const at::Tensor& smoothing() const { return smoothing_; }  // of each class, or undefined

  // The rows that some moments belong to: those that are listed, or else a range.
  struct Subset {
    int64_t first = 0;
    at::Tensor listed = {};
  };
  // For these two, `moments` is contiguous. `losses` has a place for every row.
  void put_losses(const at::Tensor& moments, const Subset& subset, const at::Tensor& losses) const;
  // It reads the first two moments. `loss_grad` is the gradient of what reduced() gave.
  at::Tensor slopes(const at::Tensor& moments, const Subset& subset,
                    const at::Tensor& loss_grad) const;

  at::Tensor reduced(const at::Tensor& losses) const;

 private:
  MeasuredRows measured(const at::Tensor& moments, const Subset& subset) const;

  int64_t reduction_;
  double label_share_;
  at::Tensor labels_, weights_, smoothing_, smoothing_sum_;
  at::Tensor total_weight_;  // the mean's divisor
};

}  // namespace postops
