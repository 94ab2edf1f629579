#include "loss/criterion.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/full.h>
#include <ATen/ops/stack.h>
#include <c10/util/bit_cast.h>

#include "chain/chain.h"
#include "cpu/loss/softmax_pass.h"
#include "engine/engine.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

using cpu::kLargest, cpu::kSum, cpu::kPicked, cpu::kSmoothed;

void check_bounds(const at::Tensor& target, int64_t ignore_index, int64_t classes) {
  const at::Tensor dense = target.contiguous();
  for (const int64_t label : at::IntArrayRef(dense.const_data_ptr<int64_t>(), dense.numel())) {
    TORCH_CHECK_INDEX(label == ignore_index || (0 <= label && label < classes), "Target ", label,
                      " is out of bounds.");
  }
}

}  // namespace

at::Tensor Criterion::plain(const at::Tensor& given, bool clears_ignored) const {
  const at::Tensor logits =
      clears_ignored ? given.masked_fill((target == ignore_index).unsqueeze(1), 0) : given;
  const NoAutocast no_autocast;
  const at::ScalarType dtype = computed_type(logits.scalar_type());
  const auto weight = class_weight.defined() ? std::optional(class_weight.to(dtype)) : std::nullopt;
  return at::cross_entropy_loss(logits.to(dtype), target, weight, reduction, ignore_index,
                                label_smoothing);
}

std::vector<int64_t> Criterion::pack() const {
  return {reduction, ignore_index, c10::bit_cast<int64_t>(label_smoothing)};
}

Criterion Criterion::unpack(const c10::IValue& packed, at::Tensor target, at::Tensor class_weight) {
  const at::DimVector numbers = packed.toDimVector();
  return {std::move(target), std::move(class_weight), numbers[0], numbers[1],
          c10::bit_cast<double>(numbers[2])};
}

Targets::Targets(const Criterion& criterion, int64_t classes, at::ScalarType computed)
    : reduction_(criterion.reduction), is_ignored_(criterion.target == criterion.ignore_index) {
  const at::Tensor& target = criterion.target;
  const bool may_read = !on_gpu(target.device());  // without waiting
  if (may_read) check_bounds(target, criterion.ignore_index, classes);
  // Past the last class, a label makes `gather` assert.
  labels_ = may_read ? target : target.masked_fill(target < 0, classes);
  labels_ = labels_.masked_fill(is_ignored_, -1).contiguous();

  const bool is_weighted = criterion.class_weight.defined();
  const at::Tensor weight = is_weighted ? criterion.class_weight.to(computed) : at::Tensor();
  hits_ = is_weighted ? weight.gather(0, labels_.clamp_min(0)).masked_fill_(is_ignored_, 0)
                      : is_ignored_.logical_not().to(computed);
  if (reduction_ == at::Reduction::Mean) total_weight_ = hits_.sum();
  if (criterion.label_smoothing == 0) return;
  const double share = criterion.label_smoothing / classes;
  smoothing_ =
      is_weighted ? (weight * share).contiguous() : at::full({classes}, share, hits_.options());
  smoothing_sum_ = smoothing_.sum();
  hits_.mul_(1 - criterion.label_smoothing);
}

at::Tensor Targets::losses(const at::Tensor& moments, Pick pick) const {
  const at::Tensor log_sum = moments[kSum].log();
  const at::Tensor losses = (moments[kLargest] - moments[kPicked]).add_(log_sum).mul_(pick(hits_));
  if (smoothing_.defined()) losses.addcmul_(log_sum, smoothing_sum_).sub_(moments[kSmoothed]);
  return losses.masked_fill_(pick(is_ignored_), 0);
}

at::Tensor Targets::slopes(const at::Tensor& moments, const at::Tensor& incoming, Pick pick) const {
  const at::Tensor hits = pick(hits_);
  const at::Tensor total = smoothing_.defined() ? hits + smoothing_sum_ : hits;
  return at::stack({moments[kLargest], total / moments[kSum], hits, pick(incoming)});
}

at::Tensor Targets::reduced(const at::Tensor& losses) const {
  if (reduction_ == at::Reduction::None) return losses;
  return reduction_ == at::Reduction::Sum ? losses.sum() : losses.sum().div_(total_weight_);
}

at::Tensor Targets::row_gradients(const at::Tensor& grad) const {
  at::Tensor each = grad.to(hits_.scalar_type());
  if (reduction_ == at::Reduction::Mean) each = each / total_weight_;
  return each.expand_as(hits_).masked_fill(is_ignored_, 0);
}

}  // namespace postops
