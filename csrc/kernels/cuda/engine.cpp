// Registers the CUDA engine. The caller has made the tensors' device current.
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "kernels/cuda/launch_plan.h"
#include "kernels/cuda/work.h"

namespace postops::cuda {
namespace {

Draw next_draw() {
  constexpr uint64_t kWordsOfACounter = 4;
  auto* generator = at::get_generator_or_default<at::CUDAGeneratorImpl>(
      std::nullopt, at::cuda::detail::getDefaultCUDAGenerator());
  const std::lock_guard lock(generator->mutex_);
  const at::PhiloxCudaState state = generator->philox_cuda_state(kWordsOfACounter);
  if (!state.captured_) return {state.seed_.val, state.offset_.val, nullptr, nullptr, 0};
  return {0, state.offset_intragraph_, state.seed_.ptr, state.offset_.ptr, 0};
}

Target current_target() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  return {stream.device(), stream.stream(), next_draw};
}

void forward(const Pass& pass) {
  launch_forward(pass, current_target());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

void backward(const Pass& pass, c10::ArrayRef<at::TensorBase> sums) {
  const auto partials = launch_backward(pass, current_target());
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  for (size_t i = 0; i < sums.size(); ++i) {
    sum_partials(partials[i].values, partials[i].layout, sums[i]);
  }
}

void run_work(const GpuWork& work) {
  c10::SmallVector<c10::DataPtr, 2> scratch;
  const Queue queue{
      c10::cuda::getCurrentCUDAStream(), [&](size_t bytes) {
        return scratch.emplace_back(c10::cuda::CUDACachingAllocator::get()->allocate(bytes)).get();
      }};
  std::visit([&](const auto& chosen) { launch(chosen, queue); }, work);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

constexpr Engine kEngine{forward, backward, run_work};
[[maybe_unused]] const Engine* const registered = engine_for(c10::DeviceType::CUDA) = &kEngine;

}  // namespace
}  // namespace postops::cuda
