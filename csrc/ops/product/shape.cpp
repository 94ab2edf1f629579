#include "ops/product/shape.h"

#include <cstring>

#include "base/switches.h"
#include "compat/internals.h"
#include "kernels/cpu/thresholds.h"
#include "ops/chain/passes/private_calls.h"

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
  return kind == ProductShape::pointwise || is_on_amd();
#else
  return false;
#endif
}

// PyTorch's rule for the result's layout. It gives a 1-D convolution's tensors a height of 1 first.
bool looks_channels_last(const at::Tensor& tensor) {
  if (tensor.dim() == 4) return tensor.suggest_memory_format() == at::MemoryFormat::ChannelsLast;
  const at::IntArrayRef n = tensor.sizes(), apart = tensor.strides();
  const int64_t sizes[] = {n[0], n[1], 1, n[2]};
  const int64_t strides[] = {apart[0], apart[1], n[2] * apart[2], apart[2]};
  return c10::is_channels_last_strides_2d(at::IntArrayRef(sizes), at::IntArrayRef(strides));
}

// Whether the leading dimensions merge without a copy.
bool can_view_as_rows(const at::Tensor& input) {
  for (int64_t d = input.dim() - 2, next = -1; d >= 0; --d) {
    if (input.size(d) == 1) continue;
    if (next >= 0 && input.stride(d) != next) return false;
    next = input.stride(d) * input.size(d);
  }
  return true;
}

bool depthwise_pays(const ProductShape& shape, bool is_float32, bool is_trained) {
  const cpu::Axis &height = shape.height, &width = shape.width;
  // Backward lists the taps anew for each phase, and a rectangle has to hold them all.
  const int64_t phases = height.stride * width.stride, taps = height.kernel * width.kernel;
  if (shape.inputs < cpu::kChannelGroup / (shape.is_channels_last ? 1 : 2) ||
      phases > cpu::kFewestStencilPixels)
    return false;
  const bool is_buffered = !is_float32 || !shape.is_channels_last;
  if (is_buffered && std::max(height.dilation, width.dilation) > 1) {
    // One row of a rectangle copies all the pixels between its taps.
    const auto span = [](const cpu::Axis& axis, int64_t pixels) {
      return std::min(axis.input, pixels + (axis.kernel - 1) * axis.dilation);
    };
    if (span(height, 1) * span(width, cpu::kMostStencilPixels) > cpu::kMostDilatedPixels)
      return false;
  }
  if (taps <= cpu::kMostTapsOfSmallKernel) return true;
  // Backward visits all the input's pixels, so most of its taps would meet zeros for a small
  // output.
  if (is_trained) return shape.input_plane() <= 4 * phases * shape.output_plane();
  // PyTorch's forward is the faster on float32 in channels-last. On a small plane, the kernel's
  // lists would be larger than the tensors.
  return is_buffered && 2 * taps <= shape.input_plane();
}

bool pointwise_pays(const ProductShape& shape) {
  if (shape.is_planar()) return shape.output_plane() >= 16 && shape.outputs >= 8;
  // We copy the pixels that a stride picks, and in channels-last PyTorch does not.
  if (shape.input_plane() != shape.output_plane() && 2 * shape.inputs > shape.outputs) return false;
  const int64_t rows = shape.images * shape.output_plane();
  // PyTorch multiplies a single pixel without packing the weight.
  if (rows == 1) return shape.inputs * shape.outputs < cpu::kFewestLinearMultiplications;
  return shape.outputs >= 8 || rows < 64;
}

// Nobody has timed it on Arm, where PyTorch may use Winograd's method itself.
bool dense_pays([[maybe_unused]] const ProductShape& shape, [[maybe_unused]] bool is_trained) {
#ifdef __x86_64__
  const int64_t height = shape.height.output, width = shape.width.output;
  const int64_t tiles = ((height + 3) / 4) * ((width + 3) / 4);
  // Half of each tile must be outputs, and the tiles must earn back the weight's transform.
  return std::min(shape.inputs, shape.outputs) >= cpu::kFewestWinogradChannels &&
         std::min(height, width) >= 3 && shape.output_plane() >= 8 * tiles &&
         shape.images * tiles >= (is_trained ? cpu::kFewestTrainedTiles : cpu::kFewestTiles);
#else
  return false;
#endif
}

template <class Bits>
bool any_has_all_bits(const at::Tensor& dense, Bits mask) {
  const char* bytes = static_cast<const char*>(dense.const_data_ptr());
  Bits found = 0;
  for (int64_t i = 0, count = dense.numel(); i < count; ++i) {
    Bits bits;
    std::memcpy(&bits, bytes + i * sizeof(Bits), sizeof(Bits));
    found |= (bits & mask) == mask;
  }
  return found;
}

}  // namespace

bool is_on_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

bool products_take(at::ScalarType dtype) {
  if (dtype != at::kHalf && dtype != at::kBFloat16) return dtype == at::kFloat;
#ifdef __x86_64__
  if (!onednn_takes(dtype)) return true;
#endif
  return !switches.products_must_pay;
}

