#include "ops/product/run.h"

#include <ATen/Dispatch.h>
#include <ATen/ceil_div.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>

#include <numeric>

#include "compat/internals.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/planner.h"
#include "ops/chain/passes/run.h"
#include "ops/product/dense.h"
#include "ops/product/parts.h"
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
  const void* data = readable.const_data_ptr();
  return has_lines_along(1, readable) ? Matrix{data, readable.stride(0), 1, 0}
                                      : Matrix{data, 1, readable.stride(1), 0};
}

Matrix transposed(const Matrix& m) {
  return {m.data, m.column_stride, m.row_stride, m.batch_stride, m.first, m.windows};
}

// Outputs by inputs.
Matrix weight_matrix(const ProductShape& shape, const at::Tensor& readable) {
  return shape.weight_is_transposed ? transposed(matrix_of(readable)) : matrix_of(readable);
}

// Channels by pixels: of each image if the shape is planar, and otherwise of all together.
Matrix channel_matrix(const ProductShape& shape, const at::Tensor& images, int64_t channels) {
  if (images.dim() == 2) return transposed(matrix_of(images));
  const void* data = images.const_data_ptr();
  const int64_t plane = shape.output_plane();
  return shape.is_planar() ? Matrix{data, plane, 1, channels * plane}
                           : Matrix{data, 1, channels, 0};
}

// What the weight multiplies: the input's channels by pixels, or for an unfolded convolution its
// windows by pixels. The matrix refers to `windows`.
Matrix input_matrix(const ProductShape& shape, const at::Tensor& input,
                    const cpu::Windows& windows) {
  Matrix matrix = channel_matrix(shape, input, windows.size());
  if (shape.kind == ProductShape::unfolded) matrix.windows = &windows;
  return matrix;
}

// Outputs by the elements of a window, as a view of a weight that is laid out like the images.
at::Tensor flattened(const ProductShape& shape, const at::Tensor& weight) {
  return weight.as_strided({shape.outputs, shape.windows().size()}, {shape.windows().size(), 1});
}

cpu::MatrixProduct in_dtypes_of(const at::Tensor& factor, const at::Tensor& result,
                                cpu::MatrixProduct product) {
  product.dtype = dtype_of(factor.scalar_type()),
  product.result_dtype = dtype_of(result.scalar_type());
  return product;
}

at::Tensor widened(const at::Tensor& tensor) {
  return tensor.itemsize() == 2 ? tensor.to(at::kFloat) : tensor;
}

// `mixer` has a row for each channel of the result, and a column for each row of `pixels`.
void mix_channels(const ProductShape& shape, const Matrix& mixer, const Matrix& pixels,
                  int64_t from, const at::Tensor& result, int64_t to, const float* bias,
                  const Pass* chain) {
  const int64_t plane = shape.output_plane();
  void* data = result.mutable_data_ptr();
  cpu::MatrixProduct product =
      shape.is_planar()
          ? cpu::MatrixProduct{mixer, pixels, shape.images, to, plane, from, data, bias, true}
          : cpu::MatrixProduct{transposed(pixels),
                               transposed(mixer),
                               1,
                               shape.images * plane,
                               to,
                               from,
                               data,
                               bias};
  cpu::multiply(in_dtypes_of(result, result, product), chain);
}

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

cpu::DenseImages images_of(const ProductShape& shape, const at::Tensor& readable) {
  // Asking for a mutable pointer would copy a copy-on-write tensor that is only read.
  return {const_cast<float*>(readable.const_data_ptr<float>()),
          !shape.is_channels_last,
          shape.images,
          readable.size(1),
          readable.size(2),
          readable.size(3)};
}

bool has_usual_filters(const at::Tensor& weight) {
  return weight.is_contiguous() || weight.is_contiguous(at::MemoryFormat::ChannelsLast);
}

at::Tensor readable_filters(const at::Tensor& weight) {
  return widened(has_usual_filters(weight) ? weight : weight.contiguous());
}

cpu::Filters filters_of(const at::Tensor& readable) {
  float* data = const_cast<float*>(readable.const_data_ptr<float>());
  const int64_t inputs = readable.size(1);
  return readable.is_contiguous() ? cpu::Filters{data, 9 * inputs, 9, 1}
                                  : cpu::Filters{data, 9 * inputs, 1, inputs};
}

