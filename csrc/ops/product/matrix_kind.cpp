#include <ATen/ops/empty.h>

#include "ops/chain/passes/allocation.h"
#include "ops/chain/passes/planner.h"
#include "ops/product/kinds.h"
#include "ops/product/run.h"
#include "ops/product/threads.h"

namespace postops::run {
namespace {

using cpu::Axis;
using cpu::Matrix;

// Of its first two dimensions, whether the lines along one are contiguous and do not overlap.
bool has_lines_along(int64_t dim, const at::Tensor& matrix) {
  return (matrix.size(dim) == 1 || matrix.stride(dim) == 1) &&
         (matrix.size(1 - dim) == 1 || matrix.stride(1 - dim) >= matrix.size(dim));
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

// PyTorch's is near the processor's peak in float32. A few images at a time keep the copies small.
at::Tensor widened_input_grad(const ProductShape& shape, const at::Tensor& grad,
                              const at::Tensor& weight) {
  constexpr int64_t kParts = 4;
  const at::Tensor result = fresh_images(shape, grad, shape.inputs, &Axis::input);
  const at::Tensor filters = widened(weight).contiguous(shape.format());
  const std::vector<at::Tensor> grads = grad.chunk(kParts), results = result.chunk(kParts);
  for (size_t i = 0; i < grads.size(); ++i) {
    const at::Tensor unread = at::empty({}, filters.options()).expand(results[i].sizes());
    results[i].copy_(pytorchs_convolution_grads(shape, widened(grads[i]), unread, filters,
                                                {true, false, false})[0]);
  }
  return result;
}

void matrix_forward(const ProductShape& shape, const at::Tensor& input, const at::Tensor& weight,
                    const at::Tensor& bias, const at::Tensor& result, const Pass* chain) {
  const at::Tensor matrix = shape.kind == ProductShape::unfolded
                                ? flattened(shape, weight.contiguous(shape.format()))
                                : readable_matrix(weight);
  const cpu::Windows windows = shape.windows();
  mix_channels(shape, weight_matrix(shape, matrix), input_matrix(shape, input, windows),
               windows.size(), result, shape.outputs, WideBias(bias).data(), chain);
}

at::Tensor matrix_input_grad(const ProductShape& shape, const at::Tensor& grad,
                             const at::Tensor& weight) {
  if (shape.kind == ProductShape::unfolded) return widened_input_grad(shape, grad, weight);
  const at::Tensor result = fresh_images(shape, grad, shape.inputs, &Axis::input);
  const at::Tensor matrix = readable_matrix(weight);
  const Matrix mixer = transposed(weight_matrix(shape, matrix));
  const bool is_strided = shape.input_plane() != shape.output_plane();
  const at::Tensor read =
      is_strided ? fresh_images(shape, grad, shape.inputs, &Axis::output) : result;
  mix_channels(shape, mixer, channel_matrix(shape, grad, shape.outputs), shape.outputs, read,
               shape.inputs, nullptr, nullptr);
  if (is_strided) sampled(shape, result.zero_()).copy_(read);
  return result;
}

bool matrix_weight_grad(const ProductShape& shape, const at::Tensor& grad, const at::Tensor& input,
                        const at::Tensor& result) {
  Matrix left = channel_matrix(shape, grad, shape.outputs);
  const cpu::Windows windows = shape.windows();
  const bool is_unfolded = shape.kind == ProductShape::unfolded;
  Matrix right = input_matrix(shape, input, windows);
  int64_t rows = shape.outputs, columns = windows.size();
  if (!is_unfolded && (result.stride(0) < result.stride(1)) != bool(shape.weight_is_transposed)) {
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
  if (!sums.is_same(result)) result.copy_(sums);
  return true;
}

}  // namespace

const ProductKind kMatrixKind{matrix_forward, matrix_input_grad, matrix_weight_grad};

at::Tensor readable_matrix(const at::Tensor& matrix) {
  return has_lines_along(1, matrix) || has_lines_along(0, matrix) ? matrix : matrix.contiguous();
}

at::Tensor input_grad_by_columns(const ProductShape& shape, const at::Tensor& grad,
                                 const at::Tensor& weight) {
  const at::Tensor result = fresh_in_order({shape.images, shape.inputs}, 0, {1, 0}, grad.options());
  const at::Tensor matrix = readable_matrix(weight);
  const Matrix mixer = transposed(weight_matrix(shape, matrix));
  cpu::multiply(in_dtypes_of(grad, result,
                             {mixer, channel_matrix(shape, grad, shape.outputs), 1, shape.inputs,
                              shape.images, shape.outputs, result.mutable_data_ptr()}));
  return result;
}

void matrix_product(const at::Tensor& left, const at::Tensor& right, const at::Tensor& bias,
                    const at::Tensor& result, bool adds) {
  const at::Tensor first = readable_matrix(left), second = readable_matrix(right);
  cpu::multiply(in_dtypes_of(left, result,
                             {matrix_of(first), matrix_of(second), 1, left.size(0), right.size(1),
                              left.size(1), result.mutable_data_ptr(), WideBias(bias).data(),
                              /*bias_is_by_row=*/false, adds}));
}

}  // namespace postops::run