bool is_all_finite(const at::Tensor& tensor) {
  const BelowAutograd below;
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  // An exponent of all ones marks the infinities and NaN.
  if (dense.scalar_type() == at::kFloat) return !any_has_all_bits<uint32_t>(dense, 0x7f800000);
  return !any_has_all_bits<uint16_t>(dense, dense.scalar_type() == at::kHalf ? 0x7c00 : 0x7f80);
}

bool ProductShape::are_ordinary(const at::Tensor& input, const at::Tensor& weight,
                                const at::Tensor& bias, bool weight_is_transposed) {
  const auto suits = [&](const at::Tensor& tensor) {
    return products_can_read(tensor) && tensor.scalar_type() == input.scalar_type();
  };
  return suits(input) && suits(weight) && weight.dim() >= 2 &&
         (!bias.defined() ||
          (suits(bias) && bias.sizes().equals({weight.size(weight_is_transposed)})));
}

std::optional<ProductShape> ProductShape::of_linear(const at::Tensor& input,
                                                    const at::Tensor& weight,
                                                    const at::Tensor& bias,
                                                    bool weight_is_transposed) {
  if (!are_ordinary(input, weight, bias, weight_is_transposed) ||
      !products_take(input.scalar_type()) || input.dim() < 2 || weight.dim() != 2 ||
      weight.size(!weight_is_transposed) != input.size(-1)) {
    return std::nullopt;
  }
  const int64_t inputs = input.size(-1), outputs = weight.size(weight_is_transposed);
  ProductShape shape{linear,    input.dim(), input.numel() / inputs, inputs, outputs, 0,
                     kOnePixel, kOnePixel};
  shape.weight_is_transposed = weight_is_transposed;
  return shape;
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
  // A 1-D input is made contiguous, which keeps the strides only of one that is so already.
  const bool last = looks_channels_last(weight) ||
                    ((rank == 4 || input.is_contiguous()) && looks_channels_last(input));
  // A weight with gaps is copied first, and the copy may suggest the other layout.
  if (last && (rank == 3 || !(looks_channels_last(input) || weight.is_non_overlapping_and_dense())))
    return std::nullopt;
  const int64_t inputs = input.size(1), outputs = weight.size(0);
  ProductShape shape{pointwise, rank, input.size(0), inputs, outputs, last, *height, *width};
  const auto is_point = [](const cpu::Axis& a) { return a.kernel == 1 && a.padding == 0; };
  const auto is_winograds = [](const cpu::Axis& a) {
    return a.kernel == 3 && a.stride == 1 && a.dilation == 1;
  };
  if (groups == 1) {
    if (weight.size(1) != inputs || !products_take(input.scalar_type())) return std::nullopt;
    if (is_point(*height) && is_point(*width)) return shape;
    shape.kind = dense3x3;
    const bool fits = std::max(inputs, outputs) <= cpu::kMostWinogradInputs;
    if (is_winograds(*height) && is_winograds(*width) && fits) return shape;
    return shape.as_unfolded();
  }
  shape.kind = depthwise;
  const bool is_depthwise =
      groups > 1 && groups == inputs && groups == outputs && weight.size(1) == 1;
  if (!is_depthwise || input.scalar_type() == at::kDouble) return std::nullopt;
  return is_all_finite(weight) ? std::optional(shape) : std::nullopt;
}

std::optional<ProductShape> ProductShape::as_unfolded() const {
  // The kernels tell the matrix's orientation by its strides, so a line needs two elements.
  if ((is_channels_last ? windows().size() : output_plane()) == 1) return std::nullopt;
  ProductShape shape = *this;
  shape.kind = unfolded;
  return shape;
}

// With a stride in channels-last, PyTorch's runs at about half of the processor's peak.
bool ProductShape::weight_grad_alone_pays() const {
  return kind == unfolded && is_on_amd() && is_channels_last && width.stride > 1 &&
         width.kernel <= 2 * width.stride &&
         std::min(inputs, outputs) >= cpu::kFewestStridedChannels &&
         images * output_plane() >= cpu::kFewestStridedPixels;
}

bool ProductShape::pays(const at::Tensor& input, const at::Tensor& weight, bool is_trained) const {
  if (kind == depthwise)
    return depthwise_pays(*this, input.scalar_type() == at::kFloat, is_trained);
  if (kind == dense3x3) return dense_pays(*this, is_trained);
  // In float32, PyTorch's forward already runs at the processor's peak.
  if (kind == unfolded) return input.itemsize() == 2;
  const bool waits_for_memory = std::min(inputs, outputs) <= cpu::kWidestMemoryBoundProduct;
  if (inputs == 1 || (input.itemsize() == 4 && !waits_for_memory && !beats_the_library(kind)))
    return false;
  if (kind == pointwise) return pointwise_pays(*this);
  // PyTorch copies such an input only for a weight that needs a gradient.
  if (!weight.requires_grad() && !can_view_as_rows(input)) return false;
  return images >= cpu::kFewestLinearRows && outputs >= 8 &&
         double(images) * inputs * outputs >= cpu::kFewestLinearMultiplications;
}

}  // namespace postops
