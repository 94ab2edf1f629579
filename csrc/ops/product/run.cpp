#include "ops/product/run.h"

#include <ATen/Dispatch.h>
#include <ATen/ceil_div.h>
#include <ATen/record_function.h>

#include <numeric>

#include "compat/internals.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/planner.h"
#include "ops/chain/passes/run.h"
#include "ops/product/threads.h"

namespace postops::run {
namespace {

using cpu::Axis;
using cpu::kChannelGroup;
using cpu::Matrix;

// With the given channels and pixels, and the leading sizes of `like`.
at::Tensor fresh_images(const ProductShape& shape, const at::Tensor& like, int64_t channels,
                        int64_t Axis::* side) {
  at::DimVector sizes(like.sizes()), order(shape.rank);
  std::iota(order.begin(), order.end(), 0);
  if (shape.kind == ProductShape::linear) {
    sizes.back() = channels;
  } else {
    sizes = {shape.images, channels};
    sizes.append(shape.spatial(side));
    if (shape.is_channels_last) order = {0, 2, 3, 1};
  }
  return fresh_in_order(c10::fromIntArrayRefKnownNonNegative(sizes), 0, order, like.options());
}

// The pixels that a strided 1x1 convolution reads.
at::Tensor sampled(const ProductShape& shape, at::Tensor images) {
  if (shape.width.stride > 1) images = images.slice(-1, 0, std::nullopt, shape.width.stride);
  if (shape.height.stride > 1) images = images.slice(-2, 0, std::nullopt, shape.height.stride);
  return images;
}

at::Tensor readable_input(const ProductShape& shape, const at::Tensor& input) {
  return readable(shape, shape.kind == ProductShape::pointwise ? sampled(shape, input) : input);
}

// Of its first two dimensions, whether the lines along one are contiguous and do not overlap.
bool has_lines_along(int64_t dim, const at::Tensor& matrix) {
  return (matrix.size(dim) == 1 || matrix.stride(dim) == 1) &&
         (matrix.size(1 - dim) == 1 || matrix.stride(1 - dim) >= matrix.size(dim));
}

at::Tensor readable_matrix(const at::Tensor& matrix) {
  return has_lines_along(1, matrix) || has_lines_along(0, matrix) ? matrix : matrix.contiguous();
}

Matrix matrix_of(const at::Tensor& readable) {
  const float* data = readable.const_data_ptr<float>();
  return has_lines_along(1, readable) ? Matrix{data, readable.stride(0), 1, 0}
                                      : Matrix{data, 1, readable.stride(1), 0};
}

Matrix transposed(const Matrix& m) {
  return {m.data, m.column_stride, m.row_stride, m.batch_stride};
}

// Outputs by inputs.
Matrix weight_matrix(const ProductShape& shape, const at::Tensor& readable) {
  return shape.weight_is_transposed ? transposed(matrix_of(readable)) : matrix_of(readable);
}

// Channels by pixels: of each image if the shape is planar, and otherwise of all together.
Matrix channel_matrix(const ProductShape& shape, const at::Tensor& images, int64_t channels) {
  if (images.dim() == 2) return transposed(matrix_of(images));
  const float* data = images.const_data_ptr<float>();
  const int64_t plane = shape.output_plane();
  return shape.is_planar() ? Matrix{data, plane, 1, channels * plane}
                           : Matrix{data, 1, channels, 0};
}

// `mixer` has a row for each channel of the result, and a column for each of `images`.
void mix_channels(const ProductShape& shape, const Matrix& mixer, const at::Tensor& images,
                  int64_t from, const at::Tensor& result, int64_t to, const float* bias,
                  const Pass* chain) {
  const Matrix pixels = channel_matrix(shape, images, from);
  const int64_t plane = shape.output_plane();
  float* data = result.mutable_data_ptr<float>();
  if (shape.is_planar()) {
    cpu::multiply({mixer, pixels, shape.images, to, plane, from, data, bias, true}, chain);
  } else {
    cpu::multiply(
        {transposed(pixels), transposed(mixer), 1, shape.images * plane, to, from, data, bias},
        chain);
  }
}

// Calls function(its place in cpu::Depthwise's order, element) for a depthwise weight or bias.
template <class Function>
void for_each_grouped(const at::Tensor& tensor, Function function) {
  const int64_t rank = tensor.dim(), channels = tensor.size(0), apart = tensor.stride(0);
  const int64_t height = rank == 4 ? tensor.size(2) : 1, width = rank > 1 ? tensor.size(-1) : 1;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, tensor.scalar_type(), "depthwise", [&] {
    int64_t place = 0;
    for (int64_t first = 0; first < channels; first += kChannelGroup) {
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

std::vector<float> grouped(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  const int64_t channels = tensor.size(0);
  std::vector<float> values(at::round_up(channels, kChannelGroup) * (tensor.numel() / channels));
  for_each_grouped(tensor, [&](int64_t place, auto& element) { values[place] = element; });
  return values;
}

cpu::Depthwise depthwise_of(const ProductShape& shape, const at::Tensor& like,
                            const float* weight = nullptr, const float* bias = nullptr) {
  return {dtype_of(like.scalar_type()),
          !shape.is_channels_last,
          shape.images,
          shape.inputs,
          shape.height,
          shape.width,
          weight,
          bias};
}

}  // namespace

at::Tensor readable(const ProductShape& shape, const at::Tensor& images) {
  return images.dim() == 2 ? readable_matrix(images) : images.contiguous(shape.format());
}

at::Tensor fresh_product(const ProductShape& shape, const at::Tensor& input) {
  return fresh_images(shape, input, shape.outputs, &Axis::output);
}

void product(const ProductShape& shape, const at::Tensor& given_input, const at::Tensor& weight,
             const at::Tensor& bias, const at::Tensor& result, const Pass* chain) {
  RECORD_USER_SCOPE("torch_postops::product");
  const BelowAutograd below;
  const at::Tensor input = readable_input(shape, given_input);
  if (shape.kind == ProductShape::depthwise) {
    const std::vector<float> weights = grouped(weight), biases = grouped(bias);
    return cpu::convolve(
        depthwise_of(shape, input, weights.data(), bias.defined() ? biases.data() : nullptr),
        input.const_data_ptr(), result.mutable_data_ptr(), chain);
  }
  const at::Tensor matrix = readable_matrix(weight);
  const at::Tensor vector = bias.defined() ? bias.contiguous() : bias;
  mix_channels(shape, weight_matrix(shape, matrix), input, shape.inputs, result, shape.outputs,
               bias.defined() ? vector.const_data_ptr<float>() : nullptr, chain);
}

at::Tensor input_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& weight,
                      bool by_columns) {
  RECORD_USER_SCOPE("torch_postops::product_input_grad");
  const BelowAutograd below;
  const at::Tensor result =
      by_columns ? fresh_in_order({shape.images, shape.inputs}, 0, {1, 0}, grad.options())
                 : fresh_images(shape, grad, shape.inputs, &Axis::input);
  if (shape.kind == ProductShape::depthwise) {
    const std::vector<float> weights = grouped(weight);
    cpu::convolve_backward(depthwise_of(shape, grad, weights.data()), grad.const_data_ptr(),
                           result.mutable_data_ptr());
    return result;
  }
  const at::Tensor matrix = readable_matrix(weight);
  const Matrix mixer = transposed(weight_matrix(shape, matrix));
  if (by_columns) {
    cpu::multiply({mixer, channel_matrix(shape, grad, shape.outputs), 1, shape.inputs, shape.images,
                   shape.outputs, result.mutable_data_ptr<float>()});
    return result;
  }
  const bool is_strided = shape.input_plane() != shape.output_plane();
  const at::Tensor read =
      is_strided ? fresh_images(shape, grad, shape.inputs, &Axis::output) : result;
  mix_channels(shape, mixer, grad, shape.outputs, read, shape.inputs, nullptr, nullptr);
  if (is_strided) sampled(shape, result.zero_()).copy_(read);
  return result;
}

void matrix_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias,
                    const at::Tensor& result, bool adds) {
  const at::Tensor first = readable_matrix(left), second = readable_matrix(right);
  cpu::multiply({matrix_of(first), matrix_of(second), 1, left.size(0), right.size(1), left.size(1),
                 result.mutable_data_ptr<float>(),
                 bias.defined() ? bias.const_data_ptr<float>() : nullptr,
                 /*bias_is_by_row=*/false, adds});
}

at::DimVector weight_sizes(const ProductShape& shape) {
  if (shape.weight_is_transposed) return {shape.inputs, shape.outputs};
  at::DimVector sizes{shape.outputs, shape.kind == ProductShape::depthwise ? 1 : shape.inputs};
  if (shape.kind != ProductShape::linear) sizes.append(shape.spatial(&Axis::kernel));
  return sizes;
}

at::Tensor weight_grad(const ProductShape& shape, const at::Tensor& grad,
                       const at::Tensor& given_input, at::IntArrayRef strides) {
  RECORD_USER_SCOPE("torch_postops::product_weight_grad");
  const BelowAutograd below;
  const at::Tensor input = readable_input(shape, given_input);
  const at::Tensor result = empty_on_cpu(weight_sizes(shape), strides, grad.scalar_type());
  if (shape.kind == ProductShape::depthwise) {
    const cpu::Depthwise convolution = depthwise_of(shape, grad);
    std::vector<float> sums(convolution.groups() * convolution.taps() * kChannelGroup);
    cpu::weight_grad(convolution, input.const_data_ptr(), grad.const_data_ptr(), sums.data());
    for_each_grouped(result, [&](int64_t place, auto& element) { element = sums[place]; });
    return result;
  }
  Matrix left = channel_matrix(shape, grad, shape.outputs);
  Matrix right = channel_matrix(shape, input, shape.inputs);
  int64_t rows = shape.outputs, columns = shape.inputs;
  if ((strides[0] < strides[1]) != bool(shape.weight_is_transposed)) {
    std::swap(left, right), std::swap(rows, columns);
  }
  const int64_t batch = shape.is_planar() ? shape.images : 1;
  cpu::multiply_and_sum({left, transposed(right), batch, rows, columns,
                         shape.images * shape.output_plane() / batch,
                         result.mutable_data_ptr<float>()});
  return result;
}

// As that of a chain's operand, since the engine's sums are faster than ATen's in channels-last.
at::Tensor bias_grad(const ProductShape& shape, const at::Tensor& grad) {
  const BelowAutograd below;
  const int64_t dim = shape.kind == ProductShape::linear ? grad.dim() - 1 : 1;
  const Chain chain{Step{Code::add, false, 0, dim, {}, {1, 1}}};
  const Placement placement{1, dim, uint64_t(shape.outputs > 1) << dim};
  const Geometry geometry{memory_order(grad), {{placement, grad.scalar_type()}}};
  const Wanted operand{2};
  return backward({chain, SavePlan(chain, {operand, 0, false}), geometry, {}}, grad, operand)[0];
}

}  // namespace postops::run
