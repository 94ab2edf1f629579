// Registers the CUDA engine. The caller has made the tensors' device current.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda/launch_plan.h"

namespace postops::cuda {
namespace {

Target current_target() {
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  return {stream.device(), stream.stream()};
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

constexpr Engine kEngine{forward, backward};
[[maybe_unused]] const Engine* const registered = engine_for(c10::DeviceType::CUDA) = &kEngine;

}  // namespace
}  // namespace postops::cuda
