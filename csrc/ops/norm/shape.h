// A normalisation's arguments. Which of them the CPU kernels take, and how those see the tensor.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/norm/norm_pass.h"

namespace postops {

// The private operators and Python hold these numbers.
enum class NormKind : int64_t { batch, group, layer, rms };

// A normalisation, with its optional tensors undefined where absent.
struct Norm {
  NormKind kind;
  int64_t size;  // the number of groups, or of the last dimensions that are normalised
  double eps;
  at::Tensor weight, bias;
  bool widens = false;     // a 16-bit input to float32, as autocast has it do on a GPU
  bool is_frozen = false;  // Backward gives no gradients of the weight and the bias.

  bool has_rows() const { return kind == NormKind::layer || kind == NormKind::rms; }
  at::ScalarType dtype_for(const at::Tensor& input) const {
    return widens ? at::kFloat : input.scalar_type();
  }
};

// What a GPU's forward can do besides.
struct NormOutput {
  std::optional<at::ScalarType> lowered = {};  // It stores a float32 result in this dtype.
  bool copies_parameters = false;
};

// Whether the input is dense, and the parameters and the size suit it.
bool has_valid_tensors(const Norm& norm, const at::Tensor& input);

// Of a batch or group norm, a cell is what shares a statistic and a weight: a channel, or a channel
// of one image. The cells of one statistic are neighbours.
struct NormShape {
  cpu::Sets sets;
  int64_t set_length, distinct_sets, width;  // as in cpu::NormPass
  int64_t statistics;
  int64_t channels = 0, cells = 0;
  int64_t channel_length = 1;  // the columns in a row that belong to one channel

  // Nothing where the kernels do not take these tensors, for any reason. PyTorch then either takes
  // them or words the refusal.
  static std::optional<NormShape> of(const Norm& norm, const at::Tensor& input);

  // Whether they are about as fast as PyTorch's, and need about as little memory.
  bool pays(const Norm& norm, const at::Tensor& input, bool is_trained) const;

  int64_t coefficients() const { return distinct_sets * width; }

  // For the statistics, the neighbouring planes of a group count as one.
  NormShape as_measured() const;
};

// Whether a weight, a bias or a running statistic has this shape and a dtype that suits the input.
bool is_norm_parameter(const at::Tensor& tensor, at::IntArrayRef shape, const at::Tensor& input);

// PyTorch asks this of a normalisation's parameters.
inline bool have_one_dtype(const at::Tensor& one, const at::Tensor& other) {
  return !one.defined() || !other.defined() || one.scalar_type() == other.scalar_type();
}

}  // namespace postops
