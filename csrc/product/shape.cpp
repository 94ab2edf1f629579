#include "product/shape.h"

#include "cpu/thresholds.h"
#include "plan/private_calls.h"

namespace postops {
namespace {

constexpr cpu::Axis kOnePixel{1, 1, 1, 1, 0, 1};
// Keeps the arithmetic on positions far from overflow.
constexpr int64_t kLargestOption = 1 << 20;

std::optional<cpu::Axis> axis_of(int64_t input, int64_t kernel, int64_t stride, int64_t padding,
                                 int64_t dilation) {
  if (std::min(stride, dilation) < 1 || padding < 0) return std::nullopt;
  if (std::max({kernel, stride, padding, dilation}) > kLargestOption) return std::nullopt;
  const int64_t room = input + 2 * padding - (kernel - 1) * dilation - 1;
  if (room < 0) return std::nullopt;
  return cpu::Axis{input, room / stride + 1, kernel, stride, padding, dilation};
}

// PyTorch's matrix products are tuned for processors other than AMD's. Its x86 convolutions reorder
// the weights on each call, and lose to ours on any.
bool beats_the_library([[maybe_unused]] ProductShape::Kind kind) {
#ifdef __x86_64__
  return kind == ProductShape::pointwise || __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

bool ProductShape::are_ordinary(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& bias) {
  const auto suits = [&](const at::Tensor& tensor) {
    return heads_can_read(tensor) && tensor.scalar_type() == input.scalar_type();
  };
  return suits(input) && suits(weight) && weight.dim() >= 2 &&
         (!bias.defined() || (suits(bias) && bias.sizes().equals({weight.size(0)})));
}

std::optional<ProductShape> ProductShape::of_linear(const at::Tensor& input,
                                                    const at::Tensor& weight,
                                                    const at::Tensor& bias) {
  if (!are_ordinary(input, weight, bias) || input.scalar_type() != at::kFloat || input.dim() < 2 ||
      weight.dim() != 2 || weight.size(1) != input.size(-1)) {
    return std::nullopt;
  }
  const int64_t inputs = weight.size(1), rows = input.numel() / inputs;
  return ProductShape{linear, input.dim(), rows, inputs, weight.size(0), 0, kOnePixel, kOnePixel};
}

std::optional<ProductShape> ProductShape::of_convolution(
    const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups) {
  const int64_t rank = stride.size() + 2;
  if (!are_ordinary(input, weight, bias) || input.dim() != rank || weight.dim() != rank) {
    return std::nullopt;
  }
  const auto axis = [&](int64_t d) {
    return axis_of(input.size(2 + d), weight.size(2 + d), stride[d], padding[d], dilation[d]);
  };
  const auto height = rank == 3 ? kOnePixel : axis(0), width = axis(rank - 3);
  if (!height || !width) return std::nullopt;
  // PyTorch's rule for the result's layout. It sees a 1-D weight as one with a height of 1.
  const auto is_last = [](const at::Tensor& tensor) {
    return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  };
  if (rank == 3 && !weight.is_contiguous()) return std::nullopt;
  const bool last = is_last(input) || is_last(weight);
  const int64_t inputs = input.size(1), outputs = weight.size(0);
  ProductShape shape{pointwise, rank, input.size(0), inputs, outputs, last, *height, *width};
  const auto is_point = [](const cpu::Axis& a) { return a.kernel == 1 && a.padding == 0; };
  if (groups == 1 && weight.size(1) == inputs && is_point(*height) && is_point(*width)) {
    return input.scalar_type() == at::kFloat ? std::optional(shape) : std::nullopt;
  }
  shape.kind = depthwise;
  const bool is_depthwise =
      groups > 1 && groups == inputs && groups == outputs && weight.size(1) == 1;
  return is_depthwise && input.scalar_type() != at::kDouble ? std::optional(shape) : std::nullopt;
}

bool ProductShape::pays() const {
  if (kind == depthwise) return inputs >= cpu::kChannelGroup / 2;
  const bool waits_for_memory = std::min(inputs, outputs) <= cpu::kWidestMemoryBoundProduct;
  if (!waits_for_memory && !beats_the_library(kind)) return false;
  const int64_t rows = images * output_plane();
  if (kind == pointwise) return is_planar() ? output_plane() >= 16 : outputs >= 8 || rows < 64;
  return rows >= cpu::kFewestLinearRows && outputs >= 8 &&
         double(rows) * inputs * outputs >= cpu::kFewestLinearMultiplications;
}

}  // namespace postops
