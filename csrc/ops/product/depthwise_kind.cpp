#include <ATen/Dispatch.h>
#include <ATen/ceil_div.h>

#include "ops/chain/passes/planner.h"
#include "ops/product/kinds.h"
#include "ops/product/threads.h"

namespace postops::run {
namespace {

using cpu::kChannelGroup;

// Calls function(its place in cpu::Depthwise's order, element) for a depthwise weight or bias.
template <class Function>
void for_each_grouped(const cpu::Depthwise& convolution, const at::Tensor& tensor,
                      Function function) {
  const int64_t rank = tensor.dim(), channels = tensor.size(0), apart = tensor.stride(0);
  const int64_t height = rank == 4 ? tensor.size(2) : 1, width = rank > 1 ? tensor.size(-1) : 1;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "depthwise", [&] {
    int64_t place = 0;
    for (int64_t g = 0; g < convolution.groups(); ++g) {
      const int64_t first = convolution.first_channel(g);
      const int64_t count = std::min(kChannelGroup, channels - first);
      scalar_t* group = static_cast<scalar_t*>(tensor.data_ptr()) + first * apart;
      const int64_t down = rank == 4 ? tensor.stride(2) : 0, across = tensor.strides().back();
      for (int64_t y = 0; y < height; ++y) {
        for (int64_t x = 0; x < width; ++x, place += kChannelGroup) {
          scalar_t* tap = group + y * down + x * across;
          for (int64_t c = 0; c < count; ++c) function(place + c, tap[c * apart]);
        }
      }
    }
  });
}

std::vector<float> grouped(const cpu::Depthwise& convolution, const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const int64_t channels = tensor.size(0);
  std::vector<float> values(at::round_up(channels, kChannelGroup) * (tensor.numel() / channels));
  for_each_grouped(convolution, tensor,
                   [&](int64_t place, auto& element) { values[place] = element; });
  return values;
}

cpu::Depthwise depthwise_of(const ProductShape& shape, const at::Tensor& like) {
  return {dtype_of(like.scalar_type()),
          !shape.is_channels_last,
          shape.images,
          shape.inputs,
          shape.height,
          shape.width,
          nullptr,
          nullptr};
}

void depthwise_forward(const ProductShape& shape, const at::Tensor& input, const at::Tensor& weight,
                       const at::Tensor& bias, const at::Tensor& result, const Pass* chain) {
  cpu::Depthwise convolution = depthwise_of(shape, input);
  const std::vector<float> weights = grouped(convolution, weight),
                           biases = grouped(convolution, bias);
  convolution.weight = weights.data(), convolution.bias = bias.defined() ? biases.data() : nullptr;
  cpu::convolve(convolution, input.const_data_ptr(), result.mutable_data_ptr(), chain);
}

at::Tensor depthwise_input_grad(const ProductShape& shape, const at::Tensor& grad,
                                const at::Tensor& weight) {
  const at::Tensor result = fresh_images(shape, grad, shape.inputs, &cpu::Axis::input);
  cpu::Depthwise convolution = depthwise_of(shape, grad);
  const std::vector<float> weights = grouped(convolution, weight);
  convolution.weight = weights.data();
  cpu::convolve_backward(convolution, grad.const_data_ptr(), result.mutable_data_ptr());
  return result;
}

bool depthwise_weight_grad(const ProductShape& shape, const at::Tensor& grad,
                           const at::Tensor& input, const at::Tensor& result) {
  const cpu::Depthwise convolution = depthwise_of(shape, grad);
  std::vector<float> sums(convolution.groups() * convolution.taps() * kChannelGroup);
  cpu::weight_grad(convolution, input.const_data_ptr(), grad.const_data_ptr(), sums.data());
  for_each_grouped(convolution, result,
                   [&](int64_t place, auto& element) { element = sums[place]; });
  return true;
}

}  // namespace

const ProductKind kDepthwiseKind{depthwise_forward, depthwise_input_grad, depthwise_weight_grad};

}  // namespace postops::run
