#include "ops/product/run.h"

#include <ATen/ops/convolution_backward.h>
#include <ATen/record_function.h>

#include <numeric>

#include "compat/internals.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/planner.h"
#include "ops/chain/passes/run.h"
#include "ops/product/kinds.h"

namespace postops::run {
namespace {

using cpu::Axis;

const ProductKind& kind_of(const ProductShape& shape) {
  return shape.kind == ProductShape::depthwise  ? kDepthwiseKind
         : shape.kind == ProductShape::dense3x3 ? kDense3x3Kind
                                                : kMatrixKind;
}

at::Tensor readable_input(const ProductShape& shape, const at::Tensor& input) {
  return readable(shape, shape.kind == ProductShape::pointwise ? sampled(shape, input) : input);
}

}  // namespace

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

at::Tensor sampled(const ProductShape& shape, at::Tensor images) {
  if (shape.width.stride > 1) images = images.slice(-1, 0, std::nullopt, shape.width.stride);
  if (shape.height.stride > 1) images = images.slice(-2, 0, std::nullopt, shape.height.stride);
  return images;
}

at::Tensor readable(const ProductShape& shape, const at::Tensor& images) {
  return images.dim() == 2 ? readable_matrix(images) : images.contiguous(shape.format());
}

at::Tensor fresh_product(const ProductShape& shape, const at::Tensor& input) {
  return fresh_images(shape, input, shape.outputs, &Axis::output);
}

void product(const ProductShape& shape, const at::Tensor& input, const at::Tensor& weight,
             const at::Tensor& bias, const at::Tensor& result, const Pass* chain) {
  RECORD_USER_SCOPE("torch_postops::product");
  const BelowAutograd below;
  kind_of(shape).product(shape, readable_input(shape, input), weight, bias, result, chain);
}

at::Tensor input_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& weight,
                      bool by_columns) {
  RECORD_USER_SCOPE("torch_postops::product_input_grad");
  const BelowAutograd below;
  return by_columns ? input_grad_by_columns(shape, grad, weight)
                    : kind_of(shape).input_grad(shape, grad, weight);
}

at::DimVector weight_sizes(const ProductShape& shape) {
  if (shape.weight_is_transposed) return {shape.inputs, shape.outputs};
  at::DimVector sizes{shape.outputs, shape.kind == ProductShape::depthwise ? 1 : shape.inputs};
  if (shape.kind != ProductShape::linear) sizes.append(shape.spatial(&Axis::kernel));
  return sizes;
}

at::Tensor weight_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& input,
                       at::IntArrayRef strides) {
  RECORD_USER_SCOPE("torch_postops::product_weight_grad");
  const BelowAutograd below;
  const at::Tensor images = readable_input(shape, input);
  const at::Tensor result = empty_on_cpu(weight_sizes(shape), strides, grad.scalar_type());
  return kind_of(shape).weight_grad(shape, grad, images, result) ? result : at::Tensor();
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

std::vector<at::Tensor> pytorchs_convolution_grads(const ProductShape& shape,
                                                   const at::Tensor& grad, const at::Tensor& input,
                                                   const at::Tensor& weight,
                                                   std::array<bool, 3> needs) {
  const NoAutocast no_autocast;
  const auto [of_input, of_weight, of_bias] =
      at::convolution_backward(grad, input, weight, shape.outputs, shape.spatial(&Axis::stride),
                               shape.spatial(&Axis::padding), shape.spatial(&Axis::dilation), false,
                               at::DimVector(shape.rank - 2, 0), shape.groups(), needs);
  return {of_input, of_weight, of_bias};
}

}  // namespace postops::run
