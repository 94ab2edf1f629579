#include "ops/norm/plain_norm.h"

#include <ATen/TensorOperators.h>

#include "compat/internals.h"
#include "ops/chain/chain.h"
#include "ops/chain/passes/allocation.h"
#include "ops/chain/plain/slices.h"

namespace postops {
namespace {

at::DimVector dims_from(int64_t first, int64_t end) {
  at::DimVector dims;
  for (int64_t d = first; d < end; ++d) dims.push_back(d);
  return dims;
}

// A view of a weight or a bias, or of its gradient, that broadcasts to the input.
at::Tensor along_input(const Norm& norm, int64_t rank, at::Tensor parameter) {
  for (int64_t d = 2; d < rank && parameter.defined() && !norm.has_rows(); ++d)
    parameter = parameter.unsqueeze(-1);
  return parameter;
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
  const at::Tensor scaled = weighted(normalised_);
  return norm_.bias.defined() ? scaled + broadcastable(norm_.bias) : scaled;
}

std::vector<at::Tensor> PlainNorm::gradients(const at::Tensor& grad) const {
  const NoAutocast no_autocast;
  const at::Tensor g = grad.to(computed_type(dtype_));
  std::vector<at::Tensor> grads{(projected(weighted(g)) * inverse_deviation_).to(dtype_)};
  if (norm_.weight.defined()) grads.push_back(sum_to(norm_.weight, g * normalised_));
  if (norm_.bias.defined()) grads.push_back(sum_to(norm_.bias, g));
  return grads;
}

// With n the normalised input, r the inverse deviation and P for projected(), the input's gradient
// is r P(h), where h is the weighted gradient. Along u, its derivative for the input is
//   -r^2 (n mean(u P(h)) + P(u) mean(h n) + P(h) mean(u n)).
std::vector<at::Tensor> PlainNorm::second_gradients(const at::Tensor& grad,
                                                    at::TensorList directions,
                                                    bool for_input) const {
  const NoAutocast no_autocast;
  const at::Tensor g = grad.to(computed_type(dtype_));
  const at::Tensor &n = normalised_, &r = inverse_deviation_;
  at::Tensor of_grad, of_input, of_weight;
  const auto add_to = [](at::Tensor& sum, const at::Tensor& term) {
    sum = sum.defined() ? sum + term : term;
  };
  if (directions[0].defined()) {
    const at::Tensor u = directions[0].to(g.scalar_type());
    // In place where that is possible, since these temporaries set the peak of a gradient penalty.
    at::Tensor along_n;
    if (for_input) {
      at::Tensor h = weighted(g);
      along_n = mean_of(h * n);
      h = projected(h);
      of_input = (n * mean_of(u * h)).addcmul_(h, mean_of(u * n));
    }
    at::Tensor passed = projected(u);
    if (for_input) of_input.addcmul_(passed, along_n).mul_(-(r * r));
    passed = passed * r;
    if (norm_.weight.defined()) of_weight = sum_to(norm_.weight, g * passed);
    of_grad = weighted(passed);
  }
  if (directions[1].defined()) {
    const at::Tensor direction = broadcastable(directions[1]);
    add_to(of_grad, n * direction);
    if (for_input) add_to(of_input, projected(g * direction) * r);
  }
  if (directions[2].defined()) add_to(of_grad, broadcastable(directions[2]).expand_as(g));
  return {of_grad, of_input, of_weight};
}

at::Tensor PlainNorm::projected(const at::Tensor& tensor) const {
  const at::Tensor rest = tensor.addcmul(normalised_, -mean_of(tensor * normalised_));
  return norm_.kind == NormKind::rms ? rest : rest.sub_(mean_of(tensor));
}

at::Tensor PlainNorm::weighted(const at::Tensor& tensor) const {
  return norm_.weight.defined() ? tensor * broadcastable(norm_.weight) : tensor;
}

at::Tensor PlainNorm::sum_to(const at::Tensor& parameter, const at::Tensor& terms) const {
  const at::Tensor sum = terms.sum_to_size_symint(broadcastable(parameter).sym_sizes());
  return sum.reshape_symint(parameter.sym_sizes()).to(parameter.scalar_type());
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
  return along_input(norm_, rank_, parameter.to(computed_type(dtype_)));
}

std::vector<at::Tensor> second_gradients(const Norm& norm, const at::Tensor& input,
                                         const at::Tensor& grad, at::TensorList directions,
                                         bool for_input) {
  const auto along = [&](const at::Tensor& t) { return along_input(norm, input.dim(), t); };
  const auto flat = [&](const at::Tensor& t) {
    return t.defined() && !norm.has_rows() ? t.flatten() : t;
  };
  const at::Tensor weight = along(norm.weight);
  std::vector<ResultKind> results{{at::DimVector(grad.sizes()), grad.scalar_type()},
                                  {at::DimVector(input.sizes()), input.scalar_type()}};
  if (weight.defined()) results.push_back({at::DimVector(weight.sizes()), weight.scalar_type()});
  // A slice holds all the elements that share a statistic.
  const uint64_t divisible = norm.has_rows() ? (uint64_t(1) << (input.dim() - norm.size)) - 1
                             : norm.kind == NormKind::batch ? 0b10
                                                            : 0b01;
  const auto on_slice = [&](std::vector<at::Tensor> parts, int64_t) {
    Norm part = norm;
    if (weight.defined()) part.weight = flat(parts[2]).to(computed_type(weight.scalar_type()));
    std::vector<at::Tensor> grads =
        PlainNorm(part, parts[0])
            .second_gradients(parts[1], {parts[3], flat(parts[4]), flat(parts[5])}, for_input);
    grads[2] = along(grads[2]);
    grads.resize(results.size());
    return grads;
  };
  std::vector<at::Tensor> grads =
      in_slices(input, memory_order(input), divisible,
                {input, grad, weight, directions[0], along(directions[1]), along(directions[2])},
                results, on_slice);
  if (weight.defined()) grads[2] = flat(grads[2]);
  return grads;
}

}  // namespace postops
