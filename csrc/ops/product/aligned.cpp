#include "ops/product/aligned.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include <numeric>

#include "base/switches.h"
#include "compat/autograd_internals.h"
#include "kernels/common/engine.h"
#include "ops/chain/autograd/chain_node.h"
#include "ops/chain/passes/find_operator.h"
#include "ops/chain/passes/private_calls.h"

namespace postops {
namespace {

constexpr int64_t kAlignment = 8;

bool alignment_matters(const at::Tensor& like) {
  return like.itemsize() == 2 && on_gpu(like.device());
}

bool cut_pays(const at::Tensor& input, const at::Tensor& weight) {
  // An H100 saves about 0.3 ms on this many multiplications, which its host needs for the launches.
  constexpr int64_t kFewestMultiplications = int64_t(1) << 34;
  // The narrow products read all of the input again.
  constexpr int64_t kFewestClasses = 1024;
  if (input.dim() == 0 || input.numel() == 0 || weight.dim() != 2) return false;
  const int64_t classes = weight.size(0);
  const bool is_large =
      classes >= kFewestClasses && input.numel() >= kFewestMultiplications / classes;
  return (is_large || !switches.products_must_pay) && classes > 2 * kAlignment &&
         classes % kAlignment != 0 && input.size(-1) % kAlignment == 0 &&
         !operators_are_watched() && !in_func_transform();
}

// The logits must be contiguous, so most rows start between aligned addresses. But every eighth row
// starts alike, and is aligned from the same class on. Narrow products fill in both ends.
void multiply_into(const at::Tensor& logits, const at::Tensor& input, const at::Tensor& weight,
                   const at::Tensor& bias) {
  const int64_t rows = logits.size(0), classes = logits.size(1);
  const auto multiply = [&](int64_t row, int64_t step, int64_t first, int64_t count) {
    at::Tensor part = logits.slice(0, row, rows, step).narrow(1, first, count);
    const at::Tensor left = input.slice(0, row, rows, step),
                     right = weight.narrow(0, first, count).t();
    bias.defined() ? at::addmm_out(part, bias.narrow(0, first, count), left, right)
                   : at::mm_out(part, left, right);
  };
  const int64_t period = kAlignment / std::gcd(classes, kAlignment);
  const int64_t middle = (classes - (kAlignment - 1)) / kAlignment * kAlignment;
  multiply(0, 1, 0, kAlignment);
  multiply(0, 1, middle, classes - middle);
  for (int64_t row = 0; row < std::min(period, rows); ++row) {
    multiply(row, period, at::round_up(row * classes, kAlignment) - row * classes, middle);
  }
}

// Like PyTorch's node, this keeps each factor only for the other's gradient.
struct AlignedLinear : torch::autograd::Function<AlignedLinear> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias, at::IntArrayRef result_sizes) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                            input.requires_grad() ? weight : at::Tensor()});
    ctx->saved_data["has bias"] = bias.has_value();
    const at::Tensor logits = input.new_empty(result_sizes);
    multiply_into(logits.view({input.size(0), -1}), input, weight, or_undefined(bias));
    return logits;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const variable_list saved = ctx->get_saved_variables();
    variable_list grads(4);
    if (!output_grads[0].defined()) return grads;
    const at::Tensor &input = saved[0], &weight = saved[1];
    const at::Tensor grad = output_grads[0].to_dense().reshape({-1, output_grads[0].size(-1)});
    const auto is_usual = [](const at::Tensor& t) { return !t.defined() || is_ordinary(t); };
    const bool is_cut =
        !at::GradMode::is_enabled() && is_usual(grad) && is_usual(input) && is_usual(weight);
    const int64_t first = is_cut ? aligned_classes(grad, grad.size(1)) : 0;
    const auto most = [&](const at::Tensor& t, int64_t dim) { return t.slice(dim, 0, first); };
    const auto rest = [&](const at::Tensor& t, int64_t dim) { return t.slice(dim, first); };
    const NoAutocast no_autocast;
    if (ctx->needs_input_grad(0)) {
      grads[0] = is_cut ? most(grad, 1).mm(most(weight, 0)).addmm_(rest(grad, 1), rest(weight, 0))
                        : grad.mm(weight);
    }
    if (ctx->needs_input_grad(1) && is_cut) {
      grads[1] = grad.new_empty({grad.size(1), input.size(1)});
      at::Tensor of_most = most(grads[1], 0), of_rest = rest(grads[1], 0);
      at::mm_out(of_most, most(grad, 1).t(), input), at::mm_out(of_rest, rest(grad, 1).t(), input);
    } else if (ctx->needs_input_grad(1)) {
      grads[1] = grad.t().mm(input);
    }
    if (ctx->saved_data["has bias"].toBool() && ctx->needs_input_grad(2)) grads[2] = grad.sum(0);
    return grads;
  }
};

}  // namespace

int64_t aligned_row(const at::Tensor& like, int64_t classes) {
  return alignment_matters(like) ? at::round_up(classes, kAlignment) : classes;
}

int64_t aligned_classes(const at::Tensor& like, int64_t classes) {
  return alignment_matters(like) && classes > kAlignment ? classes - classes % kAlignment : classes;
}

at::Tensor aligned_linear(const at::Tensor& given_input, const at::Tensor& given_weight,
                          const at::Tensor& given_bias) {
  if (!cut_pays(given_input, given_weight)) {
    return at::linear(given_input, given_weight, if_defined(given_bias));
  }
  const at::Tensor input = as_autocast_gives(given_input), weight = as_autocast_gives(given_weight);
  const at::Tensor bias = given_bias.defined() ? as_autocast_gives(given_bias) : given_bias;
  const auto suits = [&](const at::Tensor& t, at::IntArrayRef sizes) {
    return t.sizes() == sizes && t.is_contiguous() && t.dtype() == input.dtype() &&
           t.device() == input.device();
  };
  const int64_t features = input.size(-1), classes = weight.size(0);
  if (!alignment_matters(input) || !input.is_floating_point() ||
      !suits(weight, {classes, features}) || (bias.defined() && !suits(bias, {classes}))) {
    return at::linear(input, weight, if_defined(bias));
  }
  const NoAutocast no_autocast;
  at::DimVector sizes(input.sizes());
  sizes.back() = classes;
  return AlignedLinear::apply(input.reshape({-1, features}), weight, if_defined(bias),
                              at::IntArrayRef(sizes));
}

bool wants_aligned_gradient(const at::Tensor& result) { return is_made_by<AlignedLinear>(result); }

}  // namespace postops
