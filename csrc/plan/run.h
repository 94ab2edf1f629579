// The kernels of the private operators: check, allocate, plan, run. Meta tensors stop before
// planning.
#pragma once

#include <ATen/core/Tensor.h>

namespace postops::passes {

at::Tensor chain(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                 at::TensorList operands);

at::Tensor chain_out(const at::Tensor& input, at::IntArrayRef codes, at::ArrayRef<double> numbers,
                     at::TensorList operands, const at::Tensor& out);

// The memory order of a fresh result.
at::DimVector result_order(const at::Tensor& input);

std::vector<at::Tensor> record(const at::Tensor& input, at::IntArrayRef codes,
                               at::ArrayRef<double> numbers, at::TensorList operands,
                               int64_t criteria, at::IntArrayRef order);

std::tuple<at::Tensor, std::vector<at::Tensor>> record_inplace(const at::Tensor& input,
                                                               at::IntArrayRef codes,
                                                               at::ArrayRef<double> numbers,
                                                               at::TensorList operands,
                                                               int64_t criteria);

std::vector<at::Tensor> backward(const at::Tensor& grad, at::IntArrayRef codes,
                                 at::ArrayRef<double> numbers, at::TensorList saved,
                                 int64_t criteria, at::IntArrayRef geometry, int64_t wanted);

}  // namespace postops::passes
