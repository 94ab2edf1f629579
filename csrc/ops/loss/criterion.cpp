#include "ops/loss/criterion.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/cross_entropy_loss.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/stack.h>
#include <c10/util/bit_cast.h>

#include "compat/internals.h"
#include "kernels/cpu/parallel.h"
#include "ops/chain/chain.h"
#include "ops/chain/passes/planner.h"

namespace postops {
namespace {

const void* data_or_null(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.const_data_ptr() : nullptr;
}

template <class Work>
void for_each_row(const Work& work, at::Device device) {
  constexpr int64_t kRowsForAThread = 8192;
  if (work.rows == 0) return;
  if (on_gpu(device)) return run_on_gpu(device, work);
  cpu::parallel_for(work.rows, kRowsForAThread, [&](int64_t row, int64_t end) {
    for (; row < end; ++row) {
      work.computed == DType::f64 ? run_row<double>(work, row) : run_row<float>(work, row);
    }
  });
}

void check_bounds(const at::Tensor& target, int64_t ignore_index, int64_t classes) {
  for (const int64_t label : at::IntArrayRef(target.const_data_ptr<int64_t>(), target.numel())) {
    TORCH_CHECK_INDEX(label == ignore_index || (0 <= label && label < classes), "Target ", label,
                      " is out of bounds.");
  }
}

at::Tensor plain_statistics(const Criterion& criterion, const at::Tensor& given) {
  const at::Tensor is_ignored = criterion.target == criterion.ignore_index;
  const at::Tensor logits = given.masked_fill(is_ignored.unsqueeze(1), 0);
  const at::Tensor log_probs = logits.log_softmax(1);
  const auto at_label = [&](const at::Tensor& rows) {
    return -at::nll_loss(rows, criterion.target, {}, at::Reduction::None, criterion.ignore_index);
  };
  const auto wants = [&](Statistic which) { return criterion.statistics >> which & 1; };
  std::vector<at::Tensor> lines;
  if (wants(kLogProb)) lines.push_back(at_label(log_probs));
  if (wants(kLogSumExp)) lines.push_back(logits.logsumexp(1));
  if (wants(kEntropy)) {
    lines.push_back(-(log_probs.exp() * log_probs.clamp_min(kVanishingExponent)).sum(1));
  }
  if (wants(kMeanLogProb)) lines.push_back(log_probs.mean(1));
  if (wants(kLabelLogit)) lines.push_back(at_label(logits));
  if (wants(kArgmaxGroup)) {
    const at::Tensor top = logits.argmax(1);
    lines.push_back(top.div(kClassesInAGroup, "floor").to(logits.scalar_type()));
    lines.push_back((top % kClassesInAGroup + 1).to(logits.scalar_type()));
  }
  return at::stack(lines).masked_fill(is_ignored, 0);
}

}  // namespace

c10::SymDimVector Criterion::loss_sizes() const {
  if (statistics) return {__builtin_popcountll(statistics), target.sym_numel()};
  if (reduction == at::Reduction::None) return {target.sym_numel()};
  return {};
}

int64_t Criterion::moment_lines() const {
  return statistics & (1 << kLogSumExp | 1 << kEntropy | kArgmaxBits) ? kMoments : kPlainMoments;
}

std::vector<at::Tensor> Criterion::split(const at::Tensor& loss) const {
  std::vector<at::Tensor> lines = loss.unbind(0);
  const size_t floating = lines.size() - (statistics & kArgmaxBits ? 2 : 0);
  // A view among several could not be written in place.
  for (size_t i = 0; i < floating; ++i) lines[i] = lines[i].clone();
  if (floating < lines.size()) {
    lines[floating] =
        lines.back().to(at::kLong).add(lines[floating].to(at::kLong), kClassesInAGroup) - 1;
    lines.pop_back();
  }
  return lines;
}

at::Tensor Criterion::plain(const at::Tensor& given, bool clears_ignored) const {
  const NoAutocast no_autocast;
  const at::ScalarType dtype = computed_type(given.scalar_type());
  if (statistics) return plain_statistics(*this, given.to(dtype));
  const at::Tensor logits =
      clears_ignored ? given.masked_fill((target == ignore_index).unsqueeze(1), 0) : given;
  const auto weight = class_weight.defined() ? std::optional(class_weight.to(dtype)) : std::nullopt;
  return at::cross_entropy_loss(logits.to(dtype), target, weight, reduction, ignore_index,
                                label_smoothing);
}

std::vector<int64_t> Criterion::pack() const {
  return {reduction, ignore_index, c10::bit_cast<int64_t>(label_smoothing), statistics};
}

Criterion Criterion::unpack(const c10::IValue& packed, at::Tensor target, at::Tensor class_weight) {
  const at::DimVector numbers = packed.toDimVector();
  return {std::move(target), std::move(class_weight),           numbers[0],
          numbers[1],        c10::bit_cast<double>(numbers[2]), numbers[3]};
}

Targets::Targets(const Criterion& criterion, int64_t classes, at::ScalarType computed)
    : reduction_(criterion.reduction),
      statistics_(criterion.statistics),
      label_share_(1 - criterion.label_smoothing) {
  const at::Tensor target = criterion.target.contiguous();
  if (!on_gpu(target.device())) check_bounds(target, criterion.ignore_index, classes);
  const bool is_weighted = criterion.class_weight.defined();
  const at::Tensor weight =
      is_weighted ? criterion.class_weight.to(computed).contiguous() : at::Tensor();
  labels_ = at::empty({target.numel()}, target.options());
  weights_ = at::empty({target.numel()}, target.options().dtype(computed));
  for_each_row(RowLabels{dtype_of(computed), target.numel(), target.const_data_ptr<int64_t>(),
                         criterion.ignore_index, classes, data_or_null(weight),
                         labels_.mutable_data_ptr<int64_t>(), weights_.mutable_data_ptr()},
               target.device());
  if (reduction_ == at::Reduction::Mean) total_weight_ = weights_.sum();
  const double share = (statistics_ >> kMeanLogProb & 1 ? 1 : criterion.label_smoothing) / classes;
  if (share == 0) return;
  smoothing_ = is_weighted ? weight * share : at::full({classes}, share, weights_.options());
  smoothing_sum_ = smoothing_.sum();
}

MeasuredRows Targets::measured(const at::Tensor& moments, const Subset& subset) const {
  return {moments.const_data_ptr(),
          static_cast<const int64_t*>(data_or_null(subset.listed)),
          subset.first,
          labels_.const_data_ptr<int64_t>(),
          weights_.const_data_ptr(),
          label_share_,
          data_or_null(smoothing_sum_),
          statistics_};
}

void Targets::put_losses(const at::Tensor& moments, const Subset& subset,
                         const at::Tensor& losses) const {
  for_each_row(RowLosses{dtype_of(losses.scalar_type()), moments.size(1), measured(moments, subset),
                         losses.mutable_data_ptr(), labels_.numel()},
               losses.device());
}

at::Tensor Targets::slopes(const at::Tensor& moments, const Subset& subset,
                           const at::Tensor& loss_grad) const {
  const at::Tensor grad = loss_grad.to(weights_.scalar_type());
  const int64_t lines = statistics_ >> kEntropy & 1 ? kSlopes : kPlainSlopes;
  at::Tensor slopes = at::empty({lines, moments.size(1)}, weights_.options());
  for_each_row(RowSlopes{dtype_of(slopes.scalar_type()), moments.size(1), measured(moments, subset),
                         grad.const_data_ptr(), grad.dim() > 0 ? grad.stride(-1) : 0,
                         grad.dim() > 1 ? grad.stride(0) : 0, data_or_null(total_weight_),
                         slopes.mutable_data_ptr()},
               slopes.device());
  return slopes;
}

at::Tensor Targets::empty_losses() const {
  if (!statistics_) return weights_.new_empty({labels_.numel()});
  return weights_.new_empty({__builtin_popcountll(statistics_), labels_.numel()});
}

at::Tensor Targets::reduced(const at::Tensor& losses) const {
  if (reduction_ == at::Reduction::None) return losses;
  return reduction_ == at::Reduction::Sum ? losses.sum() : losses.sum().div_(total_weight_);
}

}  // namespace postops
