#include "kernels/common/engine.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/sum.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

namespace postops {

const Engine*& engine_for(c10::DeviceType device) {
  static const Engine* engines[c10::COMPILE_TIME_MAX_DEVICE_TYPES];
  return engines[int(device)];
}

void run_on_gpu(c10::Device device, const GpuWork& work) {
  const c10::DeviceGuard guard(device);
  engine_for(device.type())->run_gpu_work(work);
}

void sum_partials(const at::TensorBase& partials, const Layout& layout, const at::TensorBase& sum) {
  at::DimVector shape{-1}, summed_dims{0}, kept_shape;
  for (int d = layout.rank - 1; d >= 0; --d) {
    if (layout.stride[d] == 0) {
      summed_dims.push_back(shape.size());
    } else {
      kept_shape.push_back(layout.size[d]);
    }
    shape.push_back(layout.size[d]);
  }
  const at::Tensor terms = at::Tensor(partials).view(shape);
  at::Tensor target = at::Tensor(sum).as_strided(kept_shape, c10::contiguous_strides(kept_shape));
  if (target.scalar_type() == terms.scalar_type()) {
    at::sum_out(target, terms, summed_dims);
  } else {
    target.copy_(terms.sum(summed_dims));
  }
}

}  // namespace postops
