// Which products the CPU kernels take.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/product/product_pass.h"

namespace postops {

struct ProductShape {
  // Any other convolution without groups is `unfolded`: a matrix product with its input's windows.
  enum Kind : int64_t { linear, pointwise, depthwise, dense3x3, unfolded };

  Kind kind;
  int64_t rank;             // of the input and of the result
  int64_t images;           // for a linear layer, its rows
  int64_t inputs, outputs;  // channels, or features
  int64_t is_channels_last;
  cpu::Axis height, width;  // A 1-D convolution has a height of 1, and a linear layer has both.
  int64_t weight_is_transposed = false;  // It has a column for each output, as addmm's does.
  int64_t is_left_to_pytorch = false;    // Only the autograd node is ours.
  double largest_tile_ratio = 0;  // of a dense convolution, once its weight has been inspected

  // Floating CPU tensors of one dtype, with a bias for each output or an undefined one.
  static bool are_ordinary(const at::Tensor& input, const at::Tensor& weight,
                           const at::Tensor& bias, bool weight_is_transposed = false);

  // These give nothing where the kernels do not take the tensors, for any reason. PyTorch then
  // either takes them or words the refusal. The bias may be undefined.
  static std::optional<ProductShape> of_linear(const at::Tensor& input, const at::Tensor& weight,
                                               const at::Tensor& bias, bool weight_is_transposed);
  // Each option has a number for each spatial dimension.
  static std::optional<ProductShape> of_convolution(const at::Tensor& input,
                                                    const at::Tensor& weight,
                                                    const at::Tensor& bias, at::IntArrayRef stride,
                                                    at::IntArrayRef padding,
                                                    at::IntArrayRef dilation, int64_t groups);

  // The same convolution as a product with its windows, if the kernels can take it so.
  std::optional<ProductShape> as_unfolded() const;

  // Whether they are faster than PyTorch's on this processor, and need no more memory.
  bool pays(const at::Tensor& input, const at::Tensor& weight, bool is_trained) const;
  // The same for only the weight's gradient, where the rest is left to PyTorch.
  bool weight_grad_alone_pays() const;

  int64_t groups() const { return kind == depthwise ? inputs : 1; }
  int64_t input_plane() const { return height.input * width.input; }
  int64_t output_plane() const { return height.output * width.output; }
  bool is_planar() const { return !is_channels_last && output_plane() > 1; }
  cpu::Windows windows() const { return {!is_channels_last, inputs, height, width}; }
  at::MemoryFormat format() const {
    return is_channels_last ? at::MemoryFormat::ChannelsLast : at::MemoryFormat::Contiguous;
  }

  // One member of each spatial axis, as PyTorch's convolutions list them.
  at::DimVector spatial(int64_t cpu::Axis::* member) const {
    return rank == 3 ? at::DimVector{width.*member} : at::DimVector{height.*member, width.*member};
  }
};

bool is_on_amd();

// Whether the kernels multiply matrices of this dtype. They take a 16-bit one only where the
// processor has no instructions for it, since PyTorch is then many times slower than in float32.
C10_EXPORT bool products_take(at::ScalarType dtype);

// Depthwise and unfolded convolutions multiply the padding's zeros, where PyTorch may skip them. So
// they give its results only where the other factor is finite. The tensor is not float64.
bool is_all_finite(const at::Tensor& tensor);

}  // namespace postops
