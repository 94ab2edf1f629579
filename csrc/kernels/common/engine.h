// What a device provides to run passes.
#pragma once

#include <ATen/core/TensorBase.h>

#include "kernels/common/gpu_work.h"
#include "kernels/common/pass.h"

namespace postops {

struct Engine {
  void (*forward)(const Pass& pass);
  // `sums` has a tensor for each summed view, in order. Each is dense, and the view's layout maps
  // elements into it.
  void (*backward)(const Pass& pass, c10::ArrayRef<at::TensorBase> sums);

  // Null on the CPU. A GPU's passes also read a dropout's bits or draw its mask.
  void (*run_gpu_work)(const GpuWork& work) = nullptr;
};

// The engine for a device type, or null. Engines register by assigning to it.
C10_EXPORT const Engine*& engine_for(c10::DeviceType device);

// Decisions ask this, and never a tensor's device, so that a simulated GPU gets the same ones.
inline bool on_gpu(c10::Device device) {
  const Engine* engine = engine_for(device.type());
  return engine && engine->run_gpu_work;
}

void run_on_gpu(c10::Device device, const GpuWork& work);

// Adds up `partials` into `sum`. They are dense, and their element i belongs where `layout` says.
C10_EXPORT void sum_partials(const at::TensorBase& partials, const Layout& layout,
                             const at::TensorBase& sum);

}  // namespace postops
