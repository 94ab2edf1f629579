#include "compat/internals.h"
#include "ops/chain/passes/allocation.h"
#include "ops/product/dense.h"
#include "ops/product/kinds.h"
#include "ops/product/parts.h"
#include "ops/product/run.h"

namespace postops::run {
namespace {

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

void dense3x3_forward(const ProductShape& shape, const at::Tensor& input, const at::Tensor& weight,
                      const at::Tensor& bias, const at::Tensor& result, const Pass* chain) {
  const WideBias biases(bias);
  const at::Tensor filters = readable_filters(weight);
  const bool is_wide = result.itemsize() == 4;
  const at::Tensor images = widened(input),
                   sums = is_wide ? result : fresh_like(result, at::kFloat);
  cpu::Dense3x3 convolution = dense_of(shape, images, filters, sums);
  convolution.bias = biases.data(), convolution.largest_ratio = shape.largest_tile_ratio;
  cpu::convolve(convolution, is_wide ? chain : nullptr);
  if (is_wide) return;
  without_graph(result).variable_data().copy_(sums);
  if (chain) cpu::run_afterwards(*chain);
}

at::Tensor dense3x3_input_grad(const ProductShape& shape, const at::Tensor& grad,
                               const at::Tensor& weight) {
  const at::Tensor readable = readable_filters(weight);
  cpu::Filters turned = filters_of(readable);
  std::swap(turned.input_stride, turned.output_stride), turned.is_turned = true;
  const float ratio = cpu::largest_ratio_for(turned, shape.outputs, shape.inputs);
  if (ratio == 0) return {};
  at::Tensor wide = widened(grad);
  const at::Tensor result = fresh_images(shape, wide, shape.inputs, &cpu::Axis::input);
  cpu::convolve({images_of(shape, wide), images_of(shape, result), 2 - shape.height.padding,
                 2 - shape.width.padding, turned, nullptr, ratio},
                nullptr);
  wide.reset();  // Otherwise it would add to the peak.
  return result.to(grad.scalar_type());
}

bool dense3x3_weight_grad(const ProductShape& shape, const at::Tensor& grad,
                          const at::Tensor& input, const at::Tensor& result) {
  const at::Tensor sums =
      has_usual_filters(result) && result.itemsize() == 4
          ? result
          : fresh_in_order(result.sym_sizes(), 0, {0, 1, 2, 3}, result.options().dtype(at::kFloat));
  if (!cpu::weight_grad(dense_of(shape, widened(input), sums, widened(grad)))) return false;
  if (!sums.is_same(result)) result.copy_(sums);
  return true;
}

}  // namespace

const ProductKind kDense3x3Kind{dense3x3_forward, dense3x3_input_grad, dense3x3_weight_grad};

double largest_tile_ratio(const at::Tensor& weight) {
  const BelowAutograd below;
  return cpu::largest_ratio_for(filters_of(readable_filters(weight)), weight.size(1),
                                weight.size(0));
}

}  // namespace postops::run
