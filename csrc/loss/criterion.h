// The part of cross-entropy that has a number for each row: targets, weights and the reduction.
#pragma once

#include <ATen/core/Reduction.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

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
  // Refuses a target outside the classes as PyTorch does: on a GPU, by a later kernel's assertion.
  Targets(const Criterion& criterion, int64_t classes, at::ScalarType computed);

  const at::Tensor& labels() const { return labels_; }        // -1 for an ignored row
  const at::Tensor& smoothing() const { return smoothing_; }  // of each class, or undefined

  // The next two take some of the rows. `pick` selects those from a tensor of all.
  using Pick = c10::function_ref<at::Tensor(const at::Tensor&)>;
  at::Tensor losses(const at::Tensor& moments, Pick pick) const;
  // It reads the first two moments. `incoming` is what row_gradients() gave.
  at::Tensor slopes(const at::Tensor& moments, const at::Tensor& incoming, Pick pick) const;

  at::Tensor reduced(const at::Tensor& losses) const;
  // Of each row's loss, from the gradient of the reduced one.
  at::Tensor row_gradients(const at::Tensor& grad) const;

 private:
  int64_t reduction_;
  at::Tensor is_ignored_, labels_, smoothing_, smoothing_sum_;
  at::Tensor hits_, total_weight_;  // a row's weight in its own label's term; the mean's divisor
};

}  // namespace postops
