// The part of a loss that has a number for each row: targets, weights and the reduction.
#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>

#include "kernels/common/criterion_rows.h"

namespace postops {

inline constexpr const char* kLossOp = "linear_cross_entropy";  // for messages

inline constexpr int64_t kArgmaxBits = 1 << kArgmaxGroup | 1 << kArgmaxPlace;

// The arguments of `F.cross_entropy` besides the logits.
//
// With a set of `statistics`, the "loss" is instead a tensor with a line for each of them, and an
// element for each row. There is then no class weight, reduction or label smoothing.
struct C10_EXPORT Criterion {
  at::Tensor target;        // int64, with one dimension
  at::Tensor class_weight;  // or undefined
  int64_t reduction, ignore_index;
  double label_smoothing;
  int64_t statistics = 0;

  const char* op() const { return statistics ? "linear_log_probs" : kLossOp; }
  c10::SymDimVector loss_sizes() const;
  int64_t moment_lines() const;
  int64_t moment_lines_for_backward() const { return statistics ? moment_lines() : 2; }

  // A tensor of its own for each statistic in `loss`, in their order. Argmax is one, in int64.
  std::vector<at::Tensor> split(const at::Tensor& loss) const;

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
  // `loss_grad` is the gradient of what reduced() gave.
  at::Tensor slopes(const at::Tensor& moments, const Subset& subset,
                    const at::Tensor& loss_grad) const;

  at::Tensor empty_losses() const;  // for put_losses()
  at::Tensor reduced(const at::Tensor& losses) const;

 private:
  MeasuredRows measured(const at::Tensor& moments, const Subset& subset) const;

  int64_t reduction_, statistics_;
  double label_share_;
  at::Tensor labels_, weights_, smoothing_, smoothing_sum_;
  at::Tensor total_weight_;  // the mean's divisor
};

}  // namespace postops