cpu::Dense3x3 dense_of(const ProductShape& shape, const at::Tensor& input,
                       const at::Tensor& filters, const at::Tensor& output) {
  return {images_of(shape, input), images_of(shape, output), shape.height.padding,
          shape.width.padding, filters_of(filters)};
}

at::Tensor dense_input_grad(const ProductShape& shape, const at::Tensor& grad,
                            const at::Tensor& weight) {
  const at::Tensor readable = readable_filters(weight);
  cpu::Filters turned = filters_of(readable);
  std::swap(turned.input_stride, turned.output_stride), turned.is_turned = true;
  const float ratio = cpu::largest_ratio_for(turned, shape.outputs, shape.inputs);
  if (ratio == 0) return {};
  const at::Tensor result = fresh_images(shape, grad, shape.inputs, &Axis::input);
  cpu::convolve({images_of(shape, grad), images_of(shape, result), 2 - shape.height.padding,
                 2 - shape.width.padding, turned, nullptr, ratio},
                nullptr);
  return result;
}

// PyTorch's is near the processor's peak in float32. A few images at a time keep the copies small.
at::Tensor widened_input_grad(const ProductShape& shape, const at::Tensor& grad,
                              const at::Tensor& weight) {
  constexpr int64_t kParts = 4;
  const NoAutocast no_autocast;
  const at::Tensor result = fresh_images(shape, grad, shape.inputs, &Axis::input);
  const at::Tensor filters = widened(weight).contiguous(shape.format());
  const std::vector<at::Tensor> grads = grad.chunk(kParts), results = result.chunk(kParts);
  for (size_t i = 0; i < grads.size(); ++i) {
    const at::Tensor unread = at::empty({}, filters.options()).expand(results[i].sizes());
    results[i].copy_(std::get<0>(at::convolution_backward(
        widened(grads[i]), unread, filters, std::nullopt, shape.spatial(&Axis::stride),
        shape.spatial(&Axis::padding), shape.spatial(&Axis::dilation), false,
        at::DimVector(shape.rank - 2, 0), 1, {true, false, false})));
  }
  return result;
}

}  // namespace

double largest_tile_ratio(const at::Tensor& weight) {
  const BelowAutograd below;
  return cpu::largest_ratio_for(filters_of(readable_filters(weight)), weight.size(1),
                                weight.size(0));
}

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
    cpu::Depthwise convolution = depthwise_of(shape, input);
    const std::vector<float> weights = grouped(convolution, weight),
                             biases = grouped(convolution, bias);
    convolution.weight = weights.data(),
    convolution.bias = bias.defined() ? biases.data() : nullptr;
    return cpu::convolve(convolution, input.const_data_ptr(), result.mutable_data_ptr(), chain);
  }
  const at::Tensor vector = bias.defined() ? widened(bias).contiguous() : bias;
  const float* biases = bias.defined() ? vector.const_data_ptr<float>() : nullptr;
  if (shape.kind == ProductShape::dense3x3) {
    const at::Tensor filters = readable_filters(weight);
    const bool is_wide = result.itemsize() == 4;
    const at::Tensor images = widened(input),
                     sums = is_wide ? result : fresh_like(result, at::kFloat);
    cpu::Dense3x3 convolution = dense_of(shape, images, filters, sums);
    convolution.bias = biases, convolution.largest_ratio = shape.largest_tile_ratio;
    cpu::convolve(convolution, is_wide ? chain : nullptr);
    if (is_wide) return;
    without_graph(result).variable_data().copy_(sums);
    if (chain) cpu::run_afterwards(*chain);
    return;
  }
  const at::Tensor matrix = shape.kind == ProductShape::unfolded
                                ? flattened(shape, weight.contiguous(shape.format()))
                                : readable_matrix(weight);
  const cpu::Windows windows = shape.windows();
  mix_channels(shape, weight_matrix(shape, matrix), input_matrix(shape, input, windows),
               windows.size(), result, shape.outputs, biases, chain);
}

