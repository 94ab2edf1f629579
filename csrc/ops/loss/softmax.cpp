#include "ops/loss/softmax.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/stack.h>

#include "kernels/cpu/instruction_sets.h"
#include "kernels/cpu/parallel.h"
#include "ops/chain/passes/planner.h"

namespace postops {
namespace {

static_assert(int(kPlainMoments) == int(kPlainSlopes));

SoftmaxPass pass_of(const at::Tensor& logits, const BlockTargets& targets,
                    const at::Tensor& numbers, const at::Tensor& written) {
  // Asking to write may move copy-on-write memory, so that comes before asking to read.
  void* const target = written.defined() ? written.mutable_data_ptr() : nullptr;
  return {dtype_of(logits.scalar_type()),
          logits.size(1),
          logits.size(2),
          logits.const_data_ptr(),
          {logits.stride(0), logits.stride(1)},
          targets.labels.const_data_ptr<int64_t>(),
          targets.first_class,
          targets.smoothing.defined() ? targets.smoothing.const_data_ptr() : nullptr,
          numbers.mutable_data_ptr(),
          numbers.stride(0),
          numbers.size(0) > kPlainMoments,
          target,
          target ? LogitStrides{written.stride(0), written.stride(1)} : LogitStrides{}};
}

void on_threads(decltype(cpu::SoftmaxKernels::measure) kernel, const SoftmaxPass& pass,
                int64_t rows) {
  const int64_t grain = cpu::kBytesPerThread / sizeof(float) / cpu::kCostOfFunctions / pass.classes;
  cpu::parallel_for(rows, std::max<int64_t>(grain, 1),
                    [&](int64_t begin, int64_t end) { kernel(pass, begin, end); });
}

}  // namespace

void measure_softmax(const at::Tensor& logits, const BlockTargets& targets,
                     const at::Tensor& moments, const at::Tensor& copy) {
  const SoftmaxMoments work{pass_of(logits, targets, moments, copy), moments.size(1)};
  if (on_gpu(logits.device())) return run_on_gpu(logits.device(), work);
  on_threads(cpu::best_kernel().softmax.measure, work.pass, work.rows);
}

void differentiate_softmax(const at::Tensor& logits, const BlockTargets& targets,
                           const at::Tensor& slopes, const at::Tensor& grad) {
  const SoftmaxGradient work{pass_of(logits, targets, slopes, grad), slopes.size(1)};
  if (on_gpu(logits.device())) return run_on_gpu(logits.device(), work);
  on_threads(cpu::best_kernel().softmax.differentiate, work.pass, work.rows);
}

at::Tensor merged_moments(const at::Tensor& parts, const at::Tensor& smoothing_sums) {
  if (parts.size(0) == 1) return parts[0];
  const auto of = [&](Moment moment) { return parts.select(1, moment); };
  const at::Tensor largest = of(kLargest).amax(0), lower = of(kLargest) - largest;
  const at::Tensor smoothed = smoothing_sums.defined()
                                  ? of(kSmoothed).addcmul(lower, smoothing_sums.unsqueeze(1))
                                  : of(kSmoothed);
  const at::Tensor scale = lower.exp();
  std::vector<at::Tensor> merged{largest, (of(kSum) * scale).sum(0), of(kPicked).sum(0),
                                 smoothed.sum(0)};
  if (parts.size(1) > kPlainMoments) {
    const at::Tensor tilted = of(kTilted).addcmul(lower.clamp_min(kVanishingExponent), of(kSum));
    merged.push_back((tilted * scale).sum(0));
    const at::Tensor block = of(kTop).argmax(0, /*keepdim=*/true);
    for (const Moment line : {kTop, kTopGroup, kTopPlace})
      merged.push_back(of(line).gather(0, block)[0]);
  }
  return at::stack(merged);
}

}  // namespace postops
