#include "loss/aligned_products.h"

#include <ATen/ceil_div.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/mm.h>

#include <numeric>

#include "engine/engine.h"
#include "loss/plain_gradients.h"
#include "plan/find_operator.h"
#include "pytorch/autograd_internals.h"

namespace postops {
namespace {

constexpr int64_t kAlignment = 8;

bool alignment_matters(const at::Tensor& like) {
  return like.itemsize() == 2 && on_gpu(like.device());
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

// The input is a matrix. Like PyTorch's node, this keeps each factor only for the other's gradient.
struct AlignedLinear : torch::autograd::Function<AlignedLinear> {
  static at::Tensor forward(AutogradContext* ctx, const at::Tensor& input, const at::Tensor& weight,
                            const std::optional<at::Tensor>& bias) {
    ctx->set_materialize_grads(false);
    ctx->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                            input.requires_grad() ? weight : at::Tensor()});
    ctx->saved_data["has bias"] = bias.has_value();
    const at::Tensor logits = input.new_empty({input.size(0), weight.size(0)});
    multiply_into(logits, input, weight, or_undefined(bias));
    return logits;
  }

  static variable_list backward(AutogradContext* ctx, const variable_list& output_grads) {
    const variable_list saved = ctx->get_saved_variables();
    const at::Tensor &grad = output_grads[0], &input = saved[0], &weight = saved[1];
    variable_list grads(3);
    if (!grad.defined()) return grads;
    const bool is_cut = backward_is_ordinary(grad, saved) && grad.layout() == at::kStrided;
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

at::Tensor aligned_linear(const at::Tensor& input, const at::Tensor& weight,
                          const at::Tensor& bias) {
  const auto suits = [&](const at::Tensor& t, at::IntArrayRef sizes) {
    return t.sizes() == sizes && t.is_contiguous() && t.options().type_equal(input.options()) &&
           t.device() == input.device();
  };
  const int64_t features = input.size(-1), classes = weight.size(0);
  const bool gains = alignment_matters(input) && input.numel() > 0 && features % kAlignment == 0 &&
                     classes % kAlignment != 0 && classes > 2 * kAlignment &&
                     suits(weight, {classes, features}) &&
                     (!bias.defined() || suits(bias, {classes}));
  if (!gains) return at::linear(input, weight, if_defined(bias));
  const NoAutocast no_autocast;
  at::DimVector sizes(input.sizes());
  sizes.back() = classes;
  const at::Tensor rows = input.reshape({-1, features});
  return untracked_view(AlignedLinear::apply(rows, weight, if_defined(bias)), sizes);
}

}  // namespace postops