at::Tensor input_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& weight,
                      bool by_columns) {
  RECORD_USER_SCOPE("torch_postops::product_input_grad");
  const BelowAutograd below;
  if (shape.kind == ProductShape::dense3x3) {
    const at::Tensor sums = dense_input_grad(shape, widened(grad), weight);
    return sums.defined() ? sums.to(grad.scalar_type()) : sums;
  }
  if (shape.kind == ProductShape::unfolded) return widened_input_grad(shape, grad, weight);
  const at::Tensor result =
      by_columns ? fresh_in_order({shape.images, shape.inputs}, 0, {1, 0}, grad.options())
                 : fresh_images(shape, grad, shape.inputs, &Axis::input);
  if (shape.kind == ProductShape::depthwise) {
    cpu::Depthwise convolution = depthwise_of(shape, grad);
    const std::vector<float> weights = grouped(convolution, weight);
    convolution.weight = weights.data();
    cpu::convolve_backward(convolution, grad.const_data_ptr(), result.mutable_data_ptr());
    return result;
  }
  const at::Tensor matrix = readable_matrix(weight);
  const Matrix mixer = transposed(weight_matrix(shape, matrix));
  if (by_columns) {
    cpu::multiply(in_dtypes_of(grad, result,
                               {mixer, channel_matrix(shape, grad, shape.outputs), 1, shape.inputs,
                                shape.images, shape.outputs, result.mutable_data_ptr()}));
    return result;
  }
  const bool is_strided = shape.input_plane() != shape.output_plane();
  const at::Tensor read =
      is_strided ? fresh_images(shape, grad, shape.inputs, &Axis::output) : result;
  mix_channels(shape, mixer, channel_matrix(shape, grad, shape.outputs), shape.outputs, read,
               shape.inputs, nullptr, nullptr);
  if (is_strided) sampled(shape, result.zero_()).copy_(read);
  return result;
}

void matrix_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias,
                    const at::Tensor& result, bool adds) {
  const at::Tensor first = readable_matrix(left), second = readable_matrix(right);
  const at::Tensor vector = bias.defined() ? widened(bias) : bias;
  cpu::multiply(in_dtypes_of(
      left, result,
      {matrix_of(first), matrix_of(second), 1, left.size(0), right.size(1), left.size(1),
       result.mutable_data_ptr(), bias.defined() ? vector.const_data_ptr<float>() : nullptr,
       /*bias_is_by_row=*/false, adds}));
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
    for_each_grouped(convolution, result,
                     [&](int64_t place, auto& element) { element = sums[place]; });
    return result;
  }
  if (shape.kind == ProductShape::dense3x3) {
    const at::Tensor sums = has_usual_filters(result) && result.itemsize() == 4
                                ? result
                                : fresh_in_order(result.sym_sizes(), 0, {0, 1, 2, 3},
                                                 result.options().dtype(at::kFloat));
    if (!cpu::weight_grad(dense_of(shape, widened(input), sums, widened(grad)))) return {};
    return sums.is_same(result) ? result : result.copy_(sums);
  }
  Matrix left = channel_matrix(shape, grad, shape.outputs);
  const cpu::Windows windows = shape.windows();
  const bool is_unfolded = shape.kind == ProductShape::unfolded;
  Matrix right = input_matrix(shape, input, windows);
  int64_t rows = shape.outputs, columns = windows.size();
  if (!is_unfolded && (strides[0] < strides[1]) != bool(shape.weight_is_transposed)) {
    std::swap(left, right), std::swap(rows, columns);
  }
  const int64_t batch = shape.is_planar() ? shape.images : 1;
  const int64_t terms = shape.images * shape.output_plane();
  // Parts of a sum add up in float32. A large 16-bit weight needs no parts, and has no room for
  // that.
  const bool has_parts =
      result.itemsize() == 4 || batch > 1 || terms * (rows + columns) >= 8 * rows * columns;
  const at::ScalarType dtype = has_parts ? at::kFloat : result.scalar_type();
  const at::Tensor sums = is_unfolded && !result.is_contiguous(shape.format())
                              ? at::empty(result.sizes(), dtype, shape.format())
                          : dtype != result.scalar_type() ? fresh_like(result, dtype)
                                                          : result;
  const cpu::MatrixProduct product = in_dtypes_of(
      grad, sums,
      {left, transposed(right), batch, rows, columns, terms / batch, sums.mutable_data_ptr()});
  has_parts ? cpu::multiply_and_sum(product) : cpu::multiply(product);
  return sums.is_same(result) ? result : result.copy_(sums);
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
