#include "loss/softmax.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/sum.h>

#include <limits>

#include "chain/builder.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"
#include "plan/planner.h"
#include "plan/run.h"

namespace postops {
namespace {

using cpu::kLargest, cpu::kSum, cpu::kPicked, cpu::kSmoothed;
using cpu::kShift, cpu::kSoftmaxScale, cpu::kHit, cpu::kIncoming;
using cpu::Moment, cpu::SoftmaxPass;

SoftmaxPass pass_of(const at::Tensor& logits, const BlockTargets& targets,
                    const at::Tensor& numbers) {
  return {dtype_of(logits.scalar_type()),
          logits.size(1),
          logits.size(2),
          logits.const_data_ptr(),
          {logits.stride(0), logits.stride(1)},
          targets.labels.const_data_ptr<int64_t>(),
          targets.first_class,
          targets.smoothing.defined() ? targets.smoothing.const_data_ptr() : nullptr,
          numbers.mutable_data_ptr(),
          numbers.stride(0)};
}

void on_threads(decltype(cpu::SoftmaxKernels::measure) kernel, const SoftmaxPass& pass,
                int64_t rows) {
  const int64_t grain = cpu::kBytesPerThread / sizeof(float) / cpu::kCostOfFunctions / pass.classes;
  cpu::parallel_for(rows, std::max<int64_t>(grain, 1),
                    [&](int64_t begin, int64_t end) { kernel(pass, begin, end); });
}

// The same in PyTorch's operators and chains. Each row's numbers broadcast over its classes.
class Composed {
 public:
  Composed(const at::Tensor& logits, const BlockTargets& targets, const at::Tensor& numbers)
      : logits_(logits),
        labels_(targets.labels),
        smoothing_(targets.smoothing),
        numbers_(numbers.view({-1, logits.size(0), 1, logits.size(2)})),
        index_(targets.labels.clamp_min(0).view_as(numbers_[0])) {}

  void measure() const {
    const bool is_double = logits_.scalar_type() == at::kDouble;
    const at::Tensor largest = numbers_[kLargest];
    const double lowest =
        is_double ? std::numeric_limits<double>::lowest() : std::numeric_limits<float>::lowest();
    largest.copy_(logits_.amax(1, /*keepdim=*/true)).clamp_min_(lowest);
    numbers_[kPicked].copy_(logits_.gather(1, index_));
    const auto add_up = [&](Moment moment, Code step, const at::Tensor& operand) {
      ChainBuilder chain;
      chain.append(Code::sub, 0, 1, largest);
      chain.append(step, 0, 0, operand, operand.defined() ? std::optional(1) : std::nullopt);
      if (logits_.itemsize() == 2) chain.append(Code::to_float32, 0, 0);
      at::Tensor total = numbers_[moment];
      at::sum_out(total, run::chain(chain.decoded(), logits_, chain.operands), 1, /*keepdim=*/true);
    };
    add_up(kSum, Code::exp, {});
    if (smoothing_.defined()) add_up(kSmoothed, Code::mul, smoothing_);
  }

  void differentiate(const at::Tensor& grad) const {
    // The label's own gradient is a difference, which must be taken before it is rounded.
    const at::Tensor picked = logits_.gather(1, index_).to(numbers_.scalar_type());
    const at::Tensor less =
        smoothing_.defined() ? numbers_[kHit] + smoothing_.take(index_) : numbers_[kHit];
    const ChainBuilder for_label = gradient_chain(less, std::nullopt);
    const at::Tensor at_label = run::chain(for_label.decoded(), picked, for_label.operands);
    // An ignored row gets zeros, whatever its logits.
    const at::Tensor is_ignored = labels_.view_as(index_) < 0;
    ChainBuilder for_all = gradient_chain(smoothing_, 1);
    const bool has_room = for_all.operands.size() < kMaxPassOperands;
    if (has_room) for_all.append(Code::masked_fill, 0, 0, is_ignored);
    run::chain_into(for_all.decoded(), logits_, for_all.operands, grad);
    if (!has_room) grad.masked_fill_(is_ignored, 0);
    grad.scatter_(1, index_, at_label.masked_fill_(is_ignored, 0).to(grad.scalar_type()));
  }

 private:
  ChainBuilder gradient_chain(const at::Tensor& less, std::optional<int64_t> dim) const {
    ChainBuilder chain;
    chain.append(Code::sub, 0, 1, numbers_[kShift]);
    chain.append(Code::exp, 0, 0);
    chain.append(Code::mul, 0, 0, numbers_[kSoftmaxScale]);
    if (less.defined()) chain.append(Code::sub, 0, 1, less, dim);
    chain.append(Code::mul, 0, 0, numbers_[kIncoming]);
    return chain;
  }

  const at::Tensor &logits_, &labels_, &smoothing_;
  at::Tensor numbers_, index_;
};

}  // namespace

bool has_softmax_kernels(at::Device device) { return !on_gpu(device); }

void measure_softmax(const at::Tensor& logits, const BlockTargets& targets,
                     const at::Tensor& moments) {
  if (!has_softmax_kernels(logits.device())) return Composed(logits, targets, moments).measure();
  on_threads(cpu::best_kernel().softmax.measure, pass_of(logits, targets, moments),
             moments.size(1));
}

void differentiate_softmax(const at::Tensor& logits, const BlockTargets& targets,
                           const at::Tensor& slopes, const at::Tensor& grad) {
  if (!has_softmax_kernels(logits.device())) {
    return Composed(logits, targets, slopes).differentiate(grad);
  }
  void* written = grad.mutable_data_ptr();
  SoftmaxPass pass = pass_of(logits, targets, slopes);
  pass.grad = written, pass.grad_strides = {grad.stride(0), grad.stride(1)};
  on_threads(cpu::best_kernel().softmax.differentiate, pass, slopes.size(1));
}

at::Tensor merged_moments(const at::Tensor& parts, const at::Tensor& smoothing_sums) {
  if (parts.size(0) == 1) return parts[0];
  const auto of = [&](Moment moment) { return parts.select(1, moment); };
  const at::Tensor largest = of(kLargest).amax(0), lower = of(kLargest) - largest;
  const at::Tensor smoothed = smoothing_sums.defined()
                                  ? of(kSmoothed).addcmul(lower, smoothing_sums.unsqueeze(1))
                                  : of(kSmoothed);
  return at::stack({largest, (of(kSum) * lower.exp()).sum(0), of(kPicked).sum(0), smoothed.sum(0)});
}

}  // namespace postops
