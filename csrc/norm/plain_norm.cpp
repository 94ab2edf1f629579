#include "norm/plain_norm.h"

#include <ATen/TensorOperators.h>

#include "chain/chain.h"
#include "pytorch/internals.h"

namespace postops {
namespace {

at::DimVector dims_from(int64_t first, int64_t end) {
  at::DimVector dims;
  for (int64_t d = first; d < end; ++d) dims.push_back(d);
  return dims;
}

}  // namespace

PlainNorm::PlainNorm(const Norm& norm, const at::Tensor& input)
    : norm_(norm), dtype_(input.scalar_type()), rank_(input.dim()) {
  const NoAutocast no_autocast;
  const at::Tensor x = input.to(computed_type(dtype_));
  const at::Tensor centred = norm.kind == NormKind::rms ? x : x - mean_of(x);
  inverse_deviation_ = (mean_of(centred * centred) + norm.eps).rsqrt();
  normalised_ = centred * inverse_deviation_;
}

at::Tensor PlainNorm::result() const {
  const at::Tensor scaled =
      norm_.weight.defined() ? normalised_ * broadcastable(norm_.weight) : normalised_;
  return norm_.bias.defined() ? scaled + broadcastable(norm_.bias) : scaled;
}

std::vector<at::Tensor> PlainNorm::gradients(const at::Tensor& grad) const {
  const NoAutocast no_autocast;
  const at::Tensor g = grad.to(computed_type(dtype_));
  const at::Tensor weighted = norm_.weight.defined() ? g * broadcastable(norm_.weight) : g;
  at::Tensor rest = weighted - normalised_ * mean_of(weighted * normalised_);
  if (norm_.kind != NormKind::rms) rest = rest - mean_of(weighted);
  std::vector<at::Tensor> grads{(rest * inverse_deviation_).to(dtype_)};
  const auto sum_to = [&](const at::Tensor& parameter, const at::Tensor& terms) {
    const at::Tensor sum = terms.sum_to_size_symint(broadcastable(parameter).sym_sizes());
    grads.push_back(sum.reshape_symint(parameter.sym_sizes()).to(parameter.scalar_type()));
  };
  if (norm_.weight.defined()) sum_to(norm_.weight, g * normalised_);
  if (norm_.bias.defined()) sum_to(norm_.bias, g);
  return grads;
}

at::Tensor PlainNorm::mean_of(const at::Tensor& tensor) const {
  if (norm_.has_rows()) return tensor.mean(dims_from(rank_ - norm_.size, rank_), /*keepdim=*/true);
  at::DimVector dims = dims_from(2, rank_);
  if (norm_.kind == NormKind::batch) {
    dims.push_back(0);
    return tensor.mean(dims, /*keepdim=*/true);
  }
  const at::Tensor of_planes = tensor.mean(dims, /*keepdim=*/true);
  const at::Tensor in_groups = of_planes.reshape_symint({tensor.sym_size(0), norm_.size, -1});
  return in_groups.mean(2, /*keepdim=*/true).expand_as(in_groups).reshape_as(of_planes);
}

at::Tensor PlainNorm::broadcastable(const at::Tensor& parameter) const {
  at::Tensor result = parameter.to(computed_type(dtype_));
  for (int64_t d = 2; d < rank_ && !norm_.has_rows(); ++d) result = result.unsqueeze(-1);
  return result;
}

}  // namespace postops
